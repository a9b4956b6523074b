//! Whether the base has a fault too.

use std::time::Duration;

use super::Triage;
use crate::case::{Case, Model};
use crate::compare::{Harness, Mode};
use crate::error::Result;
use crate::model::{Recipe, WeightType, families};
use crate::result::{Checked, Comparison, Evidence, Failure, FailureSite, Status, Verdict};
use crate::shrink;
use crate::target::{Build, Timeout};

/// The chance that a flaky fault of the base's is called new.
const RISK: f64 = 0.002;
/// A fault that has never missed may still be a race.
const STEADY_RUNS: u32 = 5;
/// Where runs are so slow that this is over, two do for such a fault.
const SLOW_CHECK: Duration = Duration::from_secs(5);
/// A difference that is at most this many times the base's has only crossed the limit by rounding.
const MARGIN: f64 = 4.0;

#[derive(Clone, Copy, PartialEq)]
pub enum OnBase {
    Shows,
    Clean,
    CannotRun,
}

/// One run of a case on the base. `fault` is what it gave on side A.
pub fn run_on_base(base: &mut Harness, case: &Case, fault: &Comparison) -> Result<OnBase> {
    // A slow tokenizer has no sharp edge, so a base that is nearly as slow has the fault too.
    base.set_timeout(if fault.is_slow_tokenizer() { Timeout::Short } else { Timeout::Full });
    let shown = base.compare(case, Mode::FreshContext)?;
    let is_elsewhere =
        shown.failure().zip(fault.failure()).is_some_and(|(theirs, ours)| FailureSite::are_plainly_apart(theirs, ours));
    let is_as_bad = (shown.is_of_the_kind(fault) && !is_elsewhere)
        || (shown.verdict.is_bad_logits() && fault.verdict <= Verdict::NonFinite);
    let is_nearly_as_bad = fault.verdict == Verdict::Wrong && shown.excess() * MARGIN > fault.excess();
    let is_own_kernel =
        |node: &Checked| ![&shown.a, &shown.b].into_iter().flat_map(|side| &side.audit).any(|audit| audit.faults(node));
    Ok(match shown.failure() {
        failure if shown.verdict == Verdict::Skipped || failure.is_some_and(Failure::is_lack_of_support) => {
            OnBase::CannotRun
        }
        // The audit names the kernel, so another kernel's fault is no excuse.
        _ if fault.verdict == Verdict::Wrong && fault.wrong_node().is_some_and(is_own_kernel) => OnBase::Clean,
        _ if is_as_bad || is_nearly_as_bad => OnBase::Shows,
        _ => OnBase::Clean,
    })
}

/// Without the knobs that the build lacks.
pub fn fitted_to(build: &Build, case: &Case) -> Case {
    let knobs = case.runs().flat_map(|run| run.side.knobs.iter()).map(|(knob, _)| knob);
    knobs.filter(|knob| !build.capabilities().has(*knob)).fold(case.clone(), |case, knob| case.with_knob(knob, None))
}

impl Triage<'_> {
    /// After one run on the base, which can only prove a fault known.
    pub(super) fn likely_status(&mut self, Evidence { case, comparison, .. }: &Evidence) -> Result<Status> {
        let on_base = self.base_for_hit().map(|base| run_on_base(base, case, comparison)).transpose()?;
        Ok(if on_base == Some(OnBase::Shows) { Status::Known } else { Status::New })
    }

    /// After as many runs on the base, in fresh processes, as the fault's rate calls for.
    pub(super) fn status(&mut self, evidence: &Evidence) -> Result<Status> {
        let mut on_base = self.repeat_on_base(&evidence.case, evidence)?;
        for older in self.older_forms(&evidence.case)? {
            if on_base == OnBase::CannotRun
                && self.harness.compare(&older, Mode::FreshContext)?.matches(&evidence.comparison)
            {
                on_base = self.repeat_on_base(&older, evidence)?;
            }
        }
        Ok(if on_base == OnBase::Shows { Status::Known } else { Status::New })
    }

    /// The base itself takes part in a comparison of two builds.
    fn base_for_hit(&mut self) -> Option<&mut Harness> {
        self.base.as_mut().filter(|_| self.harness.is_on(&self.shared.builds))
    }

    fn repeat_on_base(&mut self, case: &Case, Evidence { comparison, rate, .. }: &Evidence) -> Result<OnBase> {
        let Some(base) = self.base_for_hit() else { return Ok(OnBase::Clean) };
        let slow = base.clock().after(SLOW_CHECK);
        for run in 0..rate.repeats(RISK).max(STEADY_RUNS) {
            if run >= 2 && !rate.is_flaky() && slow.has_passed() {
                break;
            }
            base.restart();
            match run_on_base(base, case, comparison)? {
                OnBase::Clean => {}
                settled => return Ok(settled),
            }
        }
        Ok(OnBase::Clean)
    }

    /// The case without what a base may be too old for: first its knobs, then its model as well.
    fn older_forms(&self, case: &Case) -> Result<Vec<Case>> {
        let Some(base) = &self.shared.options.base else { return Ok(Vec::new()) };
        let fitted = fitted_to(base, case);
        let plain = Model::Generated(Recipe::new(families()[0], WeightType::F32, 0)?);
        let on_plain_model = case.recipe().map(|_| shrink::on_model(&fitted, &plain));
        Ok([fitted].into_iter().chain(on_plain_model).filter(|older| older != case).collect())
    }
}
