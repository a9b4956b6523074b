//! `--type`, `--op` and `--set`, which spend a whole search on one kernel.

use std::sync::Arc;
use std::time::Instant;

use clap::Args;

use super::families;
use super::model::parse_dimension;
use crate::case::{Kind, Knob};
use crate::compare::Harness;
use crate::error::{Result, bad_input};
use crate::learn::Teacher;
use crate::model::{Aim, Dimension, WeightType};
use crate::search::{Reach, Search};
use crate::target::{Build, Timeout};

#[derive(Debug, Args)]
pub struct AimArguments {
    /// Without -m, the types of the weights, and of half of the caches where a cache can have one [default: all]
    #[arg(long = "type", value_name = "TYPE,...", value_delimiter = ',', conflicts_with = "model")]
    types: Vec<WeightType>,
    /// Run only the models and knobs that reach one of these operations, as ggml names them
    #[arg(long, value_name = "OP,...", value_delimiter = ',')]
    op: Vec<String>,
    /// Without -m, hold one dimension of the generated models, as `model list` names them
    #[arg(long, value_name = "DIMENSION=VALUE", value_parser = parse_dimension, conflicts_with = "model")]
    set: Vec<(Dimension, u32)>,
}

impl AimArguments {
    /// Narrows the search, and refuses what it can't reach. `teacher` has further families, which are learned at once
    /// if no other is in the aim. Says whether the search may learn more on its way.
    pub fn apply(
        self,
        search: &mut Search,
        builds: &[Arc<Build>; 2],
        teacher: Option<&Teacher>,
        start: Instant,
    ) -> Result<bool> {
        let has = |weights: &WeightType| builds[0].capabilities().types.contains(weights);
        if let Some(lacking) = self.types.iter().find(|weights| !has(weights)) {
            let types = Vec::from_iter(builds[0].capabilities().types.iter().map(|it| it.name())).join(", ");
            bad_input!("the build {} lacks the type {lacking}; it has {types}", builds[0].name);
        }
        let are_types_named = !self.types.is_empty();
        let types = if are_types_named {
            self.types
        } else {
            builds[1].capabilities().types.iter().copied().filter(has).collect()
        };
        search.aim = Aim { types, are_types_named, shape: self.set.into_iter().collect() };
        let written = search.families.clone();
        match (narrow(search, builds, &self.op, start)?, teacher) {
            (Err(_), Some(teacher)) => {
                let learned = families::learn_all(teacher)?.into_values().flatten();
                search.families = written.into_iter().chain(learned).collect();
                narrow(search, builds, &self.op, Instant::now())?.map(|()| false)
            }
            (narrowed, _) => narrowed.map(|()| self.op.is_empty()),
        }
    }
}

/// The inner error says that these families are not in the aim.
fn narrow(search: &mut Search, builds: &[Arc<Build>; 2], ops: &[String], start: Instant) -> Result<Result<()>> {
    if search.aim.is_narrow() && search.models.is_some() {
        bad_input!("--type and --set shape generated models, and a side names a model of its own");
    }
    let narrowed = if search.aim.is_narrow() { narrow_models(search) } else { Ok(()) };
    if ops.is_empty() || narrowed.is_err() {
        return Ok(narrowed);
    }
    let mut harness = Harness::new(builds.clone());
    harness.set_timeout(Timeout::Search);
    let time = harness.clock().at(start + search.time.map_or(super::fuzz::DEFAULT_TIME, |time| time / 2));
    Ok(Reach::survey(&mut harness, search, ops, time)?.map(|reach| {
        let aim = &search.aim;
        search.families.retain(|family| aim.examples(family).iter().any(|recipe| reach.has_model(&recipe.facts())));
        search.reach = Some(reach);
    }))
}

fn narrow_models(search: &mut Search) -> Result<()> {
    let (aim, families) = (&search.aim, &mut search.families);
    // Each type that was named must be within reach, and otherwise any will do.
    let wanted = if aim.are_types_named { &aim.types } else { &[WeightType::F32][..] };
    for weights in wanted {
        let tried: Vec<_> = families.iter().map(|family| aim.example(family, *weights)).collect();
        if tried.iter().all(Result::is_err) {
            // A family that has the dimensions says most about what is wrong with their values.
            let causes = tried.into_iter().filter_map(Result::err).map(|error| error.to_string());
            let cause = causes.min_by_key(|cause| cause.contains("it has no")).unwrap_or_default();
            bad_input!("no model of type {weights} can have what --set asks for: {cause}");
        }
    }
    families.retain(|family| !aim.examples(family).is_empty());
    if let (Kind::Choice(cache_types), true) = (Knob::CacheK.spec().kind, aim.are_types_named) {
        search.space.cache_types = aim.types.iter().map(|it| it.name()).filter(|it| cache_types.contains(it)).collect();
    }
    Ok(())
}
