//! The shrinker on a real harness, and the cases kept beside the smallest: on a twin, and amplified.

use std::path::Path;

use super::shrink::Workers;
use crate::case::{Case, Expect, Model, Relation, Run, fingerprint};
use crate::compare::{Harness, Mode};
use crate::error::{IoContext, Result};
use crate::model::Twin;
use crate::result::{Comparison, Evidence, Rate, Verdict};
use crate::shrink::{self, Hit, Oracle};
use crate::sys::Deadline;

/// A twin must leave room in a zip that GitHub accepts.
const MAX_SHIPPED_TWIN_BYTES: u64 = 20 << 20;
const MAX_TRIED_TWIN_BYTES: u64 = 2 << 30;
/// A `wrong` is not shrunk to less than this many times the limit, so that it is `wrong` on other hardware too.
const CLEAR_EXCESS: f64 = 2.0;
/// A `close` case convinces when it stands this far above the limit of rounding, and is this large.
const CONVINCING_EXCESS: f64 = 3.0;
const CONVINCING_KL: f64 = 0.02;
const AMPLIFIED_CHUNKS: [u32; 6] = [8, 16, 32, 64, 128, 256];
/// The chance of passing over a case in which a flaky fault does show.
const RISK: f64 = 0.05;

/// Holds the best case so far, so that an interruption loses nothing.
pub struct Minimiser<'a> {
    harness: &'a mut Harness,
    pub best: Evidence,
    /// The smallest amplified case that the shrinker has passed through.
    amplified: Option<Evidence>,
    last_hit: Option<Comparison>,
    workers: Workers,
    deadline: Deadline,
    on_improved: &'a mut dyn FnMut(&mut Harness, &Evidence) -> Result<()>,
}

impl<'a> Minimiser<'a> {
    pub fn new(
        harness: &'a mut Harness,
        start: Evidence,
        workers: Workers,
        deadline: Deadline,
        on_improved: &'a mut dyn FnMut(&mut Harness, &Evidence) -> Result<()>,
    ) -> Minimiser<'a> {
        Minimiser {
            harness,
            amplified: Some(start.clone()).filter(is_convincing),
            best: start,
            last_hit: None,
            workers,
            deadline,
            on_improved,
        }
    }

    /// Says whether a fixed point was reached in time.
    pub fn shrink(&mut self) -> Result<bool> {
        let Evidence { case, comparison, rate } = self.best.clone();
        shrink::shrink(case.clone(), rate, hit(&case, &comparison), self)
    }

    /// The candidate with what it showed, if that is the fault in hand.
    fn try_case(&mut self, mut case: Case) -> Result<Option<Evidence>> {
        let mut rate = Rate::default();
        while rate.runs < self.best.rate.repeats(RISK) && !self.is_out_of_time() {
            rate.record(self.run(&mut case)?.is_some());
            if let Some(comparison) = self.last_hit.take().filter(|_| rate.hits > 0) {
                return Ok(Some(Evidence {
                    case,
                    comparison,
                    rate: if self.best.rate.is_flaky() { self.best.rate } else { rate },
                }));
            }
        }
        Ok(None)
    }

    /// Moves the fault from a user's model to its smallest twin, written in `folder`. Returns the case that it left.
    pub fn move_to_twin(&mut self, folder: &Path) -> Result<Option<Evidence>> {
        let original = self.best.clone();
        let Model::File(path) = &original.case.a.model else { return Ok(None) };
        let fits = |twin: &Twin| twin.bytes() <= MAX_TRIED_TWIN_BYTES && original.case.a.model == original.case.b.model;
        let mut candidates: Vec<Twin> = Twin::of(path).into_iter().filter(fits).collect();
        let mut smallest: Option<(u64, Evidence)> = None;
        while !candidates.is_empty() && !self.is_out_of_time() {
            let twin = candidates.remove(0);
            let Ok(bytes) = twin.to_gguf() else { continue };
            let file = folder.join(format!("{:016x}.gguf", fingerprint(&bytes)));
            std::fs::write(&file, bytes).cannot("write", &file)?;
            let loser = match self.try_case(shrink::on_model(&original.case, &Model::Twin(file.clone())))? {
                Some(evidence) => {
                    candidates = twin.simpler();
                    smallest.replace((twin.bytes(), evidence)).map(|(_, earlier)| earlier.case.a.model)
                }
                None => Some(Model::Twin(file)),
            };
            if let Some(Model::Twin(file)) =
                loser.filter(|loser| smallest.as_ref().is_none_or(|(_, best)| best.case.a.model != *loser))
            {
                std::fs::remove_file(&file).cannot("remove", &file)?;
            }
        }
        let Some((_, evidence)) = smallest.filter(|(bytes, _)| *bytes <= MAX_SHIPPED_TWIN_BYTES) else {
            return Ok(None);
        };
        (self.amplified, self.best) = (Some(evidence.clone()).filter(is_convincing), evidence);
        Ok(Some(original))
    }

    /// A short case that convinces, where the smallest doesn't.
    pub fn amplified(&mut self, deadline: Deadline) -> Result<Option<Evidence>> {
        if is_convincing(&self.best) {
            return Ok(None);
        }
        self.deadline = deadline;
        let smallest = self.best.case.clone();
        let limit = self.amplified.as_ref().map_or(u32::MAX, |amplified| amplified.case.chunk_tokens());
        for chunk in AMPLIFIED_CHUNKS.into_iter().filter(|chunk| (smallest.chunk_tokens() + 1..=limit).contains(chunk))
        {
            let Some(longer) = shrink::lengthened(&smallest, chunk) else { continue };
            if let Some(amplified) = self.try_case(longer)?.filter(is_convincing) {
                return Ok(Some(amplified));
            }
        }
        Ok(self.amplified.clone())
    }
}

