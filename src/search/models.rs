//! One job's choice of the next generated model.

use rand::seq::{IndexedRandom, SliceRandom};

use super::{Guidance, Search};
use crate::generate::Random;
use crate::model::{Recipe, WeightType};

/// Draws in a row that may miss the search's aim.
const ATTEMPTS: usize = 64;

pub struct ModelTurns<'a> {
    search: &'a Search,
    pub families: Vec<String>,
    /// The family that was drawn last for a long case, for a run of short ones, and for audits.
    turns: [usize; 3],
    /// The jobs' first round of the families is in F32, where noise hides nothing.
    f32_turns_left: usize,
    /// The types that wait for their turn under the audit.
    unaudited: Vec<WeightType>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    LongCase,
    ShortCases,
    Audits,
}

impl<'a> ModelTurns<'a> {
    /// `start`, from 0 to below 1, is where in the list of families this job begins.
    pub fn new(search: &'a Search, start: f64) -> ModelTurns<'a> {
        let families = search.families.clone();
        let has_first_round =
            search.guidance.contains(&Guidance::Novelty) && search.aim.types.is_empty() && search.models.is_none();
        ModelTurns {
            search,
            turns: [(start * families.len() as f64) as usize; 3],
            f32_turns_left: if has_first_round { families.len().div_ceil(search.jobs as usize) } else { 0 },
            unaudited: Vec::new(),
            families,
        }
    }

    pub fn is_first_round(&self) -> bool {
        self.f32_turns_left > 0
    }

    /// A neighbour of `parent`, or else a fresh recipe.
    pub fn next(&mut self, parent: Option<&Recipe>, purpose: Purpose, random: &mut Random) -> Option<Recipe> {
        let search = self.search;
        let is_aimed_at = |recipe: &Recipe| {
            search.aim.allows(recipe) && search.reach.as_ref().is_none_or(|reach| reach.has_model(&recipe.facts()))
        };
        let parent = parent.filter(|recipe| self.families.contains(&recipe.family));
        let mutated = parent.map(|recipe| recipe.mutate(random)).filter(is_aimed_at);
        let recipe = mutated.or_else(|| (0..ATTEMPTS).find_map(|_| self.draw(purpose, random).filter(is_aimed_at)))?;
        Some(Recipe { large_activations: recipe.large_activations && search.large_activations, ..recipe })
    }

    fn draw(&mut self, purpose: Purpose, random: &mut Random) -> Option<Recipe> {
        let aim = &self.search.aim;
        if !self.search.guidance.contains(&Guidance::Novelty) {
            return Recipe::draw_pinned(self.families.choose(random)?, aim.draw_type(random), &aim.shape, random);
        }
        // Chance alone would leave some family out of a short run, and most types.
        let weights = match purpose {
            Purpose::ShortCases if self.is_first_round() => {
                self.f32_turns_left -= 1;
                WeightType::F32
            }
            Purpose::Audits => {
                if self.unaudited.is_empty() {
                    self.unaudited = aim.types().to_vec();
                    self.unaudited.shuffle(random);
                }
                self.unaudited.pop()?
            }
            _ => aim.draw_type(random),
        };
        let turn = &mut self.turns[purpose as usize];
        *turn = (*turn + 1) % self.families.len().max(1);
        Recipe::draw_pinned(self.families.get(*turn)?, weights, &aim.shape, random)
    }
}
