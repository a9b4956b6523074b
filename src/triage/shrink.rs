//! Shrinks a confirmed finding, and makes sure that what is saved still shows its fault.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::folder::Folder;
use super::minimiser::{Minimiser, Rules};
use super::{Event, Hit, LEAST_EXPLAIN_TIME, Triage};
use crate::case::Model;
use crate::compare::Harness;
use crate::error::{Error, Result};
use crate::result::{Comparison, Evidence, Finding, Rate, Stage, Verdict};
use crate::shrink::{self, Size};
use crate::sys::Deadline;
use crate::target::Timeout;

/// How often the best case so far is saved during a long shrink.
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(10);

/// Where a case's candidates run.
#[derive(Clone, Copy, PartialEq)]
pub enum Workers {
    /// Far quicker, but what shows in them may owe something to their past.
    Warm,
    Fresh,
}

pub fn timeout_for(fault: &Comparison) -> Timeout {
    if fault.verdict == Verdict::Hang { Timeout::Short } else { Timeout::Search }
}

impl Triage<'_> {
    /// Confirming a large case takes longer than shrinking it, so this bets on a steady fault and confirms the result.
    /// `None` where the bet is lost.
    pub(super) fn shrunk_and_confirmed(&mut self, Hit { case, comparison, .. }: &Hit) -> Result<Option<Evidence>> {
        if comparison.verdict == Verdict::Hang {
            return Ok(None);
        }
        self.doing("shrinking");
        let case = self.with_chunks_spelled_out(case.clone(), comparison)?;
        let start = Evidence { case, comparison: comparison.clone(), rate: Rate { hits: 1, runs: 1 } };
        let deadline = self.harness.clock().after(self.shared.options.shrink_time.min(CHECKPOINT_PERIOD));
        self.harness.set_timeout(Timeout::Search);
        let (rules, mut unsaved) = (
            Rules { workers: Workers::Warm, deadline, any_relation: false, base: None },
            |_: &mut Harness, _: &Evidence| Ok(()),
        );
        let mut minimiser = Minimiser::new(&mut self.harness, start, rules, &mut unsaved);
        let best = minimiser.shrink().map(|_| minimiser.best)?;
        self.doing("confirming");
        Ok(self.confirmed(&best.case, Some(comparison))?.filter(|confirmed| !confirmed.rate.is_flaky()))
    }

    /// A long route makes calls of many kinds, and only those that its fault needs tell which bug it is.
    pub(super) fn with_route_thinned(&mut self, hit: Hit) -> Result<Hit> {
        if !hit.case.b.route.is_free_form() || hit.comparison.verdict == Verdict::Hang {
            return Ok(hit);
        }
        let start =
            Evidence { case: hit.case.clone(), comparison: hit.comparison.clone(), rate: Rate { hits: 1, runs: 1 } };
        let deadline = self.harness.clock().after(CHECKPOINT_PERIOD);
        self.harness.set_timeout(Timeout::Search);
        let mut unsaved = |_: &mut Harness, _: &Evidence| Ok(());
        let rules = Rules { workers: Workers::Warm, deadline, any_relation: false, base: None };
        let mut minimiser = Minimiser::new(&mut self.harness, start, rules, &mut unsaved);
        shrink::thin_route(hit.case.clone(), &mut minimiser)?;
        Ok(Hit { case: minimiser.best.case, comparison: minimiser.best.comparison, ..hit })
    }

    /// Leaves the finding with its smallest case that shows from the saved files, and says whether any does.
    pub(super) fn shrink(&mut self, finding: &mut Finding, folder: &mut Folder, twins: &Path) -> Result<bool> {
        let start = finding.original.take().unwrap_or(finding.minimal.clone());
        for workers in [Some(Workers::Warm), Some(Workers::Fresh), None] {
            (finding.minimal, finding.amplified, finding.original, finding.stand_in) =
                (start.clone(), None, None, None);
            finding.fully_shrunk = false;
            let shrunk = workers.map_or(Ok(()), |workers| self.minimise(finding, folder, workers, twins));
            // Whatever stopped it, the folder holds the best case so far.
            let path = self.save(finding, folder)?;
            shrunk?;
            if let Some(Evidence { comparison, rate, .. }) = self.confirm_saved(&path, &finding.minimal)? {
                (finding.minimal.comparison, finding.minimal.rate) = (comparison, rate);
                self.events.tell(Event::Minimal);
                if let Some(original) = finding.original.clone() {
                    let Some(confirmed) = self.confirmed(&original.case, Some(&original.comparison))? else { continue };
                    finding.original = Some(confirmed);
                }
                finding.amplified = workers.map_or(Ok(None), |workers| self.amplified(finding, workers))?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn minimiser<'m>(
        &'m mut self,
        finding: &Finding,
        workers: Workers,
        deadline: Deadline,
        on_improved: &'m mut dyn FnMut(&mut Harness, &Evidence) -> Result<()>,
    ) -> Minimiser<'m> {
        let is_warm = workers == Workers::Warm;
        self.harness.set_timeout(if is_warm { timeout_for(&finding.minimal.comparison) } else { Timeout::Full });
        let on_one_build = self.harness.is_on(&self.shared.builds) && !finding.two_builds;
        let rules = Rules {
            workers,
            deadline,
            any_relation: self.shared.options.any_relation && on_one_build,
            base: self.base.as_mut().filter(|_| on_one_build),
        };
        Minimiser::new(&mut self.harness, finding.minimal.clone(), rules, on_improved)
    }

    fn minimise(&mut self, finding: &mut Finding, folder: &mut Folder, workers: Workers, twins: &Path) -> Result<()> {
        let (time, clock) = (self.shared.options.shrink_time, self.harness.clock().clone());
        let (job, events, first_tokens) = (self.job, self.events, Size::of(&finding.minimal.case).tokens);
        self.doing(&format!("shrinking {first_tokens} tokens"));
        let (first, mut checkpoint) = (finding.clone(), clock.after(CHECKPOINT_PERIOD));
        let mut on_improved = |harness: &mut Harness, best: &Evidence| {
            let task = format!("shrinking {first_tokens} tokens, now {}", Size::of(&best.case).tokens);
            events.tell(Event::Busy { job, with: Some(task) });
            // A twin is saved only together with the case on the user's model.
            if checkpoint.has_passed() && !matches!(best.case.a.model, Model::Twin(_)) {
                let mut so_far = first.clone();
                so_far.shrink_to(best.clone());
                save(harness, &mut so_far, folder)?;
                checkpoint = clock.after(CHECKPOINT_PERIOD);
            }
            Ok(())
        };
        // The last moments of a campaign are for confirming.
        let deadline = self.shared.end.map_or(clock.after(time), |end| clock.at(end.min(clock.now() + time)));
        let mut minimiser = self.minimiser(&first, workers, deadline, &mut on_improved);
        let finished = minimiser.shrink().and_then(|finished| Ok(minimiser.shrink_on_twin(twins)?.unwrap_or(finished)));
        finding.amplified = minimiser.last_convincing().filter(|_| finished.is_ok());
        finding.shrink_to(minimiser.best);
        (finding.original, finding.stand_in) = (minimiser.original, minimiser.stand_in);
        finding.fully_shrunk = matches!(finished, Ok(true));
        finished.map(drop)
    }

    /// A confirmed case in which the fault stands out, where it doesn't in the smallest.
    fn amplified(&mut self, finding: &Finding, workers: Workers) -> Result<Option<Evidence>> {
        let deadline = self.shared.allow((self.shared.options.shrink_time / 4).max(LEAST_EXPLAIN_TIME));
        let amplified =
            self.minimiser(finding, workers, deadline, &mut |_, _| Ok(())).amplify(finding.amplified.clone())?;
        amplified.map_or(Ok(None), |it| self.confirmed(&it.case, Some(&it.comparison)))
    }

    pub(super) fn save(&mut self, finding: &mut Finding, folder: &mut Folder) -> Result<PathBuf> {
        save(&mut self.harness, finding, folder)
    }
}

/// Pads the texts for the stock tool first, unless that is interrupted.
fn save(harness: &mut Harness, finding: &mut Finding, folder: &mut Folder) -> Result<PathBuf> {
    for evidence in finding.evidence_mut() {
        // Tokenizing such a text again would only wait for the same failure.
        if evidence.comparison.failure().is_some_and(|failure| failure.stage == Stage::Tokenize) {
            continue;
        }
        match shrink::padded(&evidence.case, &mut |run| Ok(harness.tokenize(run)?.ok())) {
            Err(Error::Interrupted) => {}
            padded => evidence.case = padded?,
        }
    }
    finding.cause = finding.describe_cause();
    folder.save(finding, harness.setup(), None)
}