/// Whether the fault shows in the four decimals that the stock tool prints, and well above the noise.
fn is_convincing(Evidence { case, comparison, .. }: &Evidence) -> bool {
    let Some(difference) = comparison.difference.as_ref().filter(|_| comparison.verdict <= Verdict::Wrong) else {
        return true;
    };
    let [a, b] = [&comparison.a, &comparison.b]
        .map(|side| side.summary.chunks.iter().map(|chunk| chunk.perplexity.map(|p| format!("{p:.4}"))));
    !a.eq(b)
        && (case.expect == Expect::Identical
            || (comparison.excess() >= CONVINCING_EXCESS && difference.worst_kl >= CONVINCING_KL))
}

fn hit(case: &Case, comparison: &Comparison) -> Hit {
    let differing = comparison.difference.as_ref().and_then(|difference| difference.worst.or(difference.first));
    let position = comparison.a.non_finite.or(comparison.b.non_finite).or(differing);
    Hit { focus: position.map(|at| (at.chunk as usize - 1) * case.chunk_tokens() as usize + at.position as usize) }
}

impl Oracle for Minimiser<'_> {
    fn run(&mut self, case: &mut Case) -> Result<Option<Hit>> {
        case.expect = self.harness.expectation(case)?;
        // A prelude is the whole past of a worker, unless the relation itself made it.
        let has_past = case.relation != Relation::History && case.runs().count() > 2;
        if self.workers == Workers::Fresh || has_past {
            self.harness.restart();
        }
        let Some(comparison) = self.deadline.enforce(|| self.harness.compare(case, Mode::FreshContext))? else {
            return Ok(None);
        };
        let is_marginal = comparison.verdict == Verdict::Wrong
            && comparison.excess() < self.best.comparison.excess().min(CLEAR_EXCESS);
        if is_marginal || !comparison.matches(&self.best.comparison) || !self.harness.is_finding(case, &comparison)? {
            return Ok(None);
        }
        Ok(Some(hit(case, self.last_hit.insert(comparison))))
    }

    fn token_ends(&mut self, run: &Run) -> Result<Vec<usize>> {
        Ok(self.deadline.enforce(|| self.harness.token_ends(run))?.unwrap_or_default())
    }

    fn improved(&mut self, case: &Case, rate: Rate) -> Result<()> {
        let comparison = self.last_hit.take().unwrap_or_else(|| self.best.comparison.clone());
        let rate = if self.best.rate.is_flaky() { rate } else { self.best.rate };
        self.best = Evidence { case: case.clone(), comparison, rate };
        if is_convincing(&self.best) {
            self.amplified = Some(self.best.clone());
        }
        (self.on_improved)(self.harness, &self.best)
    }

    fn is_out_of_time(&self) -> bool {
        self.deadline.has_passed()
    }
}
