//! Whether a saved finding shows on a harness's builds.

use super::{Harness, Mode};
use crate::case::Case;
use crate::error::Result;
use crate::result::{Comparison, Evidence, Finding, Variant, Verdict};
use crate::shrink;

/// A flaky fault is repeated until the chance to have missed it is below this.
const RISK: f64 = 0.01;
/// For a fault that was seen once and never again, whose rate is unknown.
const UNCONFIRMED_RUNS: u32 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Showing {
    /// The recorded kind of fault showed; for a case without one, any fault.
    Fault,
    /// Another kind of fault showed, and the recorded one didn't.
    OtherFault,
    Clean,
    /// Why these builds can't judge the case.
    Skipped(String),
}

#[derive(Clone, Debug)]
pub struct Replayed {
    pub showing: Showing,
    pub comparison: Comparison,
    /// Which of the finding's cases the comparison is of.
    pub variant: Variant,
    /// Of all variants together.
    pub runs: u32,
    /// For a clean result, the chance that a fault at the recorded rate would have stayed hidden.
    pub chance_missed: f64,
}

impl Replayed {
    pub fn verdict(&self) -> Verdict {
        if matches!(self.showing, Showing::Skipped(_)) { Verdict::Skipped } else { self.comparison.verdict }
    }

    /// Keeps the more telling of two results, and the earlier of equals.
    fn join(self, later: Replayed) -> Replayed {
        let rank = |replayed: &Replayed| match replayed.showing {
            Showing::Skipped(_) => 0,
            Showing::Clean => 1,
            Showing::OtherFault => 2,
            Showing::Fault => 3,
        };
        // All variants show one fault, so their misses may not be independent.
        let (runs, chance_missed) = (self.runs + later.runs, self.chance_missed.min(later.chance_missed));
        Replayed { runs, chance_missed, ..if rank(&later) > rank(&self) { later } else { self } }
    }
}

impl Harness {
    /// Runs the minimal case, then the amplified one, in fresh processes, as often as their rates call for.
    pub fn replay(&mut self, finding: &Finding) -> Result<Replayed> {
        self.replay_variants(finding, &[Variant::Amplified])
    }

    /// Runs the minimal case, then each of `others` that the finding has, until one shows the recorded fault.
    pub fn replay_variants(&mut self, finding: &Finding, others: &[Variant]) -> Result<Replayed> {
        let mut replayed = self.replay_evidence(&finding.minimal)?;
        for &variant in others {
            if let Some(evidence) = variant.of(finding).filter(|_| replayed.showing != Showing::Fault) {
                replayed = replayed.join(Replayed { variant, ..self.replay_evidence(evidence)? });
            }
        }
        Ok(replayed)
    }

    /// Runs a case that has no recorded fault once, in fresh processes.
    pub fn replay_case(&mut self, case: &Case) -> Result<Replayed> {
        self.replay_once(case, None, Mode::MeasureNoise)
    }

    fn replay_evidence(&mut self, Evidence { case, comparison, rate }: &Evidence) -> Result<Replayed> {
        if !comparison.is_finding(case) {
            return self.replay_case(case);
        }
        let repeats = if rate.hits == 0 { UNCONFIRMED_RUNS } else { rate.repeats(RISK) };
        let mut replayed = self.replay_once(case, Some(comparison), Mode::MeasureNoise)?;
        let mut clean = u32::from(replayed.showing == Showing::Clean);
        // Each run of a hang costs its whole time limit.
        let is_settled = |so_far: &Replayed| {
            matches!(so_far.showing, Showing::Fault | Showing::Skipped(_)) || so_far.verdict() == Verdict::Hang
        };
        while replayed.runs < repeats && !is_settled(&replayed) {
            let again = self.replay_once(case, Some(comparison), Mode::FreshContext)?;
            clean += u32::from(again.showing == Showing::Clean);
            replayed = replayed.join(again);
        }
        Ok(Replayed { chance_missed: rate.chance_to_miss(clean), ..replayed })
    }

    fn replay_once(&mut self, case: &Case, recorded: Option<&Comparison>, mode: Mode) -> Result<Replayed> {
        self.restart();
        let mut comparison = self.compare(case, mode)?;
        // A failure is shrunk to what it needs, which may leave no position that the two sides both score.
        let ran_through = comparison.failures().next().is_none() && comparison.a.summary.tokens > 0;
        if comparison.verdict == Verdict::Skipped
            && ran_through
            && recorded.is_some_and(|it| it.verdict > Verdict::Wrong)
        {
            let repeated = shrink::on_model(&Case::repeating(&case.b), &case.a.model);
            comparison = self.compare(&repeated, mode)?;
        }
        let is_recorded = recorded.is_some_and(|recorded| comparison.is_of_the_kind(recorded));
        let showing = match comparison.failure() {
            _ if comparison.verdict == Verdict::Skipped => {
                Showing::Skipped(comparison.remark.clone().unwrap_or_default())
            }
            // A build that is too old for the model says nothing about the fault.
            Some(failure) if failure.is_lack_of_support() && (!is_recorded || comparison.shared) => Showing::Skipped(
                format!("the build can't load the model: {}", failure.reason().unwrap_or(&failure.message)),
            ),
            _ if !comparison.verdict.breaks(case.expect) => Showing::Clean,
            failure if !self.is_finding(case, &comparison)? => {
                let how = failure.map_or(comparison.verdict.to_string(), ToString::to_string);
                let who = if comparison.shared { "both sides fail alike" } else { "the model fails in any setting" };
                Showing::Skipped(format!("{who}: {how}"))
            }
            _ if is_recorded || recorded.is_none() => Showing::Fault,
            _ => Showing::OtherFault,
        };
        Ok(Replayed { showing, comparison, variant: Variant::Minimal, runs: 1, chance_missed: 1.0 })
    }
}
