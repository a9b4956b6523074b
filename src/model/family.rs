//! A kind of generated model, whether it was written by hand or learned from a build.

use std::sync::Arc;

use super::dimension::Range;
use super::families::Written;
use super::weights::{DOWN_OUTLIERS, WEIGHT_OPTIONS};
use super::{Blueprint, Dimension, ModelError, PRE_TOKENIZERS, Recipe, Shape, WeightType};

#[derive(Clone)]
pub struct Family(pub(super) Source);

#[derive(Clone)]
pub(super) enum Source {
    Written(&'static Written),
    Learned(Arc<Blueprint>),
}

impl Family {
    pub fn written(name: &str) -> Result<Family, ModelError> {
        Written::named(name).map(|written| Family(Source::Written(written)))
    }

    pub fn all_written() -> impl Iterator<Item = Family> {
        Written::ALL.iter().map(|written| Family(Source::Written(written)))
    }

    pub fn learned(blueprint: Arc<Blueprint>) -> Family {
        Family(Source::Learned(blueprint))
    }

    pub fn blueprint(&self) -> Option<&Arc<Blueprint>> {
        match &self.0 {
            Source::Written(_) => None,
            Source::Learned(blueprint) => Some(blueprint),
        }
    }

    pub fn name(&self) -> &str {
        match &self.0 {
            Source::Written(written) => written.name,
            Source::Learned(blueprint) => &blueprint.architecture,
        }
    }

    pub fn architecture(&self) -> &str {
        match &self.0 {
            Source::Written(written) => written.architecture,
            Source::Learned(blueprint) => &blueprint.architecture,
        }
    }

    /// What its recipes can have or not.
    pub fn options(&self) -> Vec<&str> {
        let own = self.blueprint().into_iter().flat_map(|blueprint| blueprint.options.keys().map(String::as_str));
        // Those outliers are near FP16's limit, which is safe only where we know what comes before and after them.
        let is_safe = |option: &&str| *option != DOWN_OUTLIERS || self.blueprint().is_none();
        WEIGHT_OPTIONS.into_iter().filter(is_safe).chain(own).collect()
    }

    /// Its small default shape, widened if the type's blocks need longer rows.
    pub fn recipe(&self, weights: WeightType, seed: u64) -> Recipe {
        let mut recipe = Recipe {
            version: Recipe::VERSION,
            family: self.name().to_owned(),
            weights,
            mix: None,
            seed,
            pre_tokenizer: PRE_TOKENIZERS[0].to_owned(),
            large_activations: false,
            shape: self.ranges().iter().map(|range| (range.dimension, range.default)).collect(),
            options: Default::default(),
            blueprint: self.blueprint().cloned(),
        };
        let block = weights.tensor_type().block as u32;
        let widening = block.div_ceil(self.width(&recipe.shape).max(1));
        recipe.shape.entry(self.width_factor()).and_modify(|factor| *factor = factor.saturating_mul(widening));
        recipe.shape.entry(Dimension::FeedForward).and_modify(|hidden| *hidden = block.max(*hidden));
        recipe
    }

    pub(super) fn ranges(&self) -> Vec<Range> {
        match &self.0 {
            Source::Written(written) => written.ranges().collect(),
            Source::Learned(blueprint) => blueprint.ranges(),
        }
    }

    pub(super) fn width(&self, shape: &Shape) -> u32 {
        match &self.0 {
            Source::Written(written) => written.width_of(shape),
            Source::Learned(blueprint) => blueprint.width().at(shape).unwrap_or(0),
        }
    }

    fn width_factor(&self) -> Dimension {
        match &self.0 {
            Source::Written(written) => written.width.0[0],
            Source::Learned(blueprint) => super::dimensions_in(blueprint.width().0).next().unwrap_or(Dimension::Width),
        }
    }

    /// What its real models use, where that is known.
    pub(super) fn pre_tokenizer(&self) -> &'static str {
        if let Source::Written(written) = &self.0 { written.pre_tokenizer } else { PRE_TOKENIZERS[0] }
    }

    pub(super) fn adds_bos(&self) -> bool {
        matches!(&self.0, Source::Written(written) if written.adds_bos)
    }
}
