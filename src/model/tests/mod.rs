//! What can be checked without llama.cpp. tests/models.rs runs the models.

mod blueprint;
mod byte_order;
mod cache;
mod reader;
mod recipe;
mod twin;

use super::{Dimension, Recipe, WeightType};

fn recipe(family: &str, weights: WeightType, changes: &[(Dimension, u32)]) -> Recipe {
    let mut recipe = Recipe::new(family, weights, 0).unwrap();
    recipe.shape.extend(changes.iter().copied());
    recipe
}

fn llama() -> Recipe {
    recipe("llama", WeightType::F32, &[])
}
