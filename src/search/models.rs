//! One job's choice of the next generated model.

use std::collections::BTreeSet;

use rand::seq::{IndexedRandom, SliceRandom};

use super::{Guidance, Search};
use crate::generate::Random;
use crate::learn::Operations;
use crate::model::{Family, Recipe, WeightType};

/// Draws in a row that may miss the search's aim.
const ATTEMPTS: usize = 64;
/// A family that was just learned gets the next models until it has a comparison, or so many of its cases have given none.
const NEWCOMER_MISSES: u32 = 16;
/// Most draws never run, since they are passed over for their cost. But a family may allow no case at all.
const NEWCOMER_DRAWS: u32 = 512;

struct Newcomer {
    family: Family,
    draws: u32,
    misses: u32,
}

pub struct ModelTurns<'a> {
    search: &'a Search,
    /// Those that take turns.
    families: Vec<Family>,
    given_up: BTreeSet<String>,
    newcomer: Option<Newcomer>,
    /// The family that was drawn last for each purpose.
    turns: [usize; 5],
    /// The jobs' first round of the families is in F32, where noise hides nothing.
    f32_turns_left: usize,
    /// The types that wait for their turn under the audit.
    unaudited: Vec<WeightType>,
    /// How often each operation was drawn for many threads.
    threaded: Operations,
    /// Where a device does the work, the most parameters that a token can afford to use.
    pub parameters_on_device: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    LongCase,
    ShortCases,
    Audits,
    ManyThreads,
    /// With the most parameters that a token may use.
    RealProportions(u64),
}

impl Purpose {
    fn turn(self) -> usize {
        match self {
            Purpose::LongCase => 0,
            Purpose::ShortCases => 1,
            Purpose::Audits => 2,
            Purpose::ManyThreads => 3,
            Purpose::RealProportions(_) => 4,
        }
    }
}

