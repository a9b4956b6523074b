//! Whether a hit is a fault that has been saved already.

use std::time::Duration;

use super::causes::{self, Cause, Symptom};
use super::{Hit, Triage};
use crate::case::Case;
use crate::compare::Mode;
use crate::error::Result;
use crate::explain;
use crate::result::{Comparison, Verdict};

/// A hit whose trace takes longer than this is sorted without one.
const SORTING_TIME: Duration = Duration::from_secs(3);

impl Triage<'_> {
    pub(super) fn symptom(&mut self, Hit { case, comparison, .. }: &Hit) -> Result<Symptom> {
        let deadline = self.harness.clock().after(SORTING_TIME);
        let trace = || if Symptom::needs_trace(comparison) { explain::trace(self.harness, case) } else { Ok(None) };
        Ok(Symptom::of(case, comparison, deadline.enforce(trace)?.flatten().as_ref()))
    }

    pub(super) fn recognise(&mut self, case: &Case, hit: &Comparison, symptom: &Symptom) -> Result<Option<Cause>> {
        let known = self.shared.causes().all();
        let (curable, others): (Vec<_>, Vec<_>) =
            known.into_iter().partition(|cause| causes::cure(&cause.finding).is_some());
        let by_symptom = others.iter().chain(curable.iter().filter(|_| hit.failure().is_some()));
        if let Some(cause) = by_symptom.into_iter().find(|cause| cause.accounts_for(case, symptom)) {
            return Ok(Some(cause.clone()));
        }
        for cause in curable {
            // A saved `rounding` doesn't stand for anything worse.
            let is_as_bad =
                hit.verdict == Verdict::Rounding || cause.finding.minimal.comparison.verdict > Verdict::Rounding;
            let Some((knob, value)) =
                causes::cure(&cause.finding).filter(|_| is_as_bad && cause.could_also_show_as(symptom))
            else {
                continue;
            };
            let cured = case.with_knob(knob, Some(&value));
            let comparison = self.harness.compare(&cured, Mode::ReuseContext)?;
            // Without the control, any fault that comes and goes would seem cured.
            if comparison.verdict != Verdict::Skipped
                && !comparison.is_finding(&cured)
                && (hit.verdict == Verdict::Hang || self.harness.compare(case, Mode::ReuseContext)?.is_finding(case))
            {
                return Ok(Some(cause));
            }
        }
        Ok(None)
    }
}
