//! Comparisons that tested nothing, or whose failure is our model's fault or the user's mistake.

use super::Search;
use crate::case::{Case, Model};
use crate::compare::{Harness, Which};
use crate::error::{Error, Result};
use crate::model::{Recipe, WeightType};
use crate::result::{Comparison, Failure, FailureKind, SideResult, Stage, Verdict};

pub enum Skip {
    /// The build cleanly says that it lacks something of the model's; with `family`, even of the plainest of its kind.
    Unloadable {
        build: String,
        is_base: bool,
        family: Option<String>,
    },
    /// A model with large activations overflows even on a plain text.
    Overflows,
    /// A learned model fails even on a plain text, for this reason.
    Unfit(String),
    Skipped {
        reason: String,
        is_mistake: bool,
    },
}

fn lacks_support(side: &SideResult) -> bool {
    side.failure.as_ref().is_some_and(Failure::is_lack_of_support)
}

impl Skip {
    /// An error where the skip is the user's model, since every case would meet it.
    pub fn of(search: &Search, harness: &mut Harness, case: &Case, comparison: &Comparison) -> Result<Option<Skip>> {
        let cause = || comparison.failure().map_or("NaN or infinity".into(), ToString::to_string);
        let has = |kind| comparison.failures().any(|failure| failure.kind == kind);
        let is_refused_model = comparison.shared
            && comparison.failures().any(|it| (it.stage, it.kind) == (Stage::Load, FailureKind::Refused));
        if is_refused_model && search.models.is_some() && harness.fails_on_plain_text(case, comparison)? {
            let build = &harness.builds()[0].name;
            return Err(Error::Unusable(format!("the build {build} can't load {}: {}", case.a.model, cause())));
        }
        if let Some(skip) = Skip::for_lack_of_support(search, harness, case, comparison)? {
            return Ok(Some(skip));
        }
        if let Some(recipe) = case.recipe().filter(|_| comparison.verdict.breaks(case.expect))
            && harness.is_unfit(case, comparison)?
        {
            return Ok(Some(Skip::Unfit(format!(
                "a shape of {} fails even on a plain text: {}",
                recipe.family,
                cause()
            ))));
        }
        let reason = match (comparison.verdict, &comparison.declined) {
            (Verdict::Skipped, _) if has(FailureKind::OutOfMemory) => "a worker ran out of memory".into(),
            (Verdict::Skipped, _) => comparison.remark.clone().unwrap_or_default(),
            _ if harness.is_finding(case, comparison)? => return Ok(None),
            // With a base, what both builds have is listed as known.
            _ if comparison.shared && search.space.is_against_base(case) && !is_overflow(case, comparison) => {
                return Ok(None);
            }
            _ if is_overflow(case, comparison) && harness.fails_on_plain_text(case, comparison)? => {
                return Ok(Some(Skip::Overflows));
            }
            _ if comparison.shared => format!("both sides failed alike: {}", cause()),
            (_, Some(declined)) => declined.clone(),
            _ => return Ok(None),
        };
        Ok(Some(Skip::Skipped { reason, is_mistake: has(FailureKind::Unsupported) }))
    }

    fn for_lack_of_support(
        search: &Search,
        harness: &mut Harness,
        case: &Case,
        comparison: &Comparison,
    ) -> Result<Option<Skip>> {
        let lacking = [&comparison.a, &comparison.b].map(lacks_support);
        let is_against_base = search.space.is_against_base(case);
        let which = match lacking {
            [true, true] => Which::A,
            // An older base is no fault of side A's, but losing what the base has is.
            [false, true] if is_against_base && !comparison.a.is_faulty() => Which::B,
            // Of two given builds one may be older, which matters only for a model that the user asked for.
            [true, false] | [false, true] if !is_against_base && !search.are_models_named => {
                if lacking[0] {
                    Which::A
                } else {
                    Which::B
                }
            }
            _ => return Ok(None),
        };
        let family = match case.recipe() {
            Some(recipe @ Recipe { family, .. }) => {
                let plain = Model::Generated(recipe.family()?.recipe(WeightType::F32, 0));
                lacks_support(&harness.plain_run(which, &plain, &case.a.side)?).then(|| family.clone())
            }
            None => Some(harness.facts(&case.a.model)?.architecture),
        };
        let build = harness.builds()[which as usize].name.clone();
        Ok(Some(Skip::Unloadable { build, is_base: is_against_base && which == Which::B, family }))
    }

    /// What ends a search that meets nothing else.
    pub fn error(&self) -> Error {
        match self {
            Skip::Unloadable { build, .. } => {
                Error::Unusable(format!("the build {build} loads none of the generated models"))
            }
            Skip::Overflows => Error::Unusable("every generated model overflows, even on a plain text".into()),
            Skip::Skipped { reason, is_mistake: true } => Error::Input(reason.clone()),
            Skip::Skipped { reason, .. } | Skip::Unfit(reason) => {
                Error::Unusable(format!("nothing could be compared: {reason}"))
            }
        }
    }
}

fn is_overflow(case: &Case, comparison: &Comparison) -> bool {
    comparison.verdict == Verdict::NonFinite && case.recipe().is_some_and(|recipe| recipe.large_activations)
}
