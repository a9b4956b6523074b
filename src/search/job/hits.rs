//! When a job hands a hit to triage, and when it takes up the work that was postponed.

use std::time::Duration;

use super::Job;
use crate::case::Case;
use crate::compare::{Harness, Mode, Which};
use crate::error::Result;
use crate::result::{Comparison, Failure, FailureKind, SideResult, Stage, Verdict};
use crate::search::candidate::Candidate;
use crate::triage::{Doubt, Event, Hit, Postponed, Triage};

/// While the search goes on, work on findings gets one share of this many of a job's time.
const SHARES: u32 = 5;
/// Shrinking and explaining a failure take about this many times as long as confirming it.
const SHRINK_OVER_CONFIRM: u32 = 10;

impl Job<'_> {
    /// Says whether there was postponed work that the search could spare the time for.
    pub(super) fn use_spare_time(&mut self) -> Result<bool> {
        let spare = (self.clock.since(self.shared.start) / SHARES).saturating_sub(self.triaging);
        Ok(self.may_leave_the_search() && self.take_up_postponed(spare)?)
    }

    /// A finding takes minutes on a device, where each fresh worker takes a second, so half of the jobs search on.
    fn may_leave_the_search(&self) -> bool {
        self.index < self.search.jobs.div_ceil(2) || !self.search.space.has_device()
    }

    fn hit(&mut self, case: &Case, comparison: &Comparison) -> Hit {
        let harness = self.harness_for(case);
        let histories = [(Which::A, &case.a), (Which::B, &case.b)].map(|(which, run)| harness.runs_before(which, run));
        Hit { case: case.clone(), comparison: comparison.clone(), builds: harness.builds().clone(), histories }
    }

    /// A case that the end of the campaign cut off may be a hang.
    pub(super) fn keep_unfinished(&mut self, case: &Case, time: Duration) -> Result<()> {
        let message = format!("still running after {} s, when the time was up", time.as_secs());
        let failure = Some(Failure::new(FailureKind::Hang, Stage::Decode, message, Vec::new()));
        let side = SideResult { failure, ..SideResult::default() };
        let hit = self.hit(case, &Comparison::new(Verdict::Hang, side.clone(), side));
        self.triage.keep_unconfirmed(&hit, Doubt::CutOff)
    }

    pub(super) fn follow_up(
        &mut self,
        case: &Case,
        comparison: &Comparison,
        in_f32: Option<Candidate>,
        time: Duration,
    ) -> Result<()> {
        let mut hit = self.hit(case, comparison);
        // What passes for rounding on coarse weights may be plainly wrong in F32, and is then better shown there.
        if let Some(Candidate { case, .. }) = in_f32 {
            let comparison = self.harness_for(&case).compare(&case, Mode::ReuseContext)?;
            if comparison.verdict == Verdict::Wrong {
                hit = Hit { case, comparison, ..hit };
            }
        }
        // All such hits have one signature, but a base tells them apart, and is quick about it.
        let is_slow_tokenizer = hit.comparison.is_slow_tokenizer() && self.search.time.is_some();
        if is_slow_tokenizer && !self.search.space.has_base {
            let mut waiting = self.shared.postponed();
            if !waiting.iter().any(|(_, work)| matches!(work, Postponed::Confirming(_))) {
                waiting.push((time * SHRINK_OVER_CONFIRM, Postponed::Confirming(hit.into())));
            }
            return Ok(());
        }
        // Such a failure has said where it is, so it can wait. Silent faults are what the search is for.
        // On a device any failure must, since its shrinking uses up workers, and starting those holds up all others.
        let may_wait = |failure: &Failure| failure.explains_itself() || self.search.space.has_device();
        let can_wait = hit.comparison.failure().is_some_and(may_wait) && self.search.time.is_some();
        let start = self.clock.now();
        match self.triage(|triage| triage.hit(hit))? {
            Some(_) if is_slow_tokenizer => {}
            Some(unshrunk) if can_wait => self
                .shared
                .postponed()
                .push((self.clock.since(start) * SHRINK_OVER_CONFIRM, Postponed::Shrinking(unshrunk.into()))),
            Some(unshrunk) if !self.may_leave_the_search() => {
                self.shared.postponed().push((Duration::ZERO, Postponed::Shrinking(unshrunk.into())))
            }
            Some(unshrunk) => self.triage(|triage| triage.finish(unshrunk))?,
            None => {}
        }
        Ok(())
    }

    pub(super) fn triage<T>(&mut self, work: impl FnOnce(&mut Triage) -> Result<T>) -> Result<T> {
        let (start, decoded) = (self.clock.now(), self.triage.decode_time());
        self.harnesses().try_for_each(Harness::restart_if_large)?;
        let result = work(&mut self.triage);
        self.triage.rest()?;
        self.triaging += self.clock.since(start);
        self.events.tell(Event::DecodedForFinding(self.triage.decode_time() - decoded));
        result
    }

    /// Says whether there was one that should take no longer than `time`.
    pub(super) fn take_up_postponed(&mut self, time: Duration) -> Result<bool> {
        let mut waiting = self.shared.postponed();
        waiting.sort_by_key(|(cost, _)| std::cmp::Reverse(*cost));
        let Some((_, work)) = waiting.pop_if(|(cost, _)| *cost <= time) else { return Ok(false) };
        drop(waiting);
        self.triage(|triage| match work {
            Postponed::Shrinking(unshrunk) => triage.finish(*unshrunk),
            // Shrinking it would take many such limits, and is left to `pplfuzz shrink`.
            Postponed::Confirming(hit) => triage.hit(*hit).map(drop),
        })?;
        Ok(true)
    }
}
