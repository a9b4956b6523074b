//! Asks whether a fault is still there in a changed case, and knows when a clean result proves nothing.

use std::time::Duration;

use crate::case::{Case, Run, rules};
use crate::compare::{Harness, Mode};
use crate::error::Result;
use crate::result::{Comparison, Evidence, Rate, Verdict};
use crate::sys::Deadline;

/// The chance that a flaky fault hides in one probe. An explanation makes some fifty.
const RISK: f64 = 0.002;
/// A fault that has never missed may still be a race.
const MIN_REPEATS: u32 = 2;
/// A flaky fault's rate is measured over this many runs, if a quarter of the time allows.
const RATE_RUNS: u32 = 40;
/// A KL that falls by this factor has gone, whatever the noise limit is now.
const CLEAR_DROP: f64 = 100.0;

pub struct Answer {
    pub verdict: Verdict,
    /// `None` where the case can't tell, for the reason in `remark`.
    pub fault_stays: Option<bool>,
    pub remark: Option<String>,
}

impl Answer {
    fn unknown(verdict: Verdict, remark: impl Into<String>) -> Answer {
        Answer { verdict, fault_stays: None, remark: Some(remark.into()) }
    }
}

pub struct Probe<'a> {
    pub harness: &'a mut Harness,
    pub evidence: &'a Evidence,
    deadline: Deadline,
    /// How long the unchanged case takes.
    pace: Duration,
    needs_fresh_process: bool,
    /// The evidence's, and that of the unchanged case since.
    rate: Rate,
}

