//! One job's choice of the next case. It does no I/O, and with `--runs` it never looks at a clock.

use std::collections::HashMap;

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::Search;
use super::budget::Budget;
use super::coverage::{ground, kernel_ground, relation_ground};
use crate::case::{Case, Knob, Knobs, Model, Relation, Text, rules};
use crate::engine::Models;
use crate::error::Result;
use crate::model::{ModelFacts, PRE_TOKENIZERS, Recipe, SENTENCEPIECE, WeightType};
use crate::mutate::{self, Length, Order, Random};
use crate::verdict::{Comparison, Verdict};

/// The parts of the guidance, which the benchmark turns off one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Guidance {
    /// Share the time out among chunk lengths, and pass over cases that cost far more than their like
    Budget,
    /// Take families, relations and pre-tokenizers in turn, and of a few drafts, run the one on the least trodden ground
    Novelty,
    /// With --corpus, mutate the cases that came closest to the noise limit, or reached new ground
    Pool,
    /// Draw less of what has only led to known causes
    Steer,
}

/// Cases on a model, loaded in one way, before the next. This spreads the cost of making and loading it.
const CASES_A_MODEL: u32 = 8;
/// The weight of a relation that a family has had, against one that it hasn't.
const TRIED_RELATION: f64 = 0.1;
const DRAFTS: usize = 3;
const ATTEMPTS: usize = 32;
const POOL_CASES: usize = 256;
/// A difference this near the limit may be a fault that the noise of coarse weights hides.
const SUSPICIOUS_EXCESS: f64 = 0.15;

/// A case that still needs its texts.
pub struct Draft {
    pub case: Case,
    pub facts: ModelFacts,
    pub length: Length,
    /// The text of the case that it was mutated from.
    pub inherited: Option<Text>,
}

/// What a draft is made on.
#[derive(Clone)]
struct Subject {
    pair: [Model; 2],
    facts: ModelFacts,
    parent: Option<Case>,
}

pub struct Guide<'a> {
    search: &'a Search,
    pub random: Random,
    lengths: Vec<Length>,
    families: Vec<String>,
    budget: Budget,
    /// The next long case.
    waiting: Option<Draft>,
    current: Option<Subject>,
    cases_on_current: u32,
    /// The family that was drawn last for a long case, and for a run of short ones.
    turns: [usize; 2],
    /// The jobs' first round of the families is in F32, where noise hides nothing.
    sharp_turns_left: usize,
    /// Those that wait for their turn at a huge text, of which a short run has few.
    tokenizers: Vec<&'static str>,
    /// Side A of the last draft on the current model.
    loaded: Knobs,
    trodden: HashMap<u64, u32>,
    pool: Vec<Case>,
    loudest: HashMap<(String, Relation), f64>,
    /// Hits of known causes, by relation and family, or by pre-tokenizer.
    repeats: HashMap<(Option<Relation>, String), u32>,
}

