//! Comparisons that tested nothing, or whose failure is our model's fault or the user's mistake.

use crate::case::{Case, Model, Relation};
use crate::compare::{Harness, Health};
use crate::error::{Error, Result};
use crate::model::{Recipe, WeightType};
use crate::result::{Comparison, FailureKind, Stage, Verdict};

pub enum Skip {
    /// The build doesn't load a generated model; with `family`, not even the plainest of its kind.
    Unloadable {
        build: String,
        family: Option<String>,
    },
    /// A generated model fails on every build, even on a plain text.
    BadModel {
        cause: String,
    },
    Skipped {
        reason: String,
        is_mistake: bool,
    },
}

impl Skip {
    /// An error where the skip is the user's model, since every case would meet it.
    pub fn of(harness: &mut Harness, case: &Case, comparison: &Comparison) -> Result<Option<Skip>> {
        let cause = || comparison.failure().map_or("NaN or infinity".into(), ToString::to_string);
        let has = |kind| comparison.failures().any(|failure| failure.kind == kind);
        let is_refused_model =
            comparison.failures().any(|failure| (failure.stage, failure.kind) == (Stage::Load, FailureKind::Refused));
        if (case.recipe().is_some() && comparison.verdict > Verdict::Wrong) || is_refused_model {
            match (harness.health(&case.a.model, &case.a.side)?, case.recipe()) {
                (Health::Unloadable(build), Some(Recipe { family, .. })) => {
                    let plain = Model::Generated(Recipe::new(family, WeightType::F32, 0)?);
                    let whole_family = harness.health(&plain, &case.a.side)? != Health::Runs;
                    return Ok(Some(Skip::Unloadable { build, family: whole_family.then(|| family.clone()) }));
                }
                (Health::Unloadable(build), None) if comparison.shared => {
                    return Err(Error::Unusable(format!("the build {build} can't load {}: {}", case.a.model, cause())));
                }
                (Health::Bad, Some(_)) => return Ok(Some(Skip::BadModel { cause: cause() })),
                _ => {}
            }
        }
        let reason = match comparison.verdict {
            Verdict::Skipped if has(FailureKind::OutOfMemory) => "a worker ran out of memory".into(),
            Verdict::Skipped => comparison.remark.clone().unwrap_or_default(),
            _ if comparison.shared && case.relation == Relation::Given => {
                format!("both sides failed alike: {}", cause())
            }
            _ => return Ok(None),
        };
        Ok(Some(Skip::Skipped { reason, is_mistake: has(FailureKind::Unsupported) }))
    }

    /// What ends a search that meets nothing else.
    pub fn error(&self) -> Error {
        match self {
            Skip::Unloadable { build, .. } => {
                Error::Unusable(format!("the build {build} loads none of the generated models"))
            }
            Skip::BadModel { cause } => {
                Error::Unusable(format!("every generated model fails, even on a plain text: {cause}"))
            }
            Skip::Skipped { reason, is_mistake: true } => Error::Input(reason.clone()),
            Skip::Skipped { reason, .. } => Error::Unusable(format!("nothing could be compared: {reason}")),
        }
    }
}
