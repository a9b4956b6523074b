//! On a device, the first case of a kind waits for a worker to start or for shaders to compile. That gets a share of the
//! time, and beyond it a job keeps to the kinds that it has had.

use std::collections::{BTreeMap, HashSet};

use crate::case::{Case, Knob, Run};
use crate::model::ModelFacts;
use crate::target::MAX_WORKERS;

const SHARE: f64 = 0.15;
/// A new shader is new code to test, which a new worker is not.
const SHARE_WITH_SHADERS: f64 = 0.5;
/// The first workers start outside the share.
const HEAD_START_SECONDS: f64 = 2.0;
/// What a cold case is taken to lose, where no clock may be read.
pub const USUAL_LOSS_SECONDS: f64 = 1.0;

type Environment = BTreeMap<String, String>;

#[derive(Default)]
pub struct Warmth {
    compiles_shaders: bool,
    /// Those for which each side has a worker, the most recently used first.
    environments: [Vec<Environment>; 2],
    shaders: HashSet<String>,
    lost: f64,
    total: f64,
}

impl Warmth {
    pub fn new(compiles_shaders: bool) -> Warmth {
        Warmth { compiles_shaders, ..Warmth::default() }
    }

    /// Flash attention has shaders for each type of cache. A model's other shaders come with any of its cases.
    fn shaders_of(&self, run: &Run, facts: &ModelFacts) -> Option<String> {
        let knobs = &run.side.knobs;
        let attends = self.compiles_shaders && facts.has_attention && !knobs.is(Knob::FlashAttention, "off");
        attends.then(|| format!("{:?}", [Knob::CacheK, Knob::CacheV].map(|knob| knobs.get(knob))))
    }

    pub fn is_cold(&self, case: &Case, facts: &ModelFacts) -> bool {
        [&case.a, &case.b].into_iter().zip(&self.environments).any(|(run, warm)| {
            !warm.contains(&run.side.environment())
                || self.shaders_of(run, facts).is_some_and(|shaders| !self.shaders.contains(&shaders))
        })
    }

    pub fn allows(&self, case: &Case, facts: &ModelFacts) -> bool {
        let share = if self.compiles_shaders { SHARE_WITH_SHADERS } else { SHARE };
        self.lost <= HEAD_START_SECONDS + share * self.total || !self.is_cold(case, facts)
    }

    /// `lost` is the part of `seconds` that the case took beyond its due.
    pub fn charge(&mut self, case: &Case, facts: &ModelFacts, seconds: f64, lost: f64) {
        self.lost += if self.is_cold(case, facts) { lost.max(0.0) } else { 0.0 };
        self.total += seconds;
        for (side, run) in [&case.a, &case.b].into_iter().enumerate() {
            self.shaders.extend(self.shaders_of(run, facts));
            let (warm, environment) = (&mut self.environments[side], run.side.environment());
            warm.retain(|other| *other != environment);
            warm.insert(0, environment);
            warm.truncate(MAX_WORKERS);
        }
    }
}
