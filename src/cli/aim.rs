//! `--type`, `--op` and `--set`, which spend a whole search on one kernel.

use std::sync::Arc;
use std::time::Instant;

use clap::Args;

use super::model::parse_dimension;
use crate::case::{Kind, Knob};
use crate::compare::Harness;
use crate::error::{Result, bad_input};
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
    /// Narrows the search, and refuses what it can't reach.
    pub fn apply(self, search: &mut Search, builds: &[Arc<Build>; 2], start: Instant) -> Result<()> {
        search.aim = Aim { types: self.types, shape: self.set.into_iter().collect() };
        if !search.aim.types.is_empty() || !search.aim.shape.is_empty() {
            narrow_models(search)?;
        }
        if self.op.is_empty() {
            return Ok(());
        }
        let mut harness = Harness::new(builds.clone());
        harness.set_timeout(Timeout::Search);
        let time = harness.clock().at(start + search.time.map_or(super::fuzz::DEFAULT_TIME, |time| time / 2));
        let reach = Reach::survey(&mut harness, search, &self.op, time)?;
        let aim = &search.aim;
        search.families.retain(|family| aim.examples(family).iter().any(|recipe| reach.has_model(&recipe.facts())));
        search.reach = Some(reach);
        Ok(())
    }
}

fn narrow_models(search: &mut Search) -> Result<()> {
    let (aim, families) = (&search.aim, &mut search.families);
    if search.models.is_some() {
        bad_input!("--type and --set shape generated models, and a side names a model of its own");
    }
    // Each type that was named must be within reach, and otherwise any will do.
    let wanted = if aim.types.is_empty() { &[WeightType::F32][..] } else { &aim.types };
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
    if let Kind::Choice(cache_types) = Knob::CacheK.spec().kind {
        search.space.cache_types = aim.types.iter().map(|it| it.name()).filter(|it| cache_types.contains(it)).collect();
    }
    Ok(())
}
