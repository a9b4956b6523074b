//! One job's choice of the next case. It does no I/O, and with `--runs` it never looks at a clock.

use std::collections::HashMap;

use rand::Rng;
use rand::seq::IndexedRandom;

use super::Search;
use super::coverage::ground;
use crate::case::{Case, Knob, Knobs, Model, Relation, Run, Side, Text, cost, rules};
use crate::engine::Models;
use crate::error::Result;
use crate::model::{ModelFacts, PRE_TOKENIZERS, Recipe, WeightType};
use crate::mutate::{self, Length, Order, Random};
use crate::verdict::Comparison;

/// The parts of the guidance, which the benchmark turns off one by one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Guidance {
    /// Share the time out among chunk lengths, and pass over cases that cost far more than their like
    Budget,
    /// Of a few drafts, run the one on the least trodden ground
    Novelty,
    /// Mutate the cases that came closest to the noise limit, or reached new ground
    Pool,
    /// Draw less of what has only led to known causes
    Steer,
}

/// Percent of the time for each `Length`.
const SHARES: [f64; 5] = [20.0, 25.0, 30.0, 17.0, 8.0];
const TYPICAL_CHUNK: [u32; 5] = [16, 128, 512, 3000, 8];
const TYPICAL_HUGE_TEXT_SECONDS: f64 = 0.2;
/// A draft may cost this many times a typical case of its length, and always this many seconds.
const MAX_COST_RATIO: f64 = 25.0;
const AFFORDABLE_SECONDS: f64 = 0.05;
/// Cases on a generated model before the next is made, which spreads the cost of making and loading it.
const CASES_A_MODEL: u32 = 8;
const DRAFTS: usize = 3;
const ATTEMPTS: usize = 24;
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

#[derive(Clone, Copy, Default)]
struct Spending {
    seconds: f64,
    cases: u32,
}

pub struct Guide<'a> {
    search: &'a Search,
    pub random: Random,
    lengths: Vec<Length>,
    families: Vec<String>,
    current: Option<([Model; 2], ModelFacts)>,
    cases_on_current: u32,
    spent: [Spending; 5],
    /// Seconds taken for each second of `cost`'s estimate.
    pace: f64,
    trodden: HashMap<u64, u32>,
    pool: Vec<Case>,
    loudest: HashMap<(String, Relation), f64>,
    /// Hits of known causes, by relation and family, or by pre-tokenizer.
    repeats: HashMap<(Option<Relation>, String), u32>,
}

