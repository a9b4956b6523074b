//! From a hit to a finding, in one straight line: blame, recognise, confirm, try on the base, shrink, explain and file.

mod base;
mod blame;
mod bugs;
mod confirm;
mod event;
mod finish;
mod folder;
mod minimiser;
mod recognise;
mod record;
mod shared;
mod shrink;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub use base::fitted_to;
use bugs::Bug;
pub use bugs::Listed;
pub use event::{Doubt, Event, Events};
use folder::Folder;
use recognise::Suspect;
pub use record::Record;
pub use shared::{Postponed, Shared, TriageOptions};

use crate::case::{Case, Relation, Run};
use crate::compare::{Harness, Memo};
use crate::error::{Error, Result};
use crate::explain;
use crate::result::{Comparison, Evidence, Finding, Origin, Rate, Signature, Status, Verdict};
use crate::store::{self, LoadOptions};
use crate::target::Build;

/// Explaining, and running the stock tool, each get the time of a shrink, and at least this.
const LEAST_EXPLAIN_TIME: Duration = Duration::from_secs(15);

pub const UNSETTLED: &str =
    "Each build agrees with itself, so nothing says which is right. If the change is meant, --known accepts it.";

/// A case whose verdict broke its expectation.
#[derive(Clone)]
pub struct Hit {
    pub case: Case,
    pub comparison: Comparison,
    pub builds: [Arc<Build>; 2],
    /// What each side's worker had run before it.
    pub histories: [Vec<Run>; 2],
}

/// A new finding that is saved, and has yet to be shrunk.
pub struct Unshrunk {
    path: PathBuf,
    finding: Finding,
    builds: [Arc<Build>; 2],
    /// What the hit looked like. `None` for a case that the user asked to have shrunk.
    alias: Option<(Relation, Signature)>,
    /// Whether an earlier run saved it.
    is_resumed: bool,
}

/// One job's part in triage. Findings need fresh workers all the time, so it has harnesses apart from the search's.
pub struct Triage<'a> {
    job: u32,
    shared: &'a Shared<'a>,
    events: &'a Events,
    /// On the builds of the hit in hand.
    harness: Harness,
    /// On the other pairs of builds that it has been on.
    parked: Vec<Harness>,
    base: Option<Harness>,
    /// Hits that have got a finding, or were found to have one.
    settled: u64,
}