impl<'a> Guide<'a> {
    /// `start`, from 0 to below 1, is where in the lists of families and pre-tokenizers this job begins.
    pub fn new(search: &'a Search, reference: ModelFacts, random: Random, start: f64, pool: Vec<Case>) -> Guide<'a> {
        let in_turn = |count: usize| (start * count as f64) as usize;
        // The first round is a survey of patterns, and SentencePiece has none.
        let mut tokenizers: Vec<&str> = PRE_TOKENIZERS.iter().copied().filter(|name| *name != SENTENCEPIECE).collect();
        tokenizers.rotate_left(in_turn(PRE_TOKENIZERS.len() - 1));
        Guide {
            search,
            random,
            lengths: search.space.lengths(search.models.as_ref().is_some_and(|[a, b]| a != b)),
            families: search.families.clone(),
            budget: Budget::new(reference, search.space.has_device(), search.models.is_none()),
            waiting: None,
            current: None,
            cases_on_current: 0,
            turns: [in_turn(search.families.len()); 2],
            sharp_turns_left: search.families.len().div_ceil(search.jobs as usize),
            tokenizers,
            loaded: Knobs::default(),
            trodden: HashMap::new(),
            pool,
            loudest: HashMap::new(),
            repeats: HashMap::new(),
        }
    }

    fn uses(&self, guidance: Guidance) -> bool {
        self.search.guidance.contains(&guidance)
    }

    /// `None` where no draw gave a case that llama.cpp allows and that could show something.
    pub fn next(&mut self, models: &Models, seconds_left: f64) -> Result<Option<Draft>> {
        let mut length = self.next_length();
        if length == Length::Long && self.uses(Guidance::Budget) && self.waiting.is_none() {
            // Such a case can cost many times the last, so it waits until its length has earned the time.
            let Some(draft) = self.draft(models, length, seconds_left)? else { return Ok(None) };
            self.waiting = Some(draft);
            length = self.next_length();
        }
        match self.waiting.take_if(|_| length == Length::Long) {
            Some(draft) if self.budget.fits_in(length, self.budget.estimate(&draft), seconds_left) => Ok(Some(draft)),
            _ => self.draft(models, length, seconds_left),
        }
    }

    fn draft(&mut self, models: &Models, length: Length, seconds_left: f64) -> Result<Option<Draft>> {
        // A long case dwarfs the making of its model, so each draft for one gets a model of its own.
        let keeps_model = self.search.models.is_some() || length < Length::Medium;
        // Longer cases are few, and choosing them for rarity would crowd out the settings that people really use.
        let wanted = if self.uses(Guidance::Novelty) && length < Length::Medium { DRAFTS } else { 1 };
        let (mut drafts, mut cheapest): (Vec<Draft>, Option<(f64, Draft)>) = (Vec::new(), None);
        let mut subject = None;
        for attempt in 0..ATTEMPTS {
            if subject.is_none() || !keeps_model {
                subject = self.next_subject(models, length, keeps_model)?;
            }
            let Some(Subject { pair, facts, parent }) = &subject else { break };
            let relation = self.next_relation(length, facts, parent.as_ref().filter(|_| attempt < ATTEMPTS / 2));
            let loaded =
                Some(&self.loaded).filter(|_| keeps_model && self.cases_on_current > 1 && attempt < ATTEMPTS / 2);
            let order = Order { models: pair, facts, relation, length, loaded };
            let drawn = match parent {
                Some(parent) => mutate::vary(&self.search.space, order, parent, &mut self.random),
                None => mutate::draft(&self.search.space, order, &mut self.random),
            };
            let Some(case) = drawn else { continue };
            let draft = Draft {
                case,
                facts: facts.clone(),
                length,
                inherited: parent.as_ref().map(|parent| parent.a.text.clone()),
            };
            let seconds = self.budget.estimate(&draft);
            if self.can_afford(&draft, seconds, seconds_left) {
                drafts.push(draft);
            } else if cheapest.as_ref().is_none_or(|(least, _)| seconds < *least) {
                cheapest = Some((seconds, draft));
            }
            if drafts.len() >= wanted {
                break;
            }
        }
        let rarest = drafts.into_iter().map(|draft| (self.rarity(&draft), draft)).max_by(|x, y| x.0.total_cmp(&y.0));
        if rarest.is_none() {
            self.cases_on_current = CASES_A_MODEL;
        }
        // Pins can make every case dear.
        let draft = rarest.or(cheapest).map(|(_, draft)| draft);
        match &draft {
            Some(draft) if keeps_model => self.loaded = draft.case.a.side.knobs.clone(),
            Some(_) => {}
            None => self.budget.charge_turn(length, 1.0),
        }
        Ok(draft)
    }

    fn can_afford(&mut self, Draft { case, length, .. }: &Draft, seconds: f64, seconds_left: f64) -> bool {
        let visits = self.trodden.get(&kernel_ground(&case.b)).copied().unwrap_or(0);
        let chance =
            self.budget.chance(*length, case.chunk_tokens(), seconds, self.uses(Guidance::Novelty).then_some(visits));
        let chance = chance.filter(|_| self.budget.fits_in(*length, seconds, seconds_left));
        !self.uses(Guidance::Budget) || chance.is_some_and(|chance| self.random.random_bool(chance))
    }

    fn next_subject(&mut self, models: &Models, length: Length, keeps_model: bool) -> Result<Option<Subject>> {
        if keeps_model {
            self.cases_on_current = if self.cases_on_current < CASES_A_MODEL { self.cases_on_current + 1 } else { 1 };
        }
        if let Some(current) = self.current.clone().filter(|_| keeps_model && self.cases_on_current > 1) {
            return Ok(Some(current));
        }
        let is_first_round = self.uses(Guidance::Novelty) && self.sharp_turns_left > 0;
        let from_pool = self.uses(Guidance::Pool)
            && length != Length::HugeText
            && !is_first_round
            && self.random.random_ratio(1, 4);
        let parent = self.pool.choose(&mut self.random).filter(|_| from_pool).cloned();
        let pair = match length == Length::HugeText && self.search.models.is_none() {
            true => self.tokenizer_model()?.map(|recipe| [recipe.clone(), recipe].map(Model::Generated)),
            false => self.next_models(parent.as_ref(), keeps_model),
        };
        let Some(pair) = pair else { return Ok(None) };
        let facts = models.facts(&pair[0])?;
        if keeps_model && self.search.models.is_none() {
            self.current = Some(Subject { pair: pair.clone(), facts: facts.clone(), parent: None });
        }
        Ok(Some(Subject { pair, facts, parent }))
    }

    fn next_models(&mut self, parent: Option<&Case>, keeps_model: bool) -> Option<[Model; 2]> {
        if let Some(models) = &self.search.models {
            return Some(models.clone());
        }
        let mut recipe = match parent.and_then(Case::recipe).filter(|recipe| self.families.contains(&recipe.family)) {
            Some(recipe) => recipe.mutate(&mut self.random),
            None if !self.uses(Guidance::Novelty) => {
                Recipe::draw(self.families.choose(&mut self.random)?, &mut self.random)
            }
            None => {
                // Chance alone would leave some family out of a short run.
                let turn = &mut self.turns[usize::from(keeps_model)];
                *turn = (*turn + 1) % self.families.len().max(1);
                let family = self.families.get(*turn)?;
                if keeps_model && self.sharp_turns_left > 0 {
                    self.sharp_turns_left -= 1;
                    Recipe::draw_with(family, WeightType::F32, &mut self.random)
                } else {
                    Recipe::draw(family, &mut self.random)
                }
            }
        };
        recipe.large_activations &= self.search.large_activations;
        Some([Model::Generated(recipe.clone()), Model::Generated(recipe)])
    }

    fn tokenizer_model(&mut self) -> Result<Option<Recipe>> {
        let Some(family) = self.families.first().cloned() else { return Ok(None) };
        let pre_tokenizer = loop {
            if self.tokenizers.is_empty() || !self.uses(Guidance::Novelty) {
                self.tokenizers = PRE_TOKENIZERS.to_vec();
                self.tokenizers.shuffle(&mut self.random);
            }
            let name = self.tokenizers.pop().unwrap_or(SENTENCEPIECE);
            let promise = self.promise(None, name);
            if self.random.random_bool(promise) {
                break name.to_owned();
            }
        };
        Ok(Some(Recipe { pre_tokenizer, ..Recipe::new(&family, WeightType::F32, 0)? }))
    }

    fn next_relation(&mut self, length: Length, facts: &ModelFacts, parent: Option<&Case>) -> Relation {
        let relations = &self.search.space.relations;
        match parent.map(|parent| parent.relation).filter(|relation| relations.contains(relation)) {
            _ if length == Length::HugeText => relations[0],
            Some(relation) if self.random.random_ratio(2, 3) => relation,
            _ => {
                let weights: Vec<f64> = relations.iter().map(|relation| self.appeal(*relation, facts)).collect();
                relations[self.pick(&weights)]
            }
        }
    }

    fn appeal(&self, relation: Relation, facts: &ModelFacts) -> f64 {
        let is_tried = self.trodden.contains_key(&relation_ground(relation, facts));
        let weight = match (self.uses(Guidance::Novelty), is_tried) {
            (true, false) => reach(relation).powi(2),
            (true, true) => reach(relation) * TRIED_RELATION,
            (false, _) => reach(relation),
        };
        weight * self.promise(Some(relation), &facts.architecture)
    }

    fn pick(&mut self, weights: &[f64]) -> usize {
        let indexes: Vec<usize> = (0..weights.len()).collect();
        indexes.choose_weighted(&mut self.random, |index| weights[*index]).map_or(0, |index| *index)
    }

    fn promise(&self, relation: Option<Relation>, name: &str) -> f64 {
        let repeats = self.repeats.get(&(relation, name.to_owned())).filter(|_| self.uses(Guidance::Steer));
        (1.0 + f64::from(repeats.copied().unwrap_or(0))).powi(-2)
    }

    fn next_length(&mut self) -> Length {
        match self.uses(Guidance::Budget) {
            true => {
                self.budget.next_length(&self.lengths, self.waiting.as_ref().map(|draft| self.budget.estimate(draft)))
            }
            false => *self.lengths.choose(&mut self.random).unwrap_or(&Length::Tiny),
        }
    }

    fn rarity(&self, Draft { case, facts, .. }: &Draft) -> f64 {
        let features = ground(case, facts);
        let sum: f64 = features
            .iter()
            .map(|feature| 1.0 / (1.0 + f64::from(self.trodden.get(feature).copied().unwrap_or(0))))
            .sum();
        sum / features.len() as f64 * self.promise(Some(case.relation), &facts.architecture)
    }

    /// Takes in a case that has run, and says whether it joined the pool.
    pub fn learn(&mut self, draft: &Draft, comparison: &Comparison, measured_seconds: f64) -> bool {
        let Draft { case, facts, length, .. } = draft;
        let usual = self.budget.estimate(draft);
        let seconds = if self.search.runs.is_some() { usual } else { measured_seconds };
        self.budget.charge_case(*length, usual, seconds);

        let mut is_new_ground = false;
        for feature in ground(case, facts) {
            let visits = self.trodden.entry(feature).or_default();
            is_new_ground |= *visits == 0;
            *visits += 1;
        }
        if *length == Length::Tiny && self.search.models.is_none() {
            self.budget.note_tiny_case(is_new_ground);
        }
        let loudest = self.loudest.entry((facts.architecture.clone(), case.relation)).or_insert(SUSPICIOUS_EXCESS);
        let is_louder = comparison.excess() > *loudest;
        let keeps = (is_new_ground || is_louder) && *length != Length::HugeText && !comparison.is_finding(case);
        if keeps {
            *loudest = loudest.max(comparison.excess());
            if self.pool.len() >= POOL_CASES {
                self.pool.swap_remove(self.random.random_range(0..self.pool.len() as u32) as usize);
            }
            self.pool.push(case.clone());
        }
        keeps
    }

    /// The same case in F32 throughout, where noise is too faint to hide a fault, if this one looks suspicious.
    pub fn second_opinion(&self, draft: &Draft, comparison: &Comparison) -> Option<Draft> {
        let case = &draft.case;
        let is_suspicious = comparison.excess() > SUSPICIOUS_EXCESS || comparison.is_finding(case);
        let recipe = case.recipe().filter(|_| comparison.verdict == Verdict::Rounding && is_suspicious)?;
        let mut sharp = case.with_model(&Model::Generated(recipe.with_weights(WeightType::F32)));
        for knob in [Knob::CacheK, Knob::CacheV].into_iter().filter(|knob| self.search.space.is_free(*knob)) {
            sharp = sharp.with_knob(knob, Some("f32"));
        }
        let facts = sharp.recipe()?.facts();
        sharp.expect = rules::expectation(&sharp, &facts, self.search.space.has_device());
        let is_worthwhile = sharp != *case && self.search.space.allows(&sharp, &facts);
        is_worthwhile.then_some(Draft { case: sharp, facts, length: draft.length, inherited: None })
    }

    /// This case's fault is known now.
    pub fn avoid(&mut self, draft: &Draft) {
        let key = match draft.length {
            Length::HugeText => {
                (None, draft.case.recipe().map(|recipe| recipe.pre_tokenizer.clone()).unwrap_or_default())
            }
            _ => (Some(draft.case.relation), draft.facts.architecture.clone()),
        };
        *self.repeats.entry(key).or_default() += 1;
        self.cases_on_current += CASES_A_MODEL / 2;
    }

    /// Leaves the current model, and with `family`, all of its kind.
    pub fn give_up(&mut self, draft: &Draft, family: bool) {
        self.budget.charge_turn(draft.length, 0.25);
        self.cases_on_current = CASES_A_MODEL;
        self.families.retain(|name| !family || draft.case.recipe().is_none_or(|recipe| recipe.family != *name));
    }
}

/// Some relations set nearly all of a build's work against other code or another past, and the rest one feature.
fn reach(relation: Relation) -> f64 {
    match relation {
        Relation::Ubatch | Relation::Threads | Relation::Device => 3.0,
        Relation::History | Relation::CudaGraphs => 2.0,
        _ => 1.0,
    }
}
