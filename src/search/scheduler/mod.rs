//! One job's choice of the next case. It does no I/O, and with `--runs` it never looks at a clock.

mod relations;
mod stretched;

use std::collections::{HashMap, HashSet};

use rand::Rng;
use rand::seq::IndexedRandom;

use super::Search;
use super::budget::Budget;
use super::candidate::{Candidate, twice};
use super::coverage::{features, kernel_feature};
use super::models::{ModelTurns, Purpose};
use super::pace::Lap;
use super::stretches::Stretches;
use super::tokenizers::TokenizerTurns;
use super::warmth::{USUAL_LOSS_SECONDS, Warmth};
use crate::case::{Case, Knob, Knobs, Model, Relation};
use crate::compare::SUSPICIOUS_EXCESS;
use crate::error::Result;
use crate::generate::{self, Constraints, Length, Random};
use crate::model::{ModelFacts, Recipe, WeightType};
use crate::result::{Comparison, Verdict};
use crate::target::Models;

/// The parts of the guidance, which the benchmark turns off one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Guidance {
    /// Share the time out among chunk lengths, and pass over cases that cost far more than their like
    Budget,
    /// Take families, relations and pre-tokenizers in turn, and of a few candidates, run the one with the rarest coverage
    Novelty,
    /// With --corpus, mutate the cases that came closest to the noise limit, or reached new coverage
    Pool,
    /// Draw less of what has only led to known bugs
    Steer,
}

/// Cases on a model, loaded in one way, before the next. This spreads the cost of making and loading it.
const CASES_A_MODEL: u32 = 8;
/// Length tests the memory more than the layers, and most families share the plain cache. So this share of their
/// longer cases goes to another model.
const PLAIN_MEMORY_REDRAWN: f64 = 0.65;
/// A long route tests what many short ones would, and may cost this many times as much: among other relations, and alone.
const ROUTE_WORTH: [f64; 2] = [2.0, 10.0];
const CANDIDATES: usize = 3;
const ATTEMPTS: usize = 32;
const POOL_CASES: usize = 256;
/// The share of generated models that get only `kernels` cases, and the same with `--op`.
const AUDITED_MODELS: f64 = 0.15;
const AIMED_AUDITED_MODELS: f64 = 0.5;
/// A device rounds so coarsely that logits hide most faults of its kernels.
const DEVICE_AUDITED_MODELS: f64 = 0.35;
/// A case that needs nothing new takes up to this many times its estimate.
const MOST_DUE: f64 = 2.0;

/// In seconds: all of a case, and the part inside llama.cpp's decode.
#[derive(Clone, Copy)]
pub struct Took {
    pub seconds: f64,
    pub decoding: f64,
    pub is_skipped: bool,
}

/// What a candidate is made on.
#[derive(Clone)]
struct ModelChoice {
    pair: [Model; 2],
    facts: ModelFacts,
    parent: Option<Case>,
    is_for_audits: bool,
}

pub struct Scheduler<'a> {
    search: &'a Search,
    pub random: Random,
    lengths: Vec<Length>,
    pub turns: ModelTurns<'a>,
    budget: Budget,
    stretches: Stretches,
    /// Where there is a device.
    warmth: Option<Warmth>,
    /// The next long case.
    waiting: Option<Candidate>,
    current: Option<ModelChoice>,
    cases_on_current: u32,
    tokenizers: TokenizerTurns,
    /// Side A of the last candidate on the current model.
    loaded: Knobs,
    visits: HashMap<u64, u32>,
    relations_had: HashSet<Relation>,
    pool: Vec<Case>,
    highest_excess: HashMap<(String, Relation), f64>,
    /// Architectures.
    unknown_to_base: HashSet<String>,
    /// Hits of known bugs, by relation and family, or by pre-tokenizer.
    repeats: HashMap<(Option<Relation>, String), u32>,
}

