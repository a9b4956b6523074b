//! The types and dimensions that a search's models are held to.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::search::draw_weights;
use super::{Dimension, ModelError, Recipe, Shape, WeightType};

#[derive(Clone, Debug, Default)]
pub struct Aim {
    /// Empty for all.
    pub types: Vec<WeightType>,
    pub shape: Shape,
}

impl Aim {
    pub fn types(&self) -> &[WeightType] {
        if self.types.is_empty() { WeightType::ALL } else { &self.types }
    }

    pub fn allows(&self, recipe: &Recipe) -> bool {
        self.types().contains(&recipe.weights)
            && self.shape.iter().all(|(it, value)| recipe.shape.get(it) == Some(value))
    }

    pub fn draw_type(&self, rng: &mut impl Rng) -> WeightType {
        self.types.choose(rng).copied().unwrap_or_else(|| draw_weights(rng))
    }

    /// A small recipe, or why the family has none of this type.
    pub fn example(&self, family: &str, weights: WeightType) -> Result<Recipe, ModelError> {
        let mut recipe = Recipe::new(family, weights, 0)?;
        recipe.shape.extend(&self.shape);
        match recipe.validate() {
            Ok(()) => Ok(recipe),
            Err(error) => {
                let rng = &mut rand_chacha::ChaCha8Rng::seed_from_u64(0);
                Recipe::draw_pinned(family, weights, &self.shape, rng).ok_or(error)
            }
        }
    }

    /// One recipe for each graph that the family can have: with experts and without.
    pub fn examples(&self, family: &str) -> Vec<Recipe> {
        let Some(first) = self.types().iter().find_map(|weights| self.example(family, *weights).ok()) else {
            return Vec::new();
        };
        let mut other = first.clone();
        other.shape.insert(Dimension::Experts, if first.get(Dimension::Experts) == 0 { 4 } else { 0 });
        other
            .shape
            .entry(Dimension::ExpertsUsed)
            .and_modify(|used| *used = if first.get(Dimension::Experts) == 0 { 2 } else { 1 });
        let other = Some(other).filter(|other| self.allows(other) && other.validate().is_ok());
        [first].into_iter().chain(other).collect()
    }
}
