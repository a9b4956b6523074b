//! Makes a case smaller for as long as its fault shows. It does no I/O: an [`Oracle`] runs the candidates.

mod history;
mod knobs;
#[cfg(any(test, feature = "fuzzing"))]
pub mod made_up;
mod route;
mod size;
mod text;
mod tokens;

use std::collections::HashSet;

pub use knobs::on_model;
pub use size::Size;
pub use text::padded;
pub use tokens::lengthened;

use crate::case::{Case, Relation, Run, fingerprint, rules};
use crate::error::Result;
use crate::result::Rate;

/// The chance, with a flaky fault, of passing over a good candidate.
const RISK: f64 = 0.03;
/// Hits after which a candidate's rate is known well enough.
const ENOUGH_HITS: u32 = 4;
/// A step that makes the fault this many times rarer is undone.
const MUCH_RARER: f64 = 3.0;
const HIGH_EDGE: u32 = 1000;

/// One run of a candidate in which the fault showed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hit {
    /// The token of the text, from 0, at which it was largest.
    pub focus: Option<usize>,
}

pub trait Oracle {
    /// Runs the case once. It may correct the case's expectation, which can depend on its model.
    fn run(&mut self, case: &mut Case) -> Result<Option<Hit>>;

    /// The offset at which each token of the run's text ends; empty where that can't be told.
    fn token_ends(&mut self, run: &Run) -> Result<Vec<usize>>;

    /// The case whose hit came last is the best so far.
    fn improved(&mut self, case: &Case, rate: Rate) -> Result<()>;

    fn is_out_of_time(&self) -> bool;

    /// Whether any case that shows the fault will do, whatever its sides differ in.
    fn may_change_relation(&self) -> bool {
        false
    }
}

struct Shrinker<'a> {
    oracle: &'a mut dyn Oracle,
    best: Case,
    size: Size,
    rate: Rate,
    /// The share of runs that hit at the start, which steps are held against.
    first_share: f64,
    focus: Option<usize>,
    tried: HashSet<u64>,
    /// Whether every pass has run once.
    is_settling: bool,
}

/// `rate` is how often the fault showed in `case`, whose runs must all have `--chunks` set. The oracle hears
/// of each improvement. Says whether a fixed point was reached in time.
pub fn shrink(case: Case, rate: Rate, hit: Hit, oracle: &mut dyn Oracle) -> Result<bool> {
    let mut shrinker = Shrinker::new(case, rate, hit, oracle);
    // Passes that make every later run cheaper come first.
    let passes = [
        tokens::drop_preludes,
        route::fewer_calls,
        route::fewer_steps,
        knobs::strip,
        tokens::fewer_chunks,
        text::cut_tails,
        tokens::shorter_chunks,
        tokens::fewer_sequences,
        knobs::simpler_model,
        knobs::simpler_knobs,
        history::simpler_requests,
        route::simpler_steps,
        knobs::plainer_relation,
        text::cut_tails,
        text::make_plain,
    ];
    let mut has_retried = false;
    loop {
        let before = shrinker.size.clone();
        passes.iter().try_for_each(|pass| pass(&mut shrinker))?;
        shrinker.is_settling = true;
        let finished = !shrinker.oracle.is_out_of_time();
        if shrinker.size == before || !finished {
            return Ok(finished);
        }
        // A flaky fault's misses may have been bad luck.
        if shrinker.rate.is_flaky() && !std::mem::replace(&mut has_retried, true) {
            shrinker.tried.clear();
        }
    }
}

/// Only takes out of a long route the kinds of call that its fault can do without.
pub fn thin_route(case: Case, oracle: &mut dyn Oracle) -> Result<()> {
    route::fewer_calls(&mut Shrinker::new(case, Rate { hits: 1, runs: 1 }, Hit::default(), oracle))
}

impl<'a> Shrinker<'a> {
    fn new(best: Case, rate: Rate, Hit { focus }: Hit, oracle: &'a mut dyn Oracle) -> Shrinker<'a> {
        let (size, tried, first_share) = (Size::of(&best), HashSet::new(), rate.share());
        Shrinker { oracle, best, size, rate, first_share, focus, tried, is_settling: false }
    }

    /// Takes the candidate if its sides differ in nothing new, it is smaller, and it shows the fault about as often.
    fn attempt(&mut self, mut candidate: Case) -> Result<bool> {
        let differences = |case: &Case| case.a.side.knobs.differences(&case.b.side.knobs);
        let allowed = differences(&self.best);
        rules::align(&mut candidate);
        Ok(differences(&candidate).iter().all(|knob| allowed.contains(knob)) && self.take_if_it_shows(candidate)?)
    }

    fn take_if_it_shows(&mut self, mut candidate: Case) -> Result<bool> {
        let aligned = rules::align(&mut candidate);
        if candidate.a == candidate.b && !matches!(candidate.relation, Relation::Given | Relation::Kernels) {
            candidate.relation = Relation::Repeat;
        }
        let size = Size::of(&candidate);
        let aligned = aligned && candidate.b.liberties().is_subset(&self.best.b.liberties());
        if !aligned || size >= self.size || self.oracle.is_out_of_time() || !self.tried.insert(fingerprint(&candidate))
        {
            return Ok(false);
        }
        let Some((hit, rate)) = self.measure(&mut candidate)? else { return Ok(false) };
        self.oracle.improved(&candidate, rate)?;
        (self.best, self.size, self.focus) = (candidate, size, hit.focus);
        // Pooling steadies the estimate that sets the number of repeats.
        if self.rate.is_flaky() {
            self.rate = Rate { hits: self.rate.hits + rate.hits, runs: self.rate.runs + rate.runs };
        }
        Ok(true)
    }

    fn measure(&mut self, candidate: &mut Case) -> Result<Option<(Hit, Rate)>> {
        let repeats = self.rate.repeats(RISK);
        let (mut rate, mut last) = (Rate::default(), None);
        // After a first hit a flaky fault gets as many runs again, to tell its rate.
        while rate.runs < repeats * if last.is_some() { 2 } else { 1 }
            && rate.hits < ENOUGH_HITS
            && !self.oracle.is_out_of_time()
        {
            let hit = self.oracle.run(candidate)?;
            rate.record(hit.is_some());
            last = hit.or(last);
            if !self.rate.is_flaky() {
                break;
            }
        }
        Ok(last.filter(|_| rate.share() * MUCH_RARER >= self.first_share).map(|hit| (hit, rate)))
    }

    fn attempt_any(&mut self, candidates: impl IntoIterator<Item = Case>) -> Result<bool> {
        for candidate in candidates {
            if self.attempt(candidate)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Looks for the smallest number from `least` to below `known` for which one of `make`'s candidates is taken.
    /// It doubles up from the bottom, where runs are cheap and most answers lie, and then bisects.
    fn descend(&mut self, least: u32, mut known: u32, make: impl Fn(&Case, u32) -> Vec<Case>) -> Result<()> {
        let mut untried = least;
        let mut stride = 1u32;
        // Closing in on a high edge is expensive. One that an earlier round found is only checked from just below.
        let mut old_edge = Some(known).filter(|_| self.is_settling && known > HIGH_EDGE);
        while untried < known && !self.oracle.is_out_of_time() {
            let mut value = untried.saturating_add(stride - 1).min(untried + (known - untried) / 2);
            if old_edge.take_if(|edge| *edge == known && value > known / 2).is_some() {
                value = known - 1;
            }
            if self.attempt_any(make(&self.best, value))? {
                known = value;
            } else {
                untried = value + 1;
                stride = stride.saturating_mul(2);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