impl<'a> Guide<'a> {
    pub fn new(search: &'a Search, random: Random, pool: Vec<Case>) -> Guide<'a> {
        Guide {
            search,
            random,
            lengths: search.space.lengths(search.models.as_ref().is_some_and(|[a, b]| a != b)),
            families: search.families.clone(),
            current: None,
            cases_on_current: 0,
            spent: Default::default(),
            pace: 1.0,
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
        let mut parent = None;
        if self.search.models.is_some() || self.current.is_none() || self.cases_on_current >= CASES_A_MODEL {
            let from_pool = self.uses(Guidance::Pool) && self.random.random_ratio(1, 4);
            parent = self.pool.choose(&mut self.random).filter(|_| from_pool).cloned();
            let Some(pair) = self.next_models(parent.as_ref()) else { return Ok(None) };
            let facts = models.facts(&pair[0])?;
            (self.current, self.cases_on_current) = (Some((pair, facts)), 0);
        }
        self.cases_on_current += 1;
        let Some((mut pair, mut facts)) = self.current.clone() else { return Ok(None) };
        let length = self.next_length(&facts);
        if length == Length::HugeText && self.search.models.is_none() {
            let model = Model::Generated(self.tokenizer_model()?);
            (facts, pair, parent) = (models.facts(&model)?, [model.clone(), model], None);
        }

        let affordable =
            (MAX_COST_RATIO * typical_seconds(length, &facts)).max(AFFORDABLE_SECONDS).min(seconds_left / self.pace);
        let mut drafts = Vec::new();
        let mut cheapest: Option<(f64, Case)> = None;
        for attempt in 0..ATTEMPTS {
            let relation = self.next_relation(length, &facts, parent.as_ref().filter(|_| attempt < ATTEMPTS / 2));
            let order = Order { models: &pair, facts: &facts, relation, length };
            let draft = match &parent {
                Some(parent) => mutate::vary(&self.search.space, order, parent, &mut self.random),
                None => mutate::draft(&self.search.space, order, &mut self.random),
            };
            let Some(case) = draft else { continue };
            let seconds = mutate::usual_seconds(&case, &facts);
            if seconds <= affordable || !self.uses(Guidance::Budget) {
                drafts.push(case);
            } else if cheapest.as_ref().is_none_or(|(least, _)| seconds < *least) {
                cheapest = Some((seconds, case));
            }
            if drafts.len() >= if self.uses(Guidance::Novelty) { DRAFTS } else { 1 } {
                break;
            }
        }
        // Pins can make every case dear.
        let rarest =
            drafts.into_iter().map(|case| (self.rarity(&case, &facts), case)).max_by(|x, y| x.0.total_cmp(&y.0));
        let Some((_, case)) = rarest.or(cheapest) else {
            self.charge(length, self.expected_seconds(length, &facts));
            self.cases_on_current = CASES_A_MODEL;
            return Ok(None);
        };
        Ok(Some(Draft { case, facts, length, inherited: parent.map(|parent| parent.a.text) }))
    }

    fn next_models(&mut self, parent: Option<&Case>) -> Option<[Model; 2]> {
        if let Some(models) = &self.search.models {
            return Some(models.clone());
        }
        let recipe = match parent.and_then(Case::recipe).filter(|recipe| self.families.contains(&recipe.family)) {
            Some(recipe) => recipe.mutate(&mut self.random),
            None => Recipe::draw(self.families.choose(&mut self.random)?, &mut self.random),
        };
        Some([Model::Generated(recipe.clone()), Model::Generated(recipe)])
    }

    fn tokenizer_model(&mut self) -> Result<Recipe> {
        let weights: Vec<f64> = PRE_TOKENIZERS.iter().map(|name| self.promise(None, name)).collect();
        let pre_tokenizer = PRE_TOKENIZERS[self.pick(&weights)].to_owned();
        Ok(Recipe { pre_tokenizer, ..Recipe::new(&self.families[0], WeightType::F32, 0)? })
    }

    fn next_relation(&mut self, length: Length, facts: &ModelFacts, parent: Option<&Case>) -> Relation {
        let relations = &self.search.space.relations;
        match parent.map(|parent| parent.relation).filter(|relation| relations.contains(relation)) {
            _ if length == Length::HugeText => relations[0],
            Some(relation) if self.random.random_ratio(2, 3) => relation,
            _ => {
                let weights: Vec<f64> = relations.iter().map(|r| self.promise(Some(*r), &facts.architecture)).collect();
                relations[self.pick(&weights)]
            }
        }
    }

    fn pick(&mut self, weights: &[f64]) -> usize {
        let indexes: Vec<usize> = (0..weights.len()).collect();
        indexes.choose_weighted(&mut self.random, |index| weights[*index]).map_or(0, |index| *index)
    }

    fn promise(&self, relation: Option<Relation>, name: &str) -> f64 {
        let repeats = self.repeats.get(&(relation, name.to_owned())).filter(|_| self.uses(Guidance::Steer));
        (1.0 + f64::from(repeats.copied().unwrap_or(0))).powi(-2)
    }

    /// The length whose share of the time would be least overdrawn by one more case.
    fn next_length(&mut self, facts: &ModelFacts) -> Length {
        if !self.uses(Guidance::Budget) {
            return *self.lengths.choose(&mut self.random).unwrap_or(&Length::Tiny);
        }
        let drawn = |length: &Length| {
            (self.spent[*length as usize].seconds + self.expected_seconds(*length, facts)) / SHARES[*length as usize]
        };
        self.lengths.iter().copied().min_by(|x, y| drawn(x).total_cmp(&drawn(y))).unwrap_or(Length::Tiny)
    }

    fn expected_seconds(&self, length: Length, facts: &ModelFacts) -> f64 {
        match self.spent[length as usize] {
            Spending { cases: 0, .. } => typical_seconds(length, facts) * self.pace,
            Spending { seconds, cases } => seconds / f64::from(cases),
        }
    }

    fn charge(&mut self, length: Length, seconds: f64) {
        self.spent[length as usize].seconds += seconds;
        self.spent[length as usize].cases += 1;
    }

    fn rarity(&self, case: &Case, facts: &ModelFacts) -> f64 {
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
        let usual = mutate::usual_seconds(case, facts) + 2.0 * cost::tokenizing_seconds(&case.a.text);
        let seconds = if self.search.runs.is_some() { usual } else { measured_seconds };
        self.charge(*length, seconds);
        self.pace += (seconds / usual - self.pace).clamp(-self.pace, self.pace) * 0.1;

        let mut is_new_ground = false;
        for feature in ground(case, facts) {
            let visits = self.trodden.entry(feature).or_default();
            is_new_ground |= *visits == 0;
            *visits += 1;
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
        let recipe =
            case.recipe().filter(|_| comparison.excess() > SUSPICIOUS_EXCESS && !comparison.is_finding(case))?;
        let mut sharp = case.with_model(&Model::Generated(recipe.with_weights(WeightType::F32)));
        for knob in [Knob::CacheK, Knob::CacheV].into_iter().filter(|knob| self.search.space.is_free(*knob)) {
            sharp = sharp.with_knob(knob, Some("f32"));
        }
        let facts = sharp.recipe()?.facts();
        sharp.expect = rules::expectation(&sharp, &facts);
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
        self.charge(draft.length, self.expected_seconds(draft.length, &draft.facts) / 4.0);
        self.current = None;
        self.families.retain(|name| !family || draft.case.recipe().is_none_or(|recipe| recipe.family != *name));
    }
}

/// For both sides of a plain case.
fn typical_seconds(length: Length, facts: &ModelFacts) -> f64 {
    let chunk = TYPICAL_CHUNK[length as usize];
    let side = Side { knobs: Knobs::default().with(Knob::Chunk, chunk).with(Knob::Batch, chunk), ..Side::default() };
    let run = Run::new(Model::File(Default::default()), side, Text::default());
    2.0 * cost::seconds(&run, facts, 1) + if length == Length::HugeText { TYPICAL_HUGE_TEXT_SECONDS } else { 0.0 }
}
