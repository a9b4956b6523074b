//! Comparisons that tested nothing, or whose failure is our model's fault or the user's mistake.

use crate::case::{Case, Model, Relation};
use crate::engine::{FailureKind, Stage};
use crate::error::{Error, Result};
use crate::lab::{Health, Lab};
use crate::model::{Recipe, WeightType};
use crate::verdict::{Comparison, Verdict};

pub enum Obstacle {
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

impl Obstacle {
    /// An error where the obstacle is the user's model, since every case would meet it.
    pub fn of(lab: &mut Lab, case: &Case, comparison: &Comparison) -> Result<Option<Obstacle>> {
        let cause = || comparison.failure().map_or("NaN or infinity".into(), ToString::to_string);
        let has = |kind| comparison.failures().any(|failure| failure.kind == kind);
        let is_refused_model =
            comparison.failures().any(|failure| (failure.stage, failure.kind) == (Stage::Load, FailureKind::Refused));
        if (case.recipe().is_some() && comparison.verdict > Verdict::Wrong) || is_refused_model {
            match (lab.health(&case.a.model, &case.a.side)?, case.recipe()) {
                (Health::Unloadable(build), Some(Recipe { family, .. })) => {
                    let plain = Model::Generated(Recipe::new(family, WeightType::F32, 0)?);
                    let whole_family = lab.health(&plain, &case.a.side)? != Health::Runs;
                    return Ok(Some(Obstacle::Unloadable { build, family: whole_family.then(|| family.clone()) }));
                }
                (Health::Unloadable(build), None) if comparison.shared => {
                    return Err(Error::Unusable(format!("the build {build} can't load {}: {}", case.a.model, cause())));
                }
                (Health::Bad, Some(_)) => return Ok(Some(Obstacle::BadModel { cause: cause() })),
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
        Ok(Some(Obstacle::Skipped { reason, is_mistake: has(FailureKind::Unsupported) }))
    }

    /// What ends a search that meets nothing else.
    pub fn error(&self) -> Error {
        match self {
            Obstacle::Unloadable { build, .. } => {
                Error::Unusable(format!("the build {build} loads none of the generated models"))
            }
            Obstacle::BadModel { cause } => {
                Error::Unusable(format!("every generated model fails, even on a plain text: {cause}"))
            }
            Obstacle::Skipped { reason, is_mistake: true } => Error::Input(reason.clone()),
            Obstacle::Skipped { reason, .. } => Error::Unusable(format!("nothing could be compared: {reason}")),
        }
    }
}
