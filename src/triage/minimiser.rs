//! The shrinker on a real harness, and the cases kept beside the smallest: on a twin, and amplified.

use std::path::Path;

use super::base::{OnBase, run_on_base};
use super::shrink::Workers;
use crate::case::{Case, Expect, Model, Relation, Run, fingerprint, rules};
use crate::compare::{Harness, Mode};
use crate::error::{IoContext, Result};
use crate::model::Twin;
use crate::result::{Comparison, Evidence, Rate, Verdict};
use crate::shrink::{self, Hit, Oracle, Size};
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

/// What a shrink must keep to.
pub struct Rules<'a> {
    pub workers: Workers,
    pub deadline: Deadline,
    pub any_relation: bool,
    /// A smaller case must be as clean there as the first, or it may have slipped into another bug.
    pub base: Option<&'a mut Harness>,
}

/// Holds the best case so far, so that an interruption loses nothing.
pub struct Minimiser<'a> {
    harness: &'a mut Harness,
    pub best: Evidence,
    /// Once the best is on a twin: the case on the user's model, and its text and flags on that twin.
    pub original: Option<Evidence>,
    pub stand_in: Option<Evidence>,
    /// The smallest amplified case that the shrinker has passed through.
    amplified: Option<Evidence>,
    last_hit: Option<Comparison>,
    rules: Rules<'a>,
    on_improved: &'a mut dyn FnMut(&mut Harness, &Evidence) -> Result<()>,
}