impl<'a> Triage<'a> {
    pub fn new(job: u32, shared: &'a Shared<'a>, events: &'a Events) -> Triage<'a> {
        let base = shared.options.base.as_ref().map(|base| Harness::new([base.clone(), base.clone()]));
        Triage {
            job,
            shared,
            events,
            harness: Harness::new(shared.builds.clone()),
            parked: Vec::new(),
            base,
            settled: 0,
        }
    }

    /// Looks into a hit of the search. Returns it if it is a new finding, for [`Self::finish`].
    pub fn hit(&mut self, hit: Hit) -> Result<Option<Unshrunk>> {
        let mut doubt = Doubt::CutOff;
        match self.sort(hit.clone(), &mut doubt) {
            Err(Error::Interrupted) => self.keep_unconfirmed(&hit, doubt).and(Err(Error::Interrupted)),
            sorted => sorted,
        }
    }

    /// Keeps `doubt` at what would be left open, were it interrupted.
    fn sort(&mut self, hit: Hit, doubt: &mut Doubt) -> Result<Option<Unshrunk>> {
        self.switch_to(&hit.builds)?;
        let hit = if self.fails_in_known_place(&hit)? { hit } else { self.with_route_thinned(hit)? };
        let hit = self.blame(hit)?;
        self.switch_to(&hit.builds)?;
        let suspect = self.suspect(&hit)?;
        let is_fixed = self.shared.options.base.as_ref().is_some_and(|base| Arc::ptr_eq(base, &hit.builds[0]));
        if let Some(bug) = self.recognise(&suspect, |bug| bug.is_accepted && !is_fixed)? {
            return self.meet(&bug, Status::Known, &suspect);
        }
        let status = if is_fixed { Status::Fixed } else { self.likely_status(&suspect.finding.minimal)? };
        if status != Status::New {
            *doubt = Doubt::CutOffOnBase;
        }
        // Only a base can change that.
        let is_final = status != Status::New || self.base.is_none();
        let could_be = |bug: &Bug| !bug.is_accepted && bug.status.map_or(is_final, |known| known == status);
        if let Some(bug) = self.recognise(&suspect, could_be)? {
            return self.meet(&bug, status, &suspect);
        }
        if !self.shared.bugs().claim(&suspect.signature, status) {
            return Ok(None);
        }
        let saved = self.confirm_and_save(hit, status, &suspect);
        self.shared.bugs().release(&suspect.signature, status);
        saved
    }

    fn confirm_and_save(&mut self, hit: Hit, likely: Status, suspect: &Suspect) -> Result<Option<Unshrunk>> {
        // Both builds have shown it, and each run of a hang costs its whole time limit.
        let is_proven = likely == Status::Known && hit.comparison.verdict == Verdict::Hang;
        let finding = if is_proven {
            Some(self.new_finding(suspect.finding.minimal.clone()))
        } else {
            self.confirmed_finding(hit)?
        };
        let Some(mut finding) = finding else { return Ok(None) };
        finding.explanation = suspect.finding.explanation.clone();
        let status = if likely == Status::New { self.status(&finding.minimal)? } else { likely };
        let could_be = |bug: &Bug| !bug.is_accepted && bug.status.is_none_or(|known| known == status);
        match if self.base.is_some() { self.recognise(suspect, could_be)? } else { None } {
            Some(bug) => self.meet(&bug, status, suspect),
            None => self.save_unshrunk(finding, status, Some(suspect.alias())),
        }
    }

    fn confirmed_finding(&mut self, hit: Hit) -> Result<Option<Finding>> {
        let origin = self.origin();
        let Some(evidence) = self.confirm(hit)? else { return Ok(None) };
        match evidence.rate.hits {
            0 => self.save_unconfirmed(evidence, Doubt::NotShownAgain).map(|()| None),
            _ => Ok(Some(Finding { origin, ..self.harness.finding(evidence) })),
        }
    }

    fn origin(&self) -> Origin {
        let Shared { options, start, comparisons, .. } = self.shared;
        let seconds = self.harness.clock().since(*start).as_secs_f64();
        Origin { seed: options.seed, comparisons: comparisons.load(Ordering::Relaxed), seconds, ..Origin::now() }
    }

    fn new_finding(&self, evidence: Evidence) -> Finding {
        Finding { origin: self.origin(), ..self.harness.finding(evidence) }
    }

    /// For a hit that there was no time to look into.
    pub fn keep_unconfirmed(&mut self, Hit { case, comparison, builds, .. }: &Hit, doubt: Doubt) -> Result<()> {
        self.switch_to(builds)?;
        let evidence = Evidence { case: case.clone(), comparison: comparison.clone(), rate: Rate::default() };
        self.save_unconfirmed(evidence, doubt)
    }

    fn save_unconfirmed(&mut self, evidence: Evidence, doubt: Doubt) -> Result<()> {
        let mut finding = self.new_finding(evidence);
        finding.cause = finding.describe_cause();
        let path = self.shared.options.findings.save_unconfirmed(&finding, self.harness.setup())?;
        self.events.tell(Event::Unconfirmed { path, doubt });
        Ok(())
    }

    fn save_unshrunk(
        &mut self,
        mut finding: Finding,
        status: Status,
        alias: Option<(Relation, Signature)>,
    ) -> Result<Option<Unshrunk>> {
        finding.explanation.operation = match explain::operation(&mut self.harness, &finding.minimal) {
            Err(Error::Interrupted) => None,
            exported => exported?,
        };
        let path = self.save(&mut finding, &mut self.folder(None))?;
        let bug = Bug::new(path.clone(), finding.clone(), Some(status));
        let listed = Listed { path: path.clone(), finding: bug.finding.clone(), status };
        self.shared.bugs().insert(bug);
        self.settled += 1;
        self.events.tell(if status == Status::New { Event::Postponed(listed) } else { Event::Found(listed) });
        let builds = self.harness.builds().clone();
        Ok((status == Status::New).then_some(Unshrunk { path, finding, builds, alias, is_resumed: false }))
    }

    /// Takes up a new finding that an earlier run left unshrunk.
    fn meet(&mut self, bug: &Bug, status: Status, suspect: &Suspect) -> Result<Option<Unshrunk>> {
        let mut bugs = self.shared.bugs();
        let is_unmet = bugs.all().iter().any(|each| each.path == bug.path && each.status.is_none());
        let listed = bugs.meet(bug, status, &[]);
        drop(bugs);
        self.settled += 1;
        let is_resumed = is_unmet && listed.status == Status::New && !bug.finding.fully_shrunk;
        self.events.tell(Event::Repeated(listed));
        let finding = is_resumed.then(|| self.load_own(&bug.path).ok()).flatten();
        let (path, builds, alias) = (bug.path.clone(), self.harness.builds().clone(), Some(suspect.alias()));
        Ok(finding.map(|finding| Unshrunk { path, finding, builds, alias, is_resumed }))
    }

    fn doing(&self, task: &str) {
        self.events.tell(Event::Busy { job: self.job, with: Some(task.to_owned()) });
    }

    fn folder(&self, path: Option<PathBuf>) -> Folder<'a> {
        let others = self.shared.bugs().all().into_iter().map(|bug| bug.path).collect();
        Folder::new(&self.shared.options.findings, path, others)
    }