impl<'a> Scheduler<'a> {
    /// `start`, from 0 to below 1, is where in the lists of families and pre-tokenizers this job begins.
    pub fn new(
        search: &'a Search,
        reference: ModelFacts,
        random: Random,
        start: f64,
        pool: Vec<Case>,
    ) -> Scheduler<'a> {
        Scheduler {
            search,
            random,
            lengths: search.lengths(),
            turns: ModelTurns::new(search, start),
            budget: Budget::new(reference, search.space.has_device(), search.models.is_none()),
            stretches: Stretches::new(search.stretches(), search.space.has_device()),
            warmth: search.space.has_device().then(|| Warmth::new(search.space.testbed.compiles_shaders)),
            waiting: None,
            current: None,
            cases_on_current: 0,
            tokenizers: TokenizerTurns::new(start),
            loaded: Knobs::default(),
            visits: HashMap::new(),
            relations_had: HashSet::new(),
            pool,
            highest_excess: HashMap::new(),
            unknown_to_base: HashSet::new(),
            repeats: HashMap::new(),
        }
    }

    fn uses(&self, guidance: Guidance) -> bool {
        self.search.guidance.contains(&guidance)
    }

    /// `None` where no draw gave a case that llama.cpp allows and that could show something.
    pub fn next(&mut self, models: &Models, seconds_left: f64) -> Result<Option<Candidate>> {
        let pace = self.budget.pace(Length::Medium);
        if let Some((stretch, most_seconds)) = self.stretches.in_need(seconds_left, pace) {
            let candidate = self.stretched(models, stretch, most_seconds)?;
            self.stretches.offer(stretch, candidate);
        }
        if let Some(candidate) = self.stretches.take_paid(seconds_left, pace) {
            return Ok(Some(candidate));
        }
        let mut length = self.next_length();
        if length == Length::Long && self.uses(Guidance::Budget) && self.waiting.is_none() {
            // Such a case can cost many times the last, so it waits until its length has earned the time.
            let Some(candidate) = self.candidate(models, length, seconds_left)? else { return Ok(None) };
            self.waiting = Some(candidate);
            length = self.next_length();
        }
        match self.waiting.take_if(|_| length == Length::Long) {
            Some(candidate) if self.budget.fits_in(length, self.budget.estimate(&candidate), seconds_left) => {
                Ok(Some(candidate))
            }
            _ => self.candidate(models, length, seconds_left),
        }
    }

    fn candidate(&mut self, models: &Models, length: Length, seconds_left: f64) -> Result<Option<Candidate>> {
        // On the CPU a long case dwarfs the making of its model, so each candidate for one gets a model of its own.
        let first_alone = if self.search.space.has_device() { Length::HugeText } else { Length::Medium };
        let keeps_model = self.search.models.is_some() || length < first_alone;
        // Longer cases are few, and choosing them for rarity would crowd out the settings that people really use.
        let wanted = if self.uses(Guidance::Novelty) && length < Length::Medium { CANDIDATES } else { 1 };
        let (mut candidates, mut cheapest): (Vec<Candidate>, Option<(f64, Candidate)>) = (Vec::new(), None);
        let mut choice = None;
        for attempt in 0..ATTEMPTS {
            if choice.is_none() || !keeps_model {
                choice = self.next_model_choice(models, length, keeps_model)?;
            }
            let Some(ModelChoice { pair, facts, parent, is_for_audits }) = &choice else { break };
            let is_redrawn =
                !keeps_model && !is_for_audits && attempt < ATTEMPTS / 2 && !facts.has_own_kind_of_memory();
            if is_redrawn && self.random.random_bool(PLAIN_MEMORY_REDRAWN) {
                continue;
            }
            let relation = match is_for_audits {
                true => Relation::Kernels,
                false => self.next_relation(length, facts, parent.as_ref().filter(|_| attempt < ATTEMPTS / 2)),
            };
            let loaded =
                Some(&self.loaded).filter(|_| keeps_model && self.cases_on_current > 1 && attempt < ATTEMPTS / 2);
            let constraints = Constraints { models: pair, facts, relation, length, loaded, stretch: None };
            let drawn = match parent {
                Some(parent) => generate::vary(&self.search.space, constraints, parent, &mut self.random),
                None => generate::draw(&self.search.space, constraints, &mut self.random),
            };
            let is_in_reach = |case: &Case| self.search.reach.as_ref().is_none_or(|reach| reach.has_case(case, facts));
            let Some(case) = drawn.filter(is_in_reach) else { continue };
            let inherited = parent.as_ref().map(|parent| parent.a.text.clone());
            let candidate = Candidate { inherited, ..Candidate::new(case, facts, length) };
            let seconds = self.budget.estimate(&candidate);
            if self.can_afford(&candidate, seconds, seconds_left) {
                candidates.push(candidate);
            } else {
                let seconds = seconds + if self.is_warm_enough(&candidate) { 0.0 } else { USUAL_LOSS_SECONDS };
                if cheapest.as_ref().is_none_or(|(least, _)| seconds < *least) {
                    cheapest = Some((seconds, candidate));
                }
            }
            if candidates.len() >= wanted {
                break;
            }
        }
        let rarest = candidates
            .into_iter()
            .map(|candidate| (self.rarity(&candidate), candidate))
            .max_by(|x, y| x.0.total_cmp(&y.0));
        if rarest.is_none() {
            self.cases_on_current = CASES_A_MODEL;
        }
        // Pins can make every case expensive.
        let candidate = rarest.or(cheapest).map(|(_, candidate)| candidate);
        match &candidate {
            Some(candidate) if keeps_model => self.loaded = candidate.case.a.side.knobs.clone(),
            Some(_) => {}
            None => self.budget.charge_turn(length, 1.0),
        }
        Ok(candidate)
    }

    fn is_warm_enough(&self, Candidate { case, facts, .. }: &Candidate) -> bool {
        self.warmth.as_ref().is_none_or(|warmth| warmth.allows(case, facts))
    }

    fn can_afford(&mut self, candidate: &Candidate, seconds: f64, seconds_left: f64) -> bool {
        let Candidate { case, length, .. } = candidate;
        let visits = self.visits.get(&kernel_feature(&case.b)).copied().unwrap_or(0);
        let worth = ROUTE_WORTH[usize::from(self.search.space.relations.len() == 1)];
        let price = if case.b.route.is_free_form() && *length < Length::Long { seconds / worth } else { seconds };
        let chance =
            self.budget.chance(*length, case.chunk_tokens(), price, self.uses(Guidance::Novelty).then_some(visits));
        let chance =
            chance.filter(|_| self.budget.fits_in(*length, seconds, seconds_left) && self.is_warm_enough(candidate));
        !self.uses(Guidance::Budget) || chance.is_some_and(|chance| self.random.random_bool(chance))
    }

    fn next_model_choice(&mut self, models: &Models, length: Length, keeps_model: bool) -> Result<Option<ModelChoice>> {
        if keeps_model {
            self.cases_on_current = if self.cases_on_current < CASES_A_MODEL { self.cases_on_current + 1 } else { 1 };
        }
        if let Some(current) = self.current.clone().filter(|_| keeps_model && self.cases_on_current > 1) {
            return Ok(Some(current));
        }
        let is_free = length != Length::HugeText && !self.turns.is_first_round();
        let from_pool = self.uses(Guidance::Pool) && is_free && self.random.random_ratio(1, 4);
        let parent = if from_pool { self.pool.choose(&mut self.random).cloned() } else { None };
        let is_for_audits = length != Length::HugeText && parent.is_none() && self.is_turn_for_audits();
        let purpose = match keeps_model {
            _ if is_for_audits => Purpose::Audits,
            true => Purpose::ShortCases,
            false => Purpose::LongCase,
        };
        self.turns.parameters_on_device = self.budget.parameters_on_device();
        let pair = match &self.search.models {
            Some(models) => Some(models.clone()),
            None if length == Length::HugeText => self.tokenizer_model().map(twice),
            None => self.turns.next(parent.as_ref().and_then(Case::recipe), purpose, &mut self.random).map(twice),
        };
        let Some(pair) = pair else { return Ok(None) };
        let choice = ModelChoice { facts: models.facts(&pair[0])?, pair, parent, is_for_audits };
        if keeps_model && self.search.models.is_none() {
            self.current = Some(ModelChoice { parent: None, ..choice.clone() });
        }
        Ok(Some(choice))
    }

    /// Side A's model, or the next generated one.
    pub fn any_model(&mut self) -> Option<Model> {
        match &self.search.models {
            Some([model, _]) => Some(model.clone()),
            None => self.turns.next(None, Purpose::LongCase, &mut self.random).map(Model::Generated),
        }
    }

    fn is_turn_for_audits(&mut self) -> bool {
        match &self.search.space.relations[..] {
            [Relation::Kernels] => true,
            relations if !relations.contains(&Relation::Kernels) || self.turns.is_first_round() => false,
            _ if self.search.reach.is_some() => self.random.random_bool(AIMED_AUDITED_MODELS),
            _ if self.search.space.has_device() => self.random.random_bool(DEVICE_AUDITED_MODELS),
            _ => self.random.random_bool(AUDITED_MODELS),
        }
    }

    fn tokenizer_model(&mut self) -> Option<Recipe> {
        let family = self.turns.first_family()?.clone();
        let pre_tokenizer = loop {
            let name = self.tokenizers.next(self.uses(Guidance::Novelty), &mut self.random);
            let promise = self.promise(None, name);
            if self.random.random_bool(promise) {
                break name.to_owned();
            }
        };
        Some(Recipe { pre_tokenizer, ..family.recipe(WeightType::F32, 0) })
    }

    fn promise(&self, relation: Option<Relation>, name: &str) -> f64 {
        let repeats = self.repeats.get(&(relation, name.to_owned())).filter(|_| self.uses(Guidance::Steer));
        (1.0 + f64::from(repeats.copied().unwrap_or(0))).powi(-2)
    }

    fn next_length(&mut self) -> Length {
        match self.uses(Guidance::Budget) {
            true => self
                .budget
                .next_length(&self.lengths, self.waiting.as_ref().map(|candidate| self.budget.estimate(candidate))),
            false => *self.lengths.choose(&mut self.random).unwrap_or(&Length::Tiny),
        }
    }

    fn rarity(&self, Candidate { case, facts, .. }: &Candidate) -> f64 {
        let features = features(case, facts);
        let sum: f64 = features
            .iter()
            .map(|feature| 1.0 / (1.0 + f64::from(self.visits.get(feature).copied().unwrap_or(0))))
            .sum();
        sum / features.len() as f64 * self.promise(Some(case.relation), &facts.architecture)
    }

    /// Takes in a case that has run, and says whether it is worth keeping in a corpus.
    pub fn learn(&mut self, candidate: &Candidate, comparison: &Comparison, took: Took) -> bool {
        let Candidate { case, facts, length, stretch, .. } = candidate;
        let ended_early = took.is_skipped || comparison.failures().next().is_some();
        let (usual, took) = (self.budget.estimate(candidate), Some(took).filter(|_| self.search.runs.is_none()));
        let seconds = took.map_or(usual, |took| took.seconds);
        if let Some(warmth) = &mut self.warmth {
            warmth.charge(case, facts, seconds, took.map_or(USUAL_LOSS_SECONDS, |_| seconds - MOST_DUE * usual));
        }
        // A run that ended early proves no speed.
        if comparison.difference.is_some() {
            self.budget.note_speed(candidate, took.map(|took| took.decoding));
        }
        let lap = Lap { estimate: usual, seconds, ended_early };
        self.stretches.charge(*stretch, lap, self.budget.pace(Length::Medium));
        stretch.inspect(|stretch| self.stretches.note_outcome(*stretch, comparison.verdict == Verdict::Skipped));
        if stretch.is_none() {
            self.budget.charge_case(*length, lap);
        }
        match case.recipe() {
            Some(recipe) if comparison.verdict == Verdict::Skipped => self.turns.note_miss(&recipe.family),
            Some(recipe) => self.turns.note_comparison(&recipe.family),
            None => {}
        }

        self.relations_had.insert(case.relation);
        let mut is_new_coverage = false;
        for feature in features(case, facts) {
            let visits = self.visits.entry(feature).or_default();
            is_new_coverage |= *visits == 0;
            *visits += 1;
        }
        if *length == Length::Tiny && self.search.models.is_none() {
            self.budget.note_tiny_case(is_new_coverage);
        }
        let highest_excess =
            self.highest_excess.entry((facts.architecture.clone(), case.relation)).or_insert(SUSPICIOUS_EXCESS);
        let is_higher = comparison.excess() > *highest_excess;
        let is_affordable = *length != Length::HugeText && stretch.is_none();
        let keeps = (is_new_coverage || is_higher) && is_affordable && !comparison.is_finding(case);
        if keeps {
            *highest_excess = highest_excess.max(comparison.excess());
        }
        if keeps && self.uses(Guidance::Pool) {
            if self.pool.len() >= POOL_CASES {
                self.pool.swap_remove(self.random.random_range(0..self.pool.len() as u32) as usize);
            }
            self.pool.push(case.clone());
        }
        keeps
    }

    /// The same case in F32 throughout, where noise is too faint to hide a fault, if this one looks suspicious.
    pub fn in_f32(&self, candidate: &Candidate, comparison: &Comparison) -> Option<Candidate> {
        let case = &candidate.case;
        let is_suspicious = comparison.excess() > SUSPICIOUS_EXCESS || comparison.is_finding(case);
        let recipe = case.recipe().filter(|_| comparison.verdict == Verdict::Rounding && is_suspicious)?;
        let mut exact = case.with_model(&Model::Generated(recipe.with_weights(WeightType::F32)));
        for knob in [Knob::CacheK, Knob::CacheV].into_iter().filter(|knob| self.search.space.is_free(*knob)) {
            exact = exact.with_knob(knob, Some("f32"));
        }
        let facts = exact.recipe()?.facts();
        exact.expect = self.search.space.expectation(&exact, &facts);
        // A model of real proportions can be too large in F32.
        let is_worthwhile = exact != *case && facts.bytes > 0 && self.search.space.allows(&exact, &facts);
        is_worthwhile.then(|| Candidate { facts, ..candidate.with_case(exact) })
    }

    /// This case's fault is known now.
    pub fn avoid(&mut self, candidate: &Candidate) {
        // One case against the base says nothing about the next.
        if candidate.case.relation == Relation::Given
            && self.search.space.has_base
            && candidate.length != Length::HugeText
        {
            return;
        }
        let key = match candidate.length {
            Length::HugeText => {
                (None, candidate.case.recipe().map(|recipe| recipe.pre_tokenizer.clone()).unwrap_or_default())
            }
            _ => (Some(candidate.case.relation), candidate.facts.architecture.clone()),
        };
        *self.repeats.entry(key).or_default() += 1;
        self.cases_on_current += CASES_A_MODEL / 2;
    }

    /// Leaves the candidate's architecture to side A alone.
    pub fn keep_from_base(&mut self, candidate: &Candidate) {
        self.unknown_to_base.insert(candidate.facts.architecture.clone());
    }

    /// Leaves the current model, and with `family`, all of its kind.
    pub fn give_up(&mut self, candidate: &Candidate, family: bool) {
        match candidate.stretch {
            Some(stretch) => self.stretches.offer(stretch, None),
            None => self.budget.charge_turn(candidate.length, 0.25),
        }
        self.cases_on_current = CASES_A_MODEL;
        match candidate.case.recipe() {
            Some(recipe) if family => self.turns.give_up(&recipe.family),
            Some(recipe) => self.turns.note_miss(&recipe.family),
            None => {}
        }
    }
}