impl<'a> Probe<'a> {
    pub fn new(harness: &'a mut Harness, evidence: &'a Evidence, deadline: Deadline) -> Probe<'a> {
        Probe { harness, evidence, deadline, pace: Duration::ZERO, needs_fresh_process: false, rate: evidence.rate }
    }

    /// Whether the unchanged case shows the fault. If it didn't, every change would look like a cure.
    pub fn calibrate(&mut self) -> Result<bool> {
        let case = &self.evidence.case;
        // Twice, since a process's first run may be the only one with the fault. A failure ends its process anyway.
        let rounds = if self.evidence.comparison.failure().is_some() { 1 } else { 2 };
        for fresh in [false, true] {
            (self.needs_fresh_process, self.rate) = (fresh, self.evidence.rate);
            let mut hits = 0;
            while hits < rounds && self.repeat(case)?.is_some_and(|answer| answer.fault_stays == Some(true)) {
                hits += 1;
            }
            if hits == rounds {
                let reserve = self.time_left() / 4 * 3;
                while self.is_flaky() && self.rate.runs < RATE_RUNS && self.time_left() > reserve + self.pace {
                    if self.repeat(case)?.is_none_or(|answer| answer.fault_stays != Some(true)) {
                        break;
                    }
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.left()
    }

    /// Readies the harness for another run, unless there is no time for one.
    pub fn prepare(&mut self) -> bool {
        if self.needs_fresh_process {
            self.harness.restart();
        }
        self.time_left() > self.pace
    }

    /// Clean runs after which the fault counts as gone.
    pub fn repeats(&self) -> u32 {
        // The measured rate may have been lucky by a standard deviation.
        let Rate { hits, runs } = self.rate;
        let luck = if self.is_flaky() { hits.isqrt() } else { 0 };
        Rate { hits: (hits - luck).max(1), runs }.repeats(RISK).max(MIN_REPEATS)
    }

    pub fn is_flaky(&self) -> bool {
        self.rate.is_flaky()
    }

    pub fn one_build(&self) -> bool {
        self.harness.builds()[0].is_same(&self.harness.builds()[1])
    }

    /// Whether llama.cpp does the same work for both runs.
    pub fn same_work(&self, a: &Run, b: &Run) -> Result<bool> {
        let facts = self.harness.facts(&a.model)?;
        let rest = |run: &Run| {
            let mut run = run.clone();
            (run.side.knobs, run.side.build) = Default::default();
            run
        };
        Ok(rest(a) == rest(b) && rules::effective(a, &facts).differences(&rules::effective(b, &facts)).is_empty())
    }

    /// The case as its relation demands it, unless it no longer is of that relation.
    pub fn aligned(&self, mut case: Case) -> Result<Option<Case>> {
        let fits = rules::align(&mut case);
        case.expect = self.harness.expectation(&case)?;
        Ok(fits.then_some(case))
    }

    /// Whether the change has taken away all that the sides differed in.
    pub fn levels_sides(&self, changed: &Case) -> Result<bool> {
        let case = &self.evidence.case;
        // Sides that are alike can still fail alike.
        Ok(self.one_build()
            && !self.evidence.comparison.shared
            && self.same_work(&changed.a, &changed.b)?
            && !self.same_work(&case.a, &case.b)?)
    }

    /// `None` when time is up.
    pub fn ask(&mut self, changed: Case) -> Result<Option<Answer>> {
        match self.aligned(changed)? {
            None => Ok(Some(Answer::unknown(Verdict::Skipped, "the relation doesn't allow it"))),
            Some(case) if self.levels_sides(&case)? => {
                Ok(Some(Answer::unknown(Verdict::Skipped, "it makes both sides the same")))
            }
            Some(case) => self.repeat(&case),
        }
    }

    fn repeat(&mut self, case: &Case) -> Result<Option<Answer>> {
        let mut last = None;
        // Misses of the unchanged case lower its rate, so the count is fixed first.
        for _ in 0..self.repeats() {
            if !self.prepare() {
                return Ok(None);
            }
            let start = self.harness.clock().now();
            let Some(comparison) = self.deadline.enforce(|| self.harness.compare(case, Mode::FreshContext))? else {
                return Ok(None);
            };
            let answer = read(&self.evidence.comparison, case, &comparison);
            if *case == self.evidence.case {
                self.pace = self.harness.clock().since(start);
                self.rate.record(answer.fault_stays == Some(true));
            }
            if answer.fault_stays != Some(false) {
                return Ok(Some(answer));
            }
            last = Some(answer);
        }
        Ok(last)
    }
}

/// What one comparison of a changed case says about the fault that `fault` showed.
fn read(fault: &Comparison, case: &Case, now: &Comparison) -> Answer {
    let verdict = now.verdict;
    let known = |stays| Answer { verdict, fault_stays: Some(stays), remark: None };
    let is_alike = now.matches(fault)
        || (verdict.is_bad_logits() && (fault.verdict.is_bad_logits() || fault.verdict == Verdict::Rounding));
    match verdict {
        Verdict::Skipped => Answer::unknown(verdict, now.remark.as_deref().unwrap_or("it can't be run")),
        _ if fault.wrong_node().is_some() && now.has_other_wrong_node(fault) => {
            Answer::unknown(verdict, "it fails in another way")
        }
        _ if is_alike && now.is_finding(case) => known(true),
        _ if now.shared => Answer::unknown(verdict, "both sides fail alike"),
        _ if verdict > Verdict::Rounding => Answer::unknown(verdict, "it fails in another way"),
        Verdict::Rounding if fault.verdict == Verdict::Rounding => {
            Answer::unknown(verdict, "rounding is allowed there")
        }
        Verdict::Rounding if is_drowned(fault, now) => Answer::unknown(verdict, "the noise there would hide the fault"),
        Verdict::Indistinguishable if fault.verdict == Verdict::Rounding => {
            Answer::unknown(verdict, "the tool engine doesn't see every bit")
        }
        _ => known(false),
    }
}

/// Whether the difference may be as large as before, and only the limit has risen above it.
fn is_drowned(fault: &Comparison, now: &Comparison) -> bool {
    let (Some(before), Some(after), Some(noise)) = (&fault.difference, &now.difference, &now.noise) else {
        return false;
    };
    fault.verdict == Verdict::Wrong
        && fault.wrong_node().is_none()
        && noise.excess(before.level()) <= 1.0
        && after.worst_kl * CLEAR_DROP > before.worst_kl
}