    /// Loads a finding of the builds in hand, and puts back what a stored file isn't trusted with.
    fn load_own(&self, path: &Path) -> Result<Finding> {
        let typed = &self.shared.options.sides;
        let allow_env = typed.iter().flat_map(|side| side.variables.keys().cloned()).collect();
        let mut finding =
            store::load(path, &LoadOptions { allow_env, ..LoadOptions::default() }, self.harness.setup())?;
        for Evidence { case, .. } in finding.evidence_mut() {
            *case = case.on_builds(self.harness.builds().each_ref().map(|build| build.name.as_str()));
            [case.a.side.unknown, case.b.side.unknown] = typed.each_ref().map(|side| side.unknown.clone());
        }
        Ok(finding)
    }

    fn switch_to(&mut self, builds: &[Arc<Build>; 2]) -> Result<()> {
        if !self.harness.is_on(builds) {
            self.harness.forget_runs();
            self.harness.restart_if_large()?;
            let parked = self.parked.extract_if(.., |harness| harness.is_on(builds)).next();
            let harness = parked.unwrap_or_else(|| Harness::new(builds.clone()));
            self.parked.push(std::mem::replace(&mut self.harness, harness));
        }
        Ok(())
    }

    /// Frees the memory of a large model, which the search needs again.
    pub fn rest(&mut self) -> Result<()> {
        self.events.tell(Event::Busy { job: self.job, with: None });
        self.harness.forget_runs();
        [&mut self.harness].into_iter().chain(&mut self.base).try_for_each(Harness::restart_if_large)
    }

    pub fn decode_time(&self) -> Duration {
        [&self.harness].into_iter().chain(&self.parked).chain(&self.base).map(Harness::decode_time).sum()
    }
}

/// Confirms, shrinks and saves one case that the user gave. `memo` has the runs that made it a hit.
pub fn given(
    hit: Hit,
    memo: Memo,
    options: &TriageOptions,
    start: Instant,
    observe: &mut dyn FnMut(Option<Event>),
) -> Result<()> {
    let shared = Shared::new(hit.builds.clone(), options, start, None);
    let work = |job: u32, events: &Events| {
        let mut triage = Triage::new(job, &shared, events);
        triage.harness.remember(memo.clone());
        let hit = triage.blame(hit.clone())?;
        triage.switch_to(&hit.builds)?;
        let shrunk = triage.shrunk_and_confirmed(&hit)?.map(|evidence| triage.new_finding(evidence));
        let Some(finding) = shrunk.map_or_else(|| triage.confirmed_finding(hit), |it| Ok(Some(it)))? else {
            return Ok(());
        };
        triage.save_unshrunk(finding, Status::New, None)?.map_or(Ok(()), |unshrunk| triage.finish(unshrunk))
    };
    shared.run_jobs(1, work, observe)
}
