//! The types and dimensions that a search's models are held to.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::draw::draw_weights;
use super::{Dimension, Family, ModelError, Recipe, Shape, WeightType};

#[derive(Clone, Debug)]
pub struct Aim {
    pub types: Vec<WeightType>,
    /// Whether the user named the types. Otherwise they are all that the builds have.
    pub are_types_named: bool,
    pub shape: Shape,
}

impl Default for Aim {
    fn default() -> Aim {
        Aim { types: WeightType::ALL.to_vec(), are_types_named: false, shape: Shape::new() }
    }
}

impl Aim {
    pub fn is_narrow(&self) -> bool {
        self.are_types_named || !self.shape.is_empty()
    }

    pub fn allows(&self, recipe: &Recipe) -> bool {
        recipe.mix.iter().chain([&recipe.weights]).all(|weights| self.types.contains(weights))
            && self.shape.iter().all(|(it, value)| recipe.shape.get(it) == Some(value))
    }

    pub fn draw_type(&self, rng: &mut impl Rng) -> WeightType {
        let named = self.are_types_named.then(|| self.types.choose(rng).copied()).flatten();
        named.unwrap_or_else(|| draw_weights(&self.types, rng))
    }

    /// A small recipe, or why the family has none of this type.
    pub fn example(&self, family: &Family, weights: WeightType) -> Result<Recipe, ModelError> {
        let mut recipe = family.recipe(weights, 0);
        recipe.shape.extend(&self.shape);
        match recipe.validate() {
            Ok(()) => Ok(recipe),
            Err(error) => {
                let drawn = family.draw_small(weights, &self.shape, &mut rand_chacha::ChaCha8Rng::seed_from_u64(0));
                drawn.map(|drawn| Recipe { shape: drawn.shape, ..recipe }).ok_or(error)
            }
        }
    }

    /// One recipe for each graph that the family can have: with experts and without.
    pub fn examples(&self, family: &Family) -> Vec<Recipe> {
        let dimensions = family.recipe(WeightType::F32, 0).shape;
        let types = self.types.iter().filter(|_| self.shape.keys().all(|pinned| dimensions.contains_key(pinned)));
        let Some(first) = types.into_iter().find_map(|weights| self.example(family, *weights).ok()) else {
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