impl<'a> Minimiser<'a> {
    pub fn new(
        harness: &'a mut Harness,
        start: Evidence,
        rules: Rules<'a>,
        on_improved: &'a mut dyn FnMut(&mut Harness, &Evidence) -> Result<()>,
    ) -> Minimiser<'a> {
        Minimiser {
            harness,
            amplified: Some(start.clone()).filter(is_convincing),
            best: start,
            last_hit: None,
            original: None,
            stand_in: None,
            rules,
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

    /// Goes on from a user's model on its smallest twin, written in `folder`. `None` where no twin shows the fault.
    pub fn shrink_on_twin(&mut self, folder: &Path) -> Result<Option<bool>> {
        let Some(on_twin) = self.smallest_twin(folder)? else { return Ok(None) };
        // The twin is to take the very text that the user's model will have in the stock tool.
        let case = shrink::padded(&self.best.case, &mut |run| Ok(self.harness.tokenize(run)?.ok()))?;
        let stand_in = self.try_case(case.with_model(&on_twin.case.a.model))?;
        let size = Size::of(&case);
        self.original = Some(Evidence { case, ..self.best.clone() });
        (self.amplified, self.best) = (Some(on_twin.clone()).filter(is_convincing), on_twin);
        let finished = self.shrink()?;
        match stand_in {
            Some(stand_in) if !Size::of(&self.best.case).is_much_below(&size) => self.best = stand_in,
            stand_in => self.stand_in = stand_in,
        }
        Ok(Some(finished))
    }

    fn smallest_twin(&mut self, folder: &Path) -> Result<Option<Evidence>> {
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
        Ok(smallest.filter(|(bytes, _)| *bytes <= MAX_SHIPPED_TWIN_BYTES).map(|(_, evidence)| evidence))
    }

    fn is_the_same_fault(&mut self, case: &Case, comparison: &Comparison) -> Result<bool> {
        let best = &self.best;
        // A model that fails on any text would pass for every crash that leaves no message.
        let is_other_model =
            case.a.model != best.case.a.model && comparison.failure().is_none_or(|it| it.reason().is_none());
        let is_broken_model = is_other_model
            && self.harness.fails_on_plain_text(case, comparison)?
            && !self.harness.fails_on_plain_text(&best.case, &best.comparison)?;
        if is_broken_model || !self.harness.is_finding(case, comparison)? {
            return Ok(false);
        }
        let on_base = self.rules.base.as_mut().map(|base| run_on_base(base, case, comparison));
        Ok(on_base.transpose()? != Some(OnBase::Shows))
    }

    /// The last case on the way that convinced, where the smallest doesn't.
    pub fn last_convincing(&self) -> Option<Evidence> {
        self.amplified.clone().filter(|_| !is_convincing(&self.best))
    }

    /// A short case that convinces, where the smallest doesn't. It is `known`, unless a shorter one does.
    pub fn amplify(&mut self, known: Option<Evidence>) -> Result<Option<Evidence>> {
        if is_convincing(&self.best) {
            return Ok(None);
        }
        let smallest = self.best.case.clone();
        let limit = known.as_ref().map_or(u32::MAX, |known| known.case.chunk_tokens());
        for chunk in AMPLIFIED_CHUNKS.into_iter().filter(|chunk| (smallest.chunk_tokens() + 1..=limit).contains(chunk))
        {
            let Some(longer) = shrink::lengthened(&smallest, chunk) else { continue };
            if let Some(amplified) = self.try_case(longer)?.filter(is_convincing) {
                return Ok(Some(amplified));
            }
        }
        Ok(known)
    }
}

/// Whether the fault shows in the four decimals that the stock tool prints.
fn is_visible(comparison: &Comparison) -> bool {
    let [a, b] = [&comparison.a, &comparison.b]
        .map(|side| side.summary.chunks.iter().map(|chunk| chunk.perplexity.map(|p| format!("{p:.4}"))));
    comparison.verdict > Verdict::Wrong || comparison.difference.is_none() || !a.eq(b)
}

/// Whether it is visible, and well above the noise.
fn is_convincing(Evidence { case, comparison, .. }: &Evidence) -> bool {
    let Some(difference) = comparison.difference.as_ref().filter(|_| comparison.verdict <= Verdict::Wrong) else {
        return true;
    };
    let is_clear = comparison.excess() >= CONVINCING_EXCESS && difference.worst_kl >= CONVINCING_KL;
    comparison.wrong_node().is_some() || (is_visible(comparison) && (case.expect == Expect::Identical || is_clear))
}

fn hit(case: &Case, comparison: &Comparison) -> Hit {
    let differing = comparison.difference.as_ref().and_then(|difference| difference.worst.or(difference.first));
    let position = comparison.a.non_finite.or(comparison.b.non_finite).or(differing);
    Hit { focus: position.map(|at| (at.chunk as usize - 1) * case.chunk_tokens() as usize + at.position as usize) }
}

impl Oracle for Minimiser<'_> {
    fn run(&mut self, case: &mut Case) -> Result<Option<Hit>> {
        // Settings that llama.cpp should refuse can give any symptom, and would pass for any fault.
        if rules::broken_rule(case) != rules::broken_rule(&self.best.case) {
            return Ok(None);
        }
        case.expect = self.harness.expectation(case)?;
        // A prelude is the whole past of a worker, unless the relation itself made it.
        let has_past = case.relation != Relation::History && case.runs().count() > 2;
        let is_warm = self.rules.workers == Workers::Warm && !has_past;
        if !is_warm {
            self.harness.restart();
        }
        let fault = &self.best.comparison;
        let least_excess = fault.excess().min(CLEAR_EXCESS);
        let is_in_logits = fault.verdict == Verdict::Wrong && fault.wrong_node().is_none();
        let mode = if is_in_logits { Mode::AtLeast(least_excess) } else { Mode::FreshContext };
        // A fault that lies in a worker's past, or comes and goes, is not a matter of the run alone.
        let is_steady = is_warm && case.relation != Relation::History && !self.best.rate.is_flaky();
        let compare = if is_steady { Harness::compare_steady } else { Harness::compare };
        let Some(comparison) = self.rules.deadline.enforce(|| compare(self.harness, case, mode))? else {
            return Ok(None);
        };
        let is_marginal = comparison.verdict == Verdict::Wrong && comparison.excess() < least_excess;
        // The user will try their own model in the stock tool.
        let has_faded =
            matches!(case.a.model, Model::File(_)) && is_visible(&self.best.comparison) && !is_visible(&comparison);
        if is_marginal || has_faded || !comparison.matches(&self.best.comparison) {
            return Ok(None);
        }
        let deadline = self.rules.deadline.clone();
        if deadline.enforce(|| self.is_the_same_fault(case, &comparison))? != Some(true) {
            return Ok(None);
        }
        Ok(Some(hit(case, self.last_hit.insert(comparison))))
    }

    fn token_ends(&mut self, run: &Run) -> Result<Vec<usize>> {
        Ok(self.rules.deadline.enforce(|| self.harness.token_ends(run))?.unwrap_or_default())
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

    fn may_change_relation(&self) -> bool {
        self.rules.any_relation
    }

    fn is_out_of_time(&self) -> bool {
        self.rules.deadline.has_passed()
    }
}
