//! Whether a hit shows again in fresh processes: as it is, after the runs that came before it, and from its saved files.

use std::path::Path;

use super::{Hit, Triage};
use crate::case::{Case, Knob, Relation, Run, cost};
use crate::compare::Mode;
use crate::error::Result;
use crate::result::{Comparison, Evidence, Rate, Verdict};
use crate::store::{self, LoadOptions};
use crate::target::Timeout;

/// The chance of taking a flaky fault for one that shrinking has lost.
const RISK: f64 = 0.005;
/// A fault that needs a warm worker is tried after this many of the runs that came before it.
const PRELUDE_LENGTHS: [usize; 3] = [1, 8, 64];
/// No tokenizer is slow on a text this short, so a wait for one was a stalled worker.
const QUICK_TEXT_BYTES: usize = 32 << 10;
/// A rare race is tried with this many times the chunks, as long as a run should take no longer than this on a core.
const PRESSURES: [u32; 2] = [8, 64];
const MOST_PRESSED_SECONDS: f64 = 4.0;
const PRESSED_RUNS: u32 = 3;

impl Triage<'_> {
    /// The evidence for a hit, whose rate has no hits if it didn't show again. `None` where it was only slower than the
    /// search cared to wait.
    pub(super) fn confirm(&mut self, Hit { case, comparison, histories, .. }: Hit) -> Result<Option<Evidence>> {
        self.doing(&format!("confirming a {} case", comparison.verdict));
        if comparison.is_slow_tokenizer() {
            self.harness.set_timeout(Timeout::Full);
            let again = self.harness.compare(&case, Mode::FreshContext)?;
            let rate = Rate { hits: again.matches(&comparison).into(), runs: 1 };
            let is_suspect = rate.hits > 0 || case.a.text.len() <= QUICK_TEXT_BYTES;
            let comparison = if rate.hits > 0 { again } else { comparison };
            return Ok(is_suspect.then_some(Evidence { case, comparison, rate }));
        }
        let case = self.with_chunks_spelled_out(case, &comparison)?;
        let confirmation = match comparison.verdict {
            Verdict::Hang => self.harness.confirm_hang(&case)?,
            _ => Some(self.harness.confirm(&case, None)?),
        };
        let Some(confirmation) = confirmation else { return Ok(None) };
        let mut otherwise = None;
        if confirmation.hit.is_none() {
            otherwise = self.confirm_after(&case, &histories)?;
            // A hang that doesn't show again was most likely a busy machine.
            if otherwise.is_none() && comparison.verdict != Verdict::Hang {
                otherwise = self.confirm_under_pressure(&case)?;
            }
        }
        Ok(otherwise.or(Some(Evidence {
            case,
            comparison: confirmation.hit.unwrap_or(comparison),
            rate: confirmation.rate,
        })))
    }

    /// The shrinker counts chunks.
    pub(super) fn with_chunks_spelled_out(&mut self, case: Case, comparison: &Comparison) -> Result<Case> {
        let scored = comparison.a.summary.chunks.len().max(comparison.b.summary.chunks.len());
        if case.a.batching().chunks.is_some_and(|asked| scored == 0 || asked as usize <= scored) {
            return Ok(case);
        }
        let made = self.harness.tokenize(&case.a)?.map_or(1, |tokens| case.a.batching().chunks_in(tokens.len()));
        Ok(case.with_knob(Knob::Chunks, Some(&made.max(1).to_string())))
    }

    pub(super) fn confirmed(&mut self, case: &Case, like: Option<&Comparison>) -> Result<Option<Evidence>> {
        let confirmation = self.harness.confirm(case, like)?;
        Ok(confirmation.hit.map(|comparison| Evidence { case: case.clone(), comparison, rate: confirmation.rate }))
    }

    /// When a fault shows only in a warm worker, the runs before it are part of its cause.
    fn confirm_after(&mut self, case: &Case, histories: &[Vec<Run>; 2]) -> Result<Option<Evidence>> {
        let mut tried = case.clone();
        for length in PRELUDE_LENGTHS {
            let mut warm = case.clone();
            for (run, history) in [&mut warm.a, &mut warm.b].into_iter().zip(histories) {
                let earlier = &history[history.len().saturating_sub(length)..];
                run.prelude.splice(..0, earlier.iter().cloned());
            }
            if std::mem::replace(&mut tried, warm.clone()) == warm {
                continue;
            }
            self.harness.restart();
            let comparison = self.harness.compare(&warm, Mode::FreshContext)?;
            if self.harness.is_finding(&warm, &comparison)? {
                return self.confirmed(&warm, None);
            }
        }
        Ok(None)
    }

    /// Each chunk is another chance for a race, and costs far less than a fresh process does.
    fn confirm_under_pressure(&mut self, case: &Case) -> Result<Option<Evidence>> {
        // These tie the two texts together, or have only one chunk.
        if matches!(case.relation, Relation::Future | Relation::Neighbour) || case.b.route.history.is_some() {
            return Ok(None);
        }
        let facts = self.harness.facts(&case.a.model)?;
        for times in PRESSURES {
            let chunks = case.a.batching().chunks.unwrap_or(1).saturating_mul(times);
            if case.runs().any(|run| cost::seconds(run, &facts, chunks as usize) > MOST_PRESSED_SECONDS) {
                break;
            }
            let pressed = case.with_knob(Knob::Chunks, Some(&chunks.to_string()));
            let pressed = pressed.edited(|run| run.text = run.text.repeat(times as usize + 1).into());
            self.harness.restart();
            for _ in 0..PRESSED_RUNS {
                let comparison = self.harness.compare(&pressed, Mode::FreshContext)?;
                if self.harness.is_finding(&pressed, &comparison)? {
                    return self.confirmed(&pressed, Some(&comparison));
                }
            }
        }
        Ok(None)
    }

    /// The saved files are the truth, so they are what is run.
    pub(super) fn confirm_saved(&mut self, path: &Path, meant: &Evidence) -> Result<Option<Evidence>> {
        self.doing("confirming the saved case");
        let allow_env = meant.case.runs().flat_map(|run| run.side.variables.keys().cloned()).collect();
        // Another run that shares the folder may have replaced it with a smaller case.
        let mut case =
            match store::load(path, &LoadOptions { allow_env, ..LoadOptions::default() }, self.harness.setup()) {
                Err(_) if !path.exists() => meant.case.clone(),
                loaded => loaded?.minimal.case,
            };
        (case.a.side.unknown, case.b.side.unknown) =
            (meant.case.a.side.unknown.clone(), meant.case.b.side.unknown.clone());
        // Ten misses of a rare fault are no proof that shrinking lost it.
        let mut missed = 0;
        loop {
            let confirmation = self.harness.confirm(&case, Some(&meant.comparison))?;
            let rate = Rate { runs: confirmation.rate.runs + missed, ..confirmation.rate };
            if confirmation.hit.is_some() || rate.runs >= meant.rate.repeats(RISK) {
                return Ok(confirmation.hit.map(|comparison| Evidence { case, comparison, rate }));
            }
            missed = rate.runs;
        }
    }
}
