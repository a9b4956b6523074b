//! What a case has that the plainest one lacks. Once the case is shrunk, its fault needs all of that.

use std::collections::BTreeSet;
use std::fmt;

use crate::case::{Case, Draw, Knob, Knobs, Liberty, Model, Relation, Run, Step, rules};
use crate::model::{Family, Recipe, WeightType, families};

/// The shrinker gets most faults down to a few tokens.
const FEW_TOKENS: u32 = 32;

/// None holds a size, so a fault has the same ones wherever its edge lies.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// Any but the first, to which the shrinker moves a fault if it can.
    Family(String),
    UsersModel(String),
    /// `f16`, `bf16` or `quantized`.
    Weights(&'static str),
    LargeActivations,
    /// One of a recipe's.
    ModelOption(String),
    /// `bf16` or `quantized`.
    Cache(&'static str),
    CacheCall(&'static str),
    Liberty(Liberty),
    /// For a mere difference in bits: what the sides differ in.
    Contrast(String),
    TwoBuilds,
    Setting(Knob, String),
    Threads,
    EarlierRuns,
    /// The tokens go through the model in several passes.
    SeveralUbatches,
    SeveralSequences,
    SeveralChunks,
    LongChunk,
}

/// How much a condition says about which bug it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// It chooses the code that runs: every form of the bug has it.
    Subject,
    Setting,
    /// It may only be what brings the fault to light.
    Size,
}

impl Condition {
    pub fn role(&self) -> Role {
        use Condition::*;
        match self {
            Setting(..) | Threads | EarlierRuns => Role::Setting,
            SeveralUbatches | SeveralSequences | SeveralChunks | LongChunk => Role::Size,
            _ => Role::Subject,
        }
    }

    /// The case without it, where one edit does that.
    pub fn removed_from(&self, case: &Case) -> Option<Case> {
        let on_model = |recipe: Recipe| recipe.validate().is_ok().then(|| case.with_model(&Model::Generated(recipe)));
        match self {
            Condition::Family(_) => on_model(case.recipe()?.moved_to(&Family::written(families()[0]).ok()?)?),
            Condition::Weights(_) => on_model(case.recipe()?.with_weights(WeightType::F32)),
            Condition::ModelOption(option) => on_model(case.recipe()?.without(option)),
            Condition::Cache(_) => Some(case.with_knob(Knob::CacheK, None).with_knob(Knob::CacheV, None)),
            Condition::CacheCall(call) => Some(case.edited(|run| {
                let route = &run.route;
                run.route = if route.is_free_form() {
                    route.without_call(call, run.batching())
                } else {
                    route.reference(run.batching())
                }
            })),
            Condition::Liberty(liberty) => Some(case.edited(|run| run.route = run.route_without(*liberty))),
            Condition::Setting(knob, _) => Some(case.with_knob(*knob, knob.simplest())),
            Condition::Threads => Some(case.with_knob(Knob::Threads, Some("1")).with_knob(Knob::BatchThreads, None)),
            _ => None,
        }
    }

    /// Whether it is the same condition, if perhaps at another value.
    pub fn is_like(&self, other: &Condition) -> bool {
        match (self, other) {
            (Condition::Setting(ours, _), Condition::Setting(theirs, _)) => ours == theirs,
            _ => self == other,
        }
    }
}

/// `own` is the case on the user's model, where `case` is on a twin, and otherwise `case` again.
pub fn conditions(case: &Case, own: &Case) -> BTreeSet<Condition> {
    let mut all: BTreeSet<Condition> = [&case.a, &case.b].into_iter().flat_map(of_run).collect();
    all.extend(of_model(&own.a.model));
    all
}

fn of_model(model: &Model) -> Vec<Condition> {
    match model {
        Model::File(path) => vec![Condition::UsersModel(path.file_name().unwrap_or_default().to_string_lossy().into())],
        Model::Twin(_) => vec![Condition::UsersModel("a twin".into())],
        Model::Generated(recipe) => {
            let weights = match recipe.weights {
                WeightType::F32 => None,
                weights if weights.tensor_type().is_coded() => Some("quantized"),
                weights => Some(weights.name()),
            };
            let family = (recipe.family != families()[0]).then(|| Condition::Family(recipe.family.clone()));
            let large = recipe.large_activations.then_some(Condition::LargeActivations);
            let options = recipe.options.iter().cloned().map(Condition::ModelOption);
            [family, weights.map(Condition::Weights), large].into_iter().flatten().chain(options).collect()
        }
    }
}

fn of_run(run: &Run) -> Vec<Condition> {
    let (knobs, batching, route) = (&run.side.knobs, run.batching(), &run.route);
    let of_knob = |(knob, value): (Knob, &str)| match knob {
        Knob::CacheK | Knob::CacheV if rules::is_quantized_cache(knobs, knob) => Some(Condition::Cache("quantized")),
        // An F32 cache may stay only because it lowers the noise.
        Knob::CacheK | Knob::CacheV => (value == "bf16").then_some(Condition::Cache("bf16")),
        _ if matches!(knob.spec().draw, Draw::Batching | Draw::Threads) || knob.simplest() == Some(value) => None,
        // Side A of a device's case is the reference, and a cure has its own key.
        _ if knob.is_cure() || (knob, value) == (Knob::Devices, "none") => None,
        // Counts, shares and patterns are sizes.
        _ => Some(Condition::Setting(knob, if knob.has_named_values() { value } else { "" }.into())),
    };
    let splits = batching.ubatch.min(batching.batch) < batching.largest_call().max(batching.chunk)
        || route.steps.iter().any(|step| matches!(step, Step::Decode { calls, .. } if !calls.is_empty()));
    let sizes = [
        (Condition::Threads, knobs.threads().max(knobs.batch_threads()) > 1),
        (Condition::EarlierRuns, !run.prelude.is_empty()),
        (Condition::SeveralUbatches, splits),
        (Condition::SeveralSequences, if route.is_plain() { batching.sequences > 1 } else { route.has_company() }),
        (Condition::SeveralChunks, batching.chunks.is_some_and(|chunks| chunks > batching.sequences)),
        (Condition::LongChunk, batching.chunk > FEW_TOKENS),
    ];
    let sizes = sizes.into_iter().filter_map(|(condition, holds)| holds.then_some(condition));
    knobs
        .iter()
        .filter_map(of_knob)
        .chain(route.cache_calls().into_iter().map(Condition::CacheCall))
        .chain(run.liberties().into_iter().map(Condition::Liberty))
        .chain(sizes)
        .collect()
}

/// Bits differ under almost any change, so for rounding the change is what tells one finding from another.
pub fn contrast(case: &Case) -> Condition {
    let knobs = case.a.side.knobs.differences(&case.b.side.knobs).into_iter().map(Knob::spelling);
    Condition::Contrast(match case.relation {
        Relation::Given => knobs.collect::<Vec<_>>().join(" "),
        relation => relation.name().into(),
    })
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Condition::Family(name) | Condition::UsersModel(name) => f.write_str(name),
            Condition::Weights(kind) => write!(f, "{kind} weights"),
            Condition::LargeActivations => f.write_str("large activations"),
            Condition::ModelOption(option) => f.write_str(&option.replace('_', " ")),
            Condition::Cache(kind) => write!(f, "a {kind} cache"),
            Condition::CacheCall(call) => f.write_str(call),
            Condition::Liberty(liberty) => liberty.fmt(f),
            Condition::Contrast(change) if change.is_empty() => f.write_str("equal flags"),
            Condition::Contrast(change) => write!(f, "a change of {change}"),
            Condition::TwoBuilds => f.write_str("two builds"),
            Condition::Setting(knob, value) if value.is_empty() => f.write_str(knob.spelling()),
            Condition::Setting(knob, value) => f.write_str(&Knobs::words(*knob, value).join(" ")),
            Condition::Threads => f.write_str("several threads"),
            Condition::EarlierRuns => f.write_str("earlier runs"),
            Condition::SeveralUbatches => f.write_str("several ubatches"),
            Condition::SeveralSequences => f.write_str("several sequences"),
            Condition::SeveralChunks => f.write_str("several chunks"),
            Condition::LongChunk => f.write_str("a long chunk"),
        }
    }
}