impl<'a> ModelTurns<'a> {
    /// `start`, from 0 to below 1, is where in the list of families this job begins.
    pub fn new(search: &'a Search, start: f64) -> ModelTurns<'a> {
        let families = search.families.clone();
        let is_free = !search.aim.are_types_named && search.models.is_none();
        // A device rounds F32 as coarsely as F16.
        let has_first_round = search.guidance.contains(&Guidance::Novelty) && is_free && !search.space.has_device();
        ModelTurns {
            search,
            turns: [(start * families.len() as f64) as usize; 5],
            f32_turns_left: if has_first_round { families.len().div_ceil(search.jobs as usize) } else { 0 },
            given_up: BTreeSet::new(),
            newcomer: None,
            unaudited: Vec::new(),
            threaded: Operations::new(),
            parameters_on_device: None,
            families,
        }
    }

    pub fn is_first_round(&self) -> bool {
        self.f32_turns_left > 0
    }

    pub fn first_family(&self) -> Option<&Family> {
        self.families.first()
    }

    pub fn has_newcomer(&self) -> bool {
        self.newcomer.is_some()
    }

    pub fn introduce(&mut self, family: Family) {
        self.newcomer = Some(Newcomer { family, draws: 0, misses: 0 });
    }

    pub fn note_comparison(&mut self, family: &str) {
        self.newcomer.take_if(|newcomer| newcomer.family.name() == family);
    }

    /// A case of the family ran, and gave no comparison.
    pub fn note_miss(&mut self, family: &str) {
        self.newcomer.take_if(|newcomer| {
            newcomer.misses += u32::from(newcomer.family.name() == family);
            newcomer.misses >= NEWCOMER_MISSES
        });
    }

    pub fn give_up(&mut self, family: &str) {
        self.families.retain(|known| known.name() != family);
        self.given_up.insert(family.to_owned());
        self.note_comparison(family);
    }

    /// A neighbour of `parent`, or else a fresh recipe.
    pub fn next(&mut self, parent: Option<&Recipe>, purpose: Purpose, random: &mut Random) -> Option<Recipe> {
        let search = self.search;
        let is_aimed_at = |recipe: &Recipe| {
            search.aim.allows(recipe) && search.reach.as_ref().is_none_or(|reach| reach.has_model(&recipe.facts()))
        };
        let is_searched = |recipe: &&Recipe| {
            let is_learned =
                recipe.blueprint.is_some() && search.catalog.is_some() && !self.given_up.contains(&recipe.family);
            is_learned || self.families.iter().any(|family| family.name() == recipe.family)
        };
        let mutated = parent.filter(is_searched).map(|recipe| recipe.mutate(random)).filter(is_aimed_at);
        // Each attempt at real proportions is hundreds of draws already.
        let attempts = if matches!(purpose, Purpose::RealProportions(_)) { 2 } else { ATTEMPTS };
        let recipe = mutated.or_else(|| (0..attempts).find_map(|_| self.draw(purpose, random).filter(is_aimed_at)))?;
        Some(Recipe { large_activations: recipe.large_activations && search.large_activations, ..recipe })
    }

    fn draw(&mut self, purpose: Purpose, random: &mut Random) -> Option<Recipe> {
        let aim = &self.search.aim;
        let newcomer = self.newcomer_for(purpose);
        let is_guided = self.search.guidance.contains(&Guidance::Novelty);
        // Chance alone would leave some family out of a short run, and most types.
        let weights = match purpose {
            _ if !is_guided => aim.draw_type(random),
            Purpose::ShortCases if newcomer.is_some() && !aim.are_types_named => WeightType::F32,
            Purpose::ShortCases if self.is_first_round() => {
                self.f32_turns_left -= 1;
                let family = self.in_turn(purpose)?;
                return family.draw_small(WeightType::F32, &aim.shape, random);
            }
            Purpose::Audits => {
                if self.unaudited.is_empty() {
                    self.unaudited = aim.types.clone();
                    self.unaudited.shuffle(random);
                }
                self.unaudited.pop()?
            }
            // Real models are quantized, which the later types are.
            Purpose::RealProportions(_) => aim.draw_type(random).max(aim.draw_type(random)),
            // They have most of a device's kernels too.
            _ if self.parameters_on_device.is_some() => aim.draw_type(random).max(aim.draw_type(random)),
            _ => aim.draw_type(random),
        };
        let is_wanted = |family: &Family| !self.given_up.contains(family.name());
        let of_catalog = || match (self.search.catalog.as_ref()?, purpose) {
            // How work is split among threads is a matter of each operation, and of nothing else in a family.
            (catalog, Purpose::ManyThreads) => catalog.choose_by_operation(&mut self.threaded, is_wanted, random),
            (catalog, _) => catalog.choose(is_wanted, random),
        };
        let on_device = self.parameters_on_device.filter(|_| newcomer.is_none());
        let family = match newcomer.or_else(of_catalog) {
            Some(family) => family,
            None if is_guided => self.in_turn(purpose)?,
            None => self.families.choose(random)?.clone(),
        };
        let recipe = match (purpose, on_device) {
            (Purpose::RealProportions(most), _) => family.draw_real(weights, &aim.shape, most, random),
            (Purpose::ManyThreads, _) => family.draw_shallow(weights, &aim.shape, random),
            (Purpose::LongCase, Some(_)) => family.draw_for_device(weights, &aim.shape, 0, random),
            (Purpose::LongCase, None) => family.draw_for_length(weights, &aim.shape, random),
            (_, Some(most)) => family.draw_for_device(weights, &aim.shape, most, random),
            _ => family.draw_small(weights, &aim.shape, random),
        };
        recipe.map(|recipe| Recipe { mix: recipe.mix.filter(|mix| aim.types.contains(mix)), ..recipe })
    }

    /// Most draws for a long case are passed over for their cost, so it waits for a short one if any can come.
    fn newcomer_for(&mut self, purpose: Purpose) -> Option<Family> {
        let suits = match purpose {
            Purpose::ShortCases | Purpose::Audits => true,
            Purpose::LongCase => !self.search.has_short_cases(),
            Purpose::ManyThreads | Purpose::RealProportions(_) => false,
        };
        self.newcomer.take_if(|newcomer| newcomer.draws >= NEWCOMER_DRAWS);
        let newcomer = self.newcomer.as_mut().filter(|_| suits)?;
        newcomer.draws += 1;
        Some(newcomer.family.clone())
    }

    fn in_turn(&mut self, purpose: Purpose) -> Option<Family> {
        let turn = &mut self.turns[purpose.turn()];
        *turn = (*turn + 1) % self.families.len().max(1);
        self.families.get(*turn).cloned()
    }
}
