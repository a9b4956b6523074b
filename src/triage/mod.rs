//! From a hit to a finding, in one straight line: recognise, confirm, shrink, explain, sign and file.

mod causes;
mod confirm;
mod event;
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

use causes::{Cause, Symptom};
pub use event::{Event, Events};
use folder::Folder;
pub use record::Record;
pub use shared::{Shared, TriageOptions};

use crate::case::{Case, Run};
use crate::compare::Harness;
use crate::error::{IoContext, Result};
use crate::explain;
use crate::result::{Comparison, Evidence, Finding, Origin, Verdict};
use crate::shrink::Size;
use crate::target::{Build, Timeout, run_script};

/// Explaining, and running the stock tool, each get the time of a shrink, and at least this.
const LEAST_EXPLAIN_TIME: Duration = Duration::from_secs(15);

/// A case whose verdict broke its expectation.
#[derive(Clone)]
pub struct Hit {
    pub case: Case,
    pub comparison: Comparison,
    /// What each side's worker had run before it.
    pub histories: [Vec<Run>; 2],
}

pub struct Triage<'a> {
    pub job: u32,
    pub shared: &'a Shared<'a>,
    pub harness: &'a mut Harness,
    pub events: &'a Events,
}

impl<'a> Triage<'a> {
    fn doing(&self, task: &str) {
        self.events.tell(Event::Busy { job: self.job, with: Some(task.to_owned()) });
    }

    /// Looks into a hit of the search, unless its cause is known or another job is on it. With `postpone` it is only
    /// confirmed and saved, and returned for [`Self::finish`].
    pub fn hit(&mut self, hit: Hit, postpone: bool) -> Result<Option<Cause>> {
        let symptom = self.symptom(&hit)?;
        let known = self.recognise(&hit.case, &hit.comparison, &symptom)?;
        if let Some(Cause { path, finding, .. }) = known.clone().filter(|cause| !cause.resumable) {
            self.shared.causes().meet(&path, &[]);
            self.events.tell(Event::Repeated { path, finding });
            return Ok(None);
        }
        if !self.shared.causes().claim(&symptom) {
            return Ok(None);
        }
        let postpone = postpone && known.is_none();
        let saved = known.map_or_else(|| self.begin(hit, std::slice::from_ref(&symptom)), |cause| Ok(Some(cause)));
        self.shared.causes().release(&symptom);
        match saved? {
            Some(cause) if !postpone => self.finish(cause).map(|()| None),
            postponed => Ok(postponed),
        }
    }

    /// Confirms a hit, and saves it as it is.
    fn begin(&mut self, hit: Hit, symptoms: &[Symptom]) -> Result<Option<Cause>> {
        let Shared { options, start, comparisons, .. } = self.shared;
        let (comparisons, seconds) =
            (comparisons.load(Ordering::Relaxed), self.harness.clock().since(*start).as_secs_f64());
        let evidence = self.confirm(hit)?;
        let mut finding = self.harness.finding(evidence);
        finding.origin = Origin { seed: options.seed, comparisons, seconds, ..finding.origin };
        if finding.minimal.rate.hits == 0 {
            finding.cause = causes::describe(&finding);
            self.events.tell(Event::Unconfirmed(options.findings.save_unconfirmed(&finding, self.harness.setup())?));
            return Ok(None);
        }
        let path = self.save(&mut finding, &mut self.folder(None))?;
        let cause = self.shared.causes().insert(path.clone(), finding, None, symptoms);
        self.events.tell(Event::Postponed { path, finding: cause.finding.clone() });
        Ok(Some(cause))
    }

    /// Shrinks, explains and files a finding that this run or an earlier one has saved unshrunk.
    pub fn finish(&mut self, Cause { path, finding, aliases, .. }: Cause) -> Result<()> {
        self.shared.causes().meet(&path, &[]);
        let twins = tempfile::tempdir().cannot("make a folder in", std::env::temp_dir())?;
        let (mut finding, mut folder) = (self.as_typed(&finding), self.folder(Some(path.clone())));
        // It was confirmed once, and a rare fault's misses don't undo that.
        let done = match self.shrink(&mut finding, &mut folder, twins.path()) {
            Ok(true) => self.explain(&mut finding, &mut folder),
            other => other.map(drop),
        };
        self.shared.causes().forget(&path);
        self.events.tell(Event::Withdrawn(path));
        self.file(finding, folder, &Vec::from_iter(aliases)).and(done)
    }

    fn explain(&mut self, finding: &mut Finding, folder: &mut Folder) -> Result<()> {
        self.doing("explaining");
        let time = self.shared.options.shrink_time.max(LEAST_EXPLAIN_TIME);
        self.harness.set_timeout(shrink::timeout_for(&finding.minimal.comparison));
        finding.explanation = explain::explain(self.harness, &finding.minimal, self.harness.clock().after(time))?;
        self.harness.set_timeout(Timeout::Full);
        finding.pieces = self.harness.pieces(&finding.minimal.case.a)?;
        let path = self.save(finding, folder)?;
        let tools: Option<Vec<&Path>> = self.shared.builds.iter().map(|build| build.stock_tool()).collect();
        if let Some(tools) = tools.filter(|_| finding.minimal.comparison.verdict != Verdict::Hang) {
            self.doing("running the stock tool");
            let output = run_script(&path.join("repro.sh"), &tools, time, self.harness.setup())?;
            folder.save(finding, self.harness.setup(), Some(&output))?;
        }
        Ok(())
    }

    /// Keeps the smaller of this finding and any other with its cause.
    fn file(&mut self, finding: Finding, mut folder: Folder, aliases: &[Symptom]) -> Result<()> {
        let Some(path) = folder.path().map(Path::to_owned) else { return Ok(()) };
        let mut causes = self.shared.causes();
        // What the user asked to have shrunk is kept, whatever else is known.
        let other = causes.duplicate_of(&finding).filter(|_| !aliases.is_empty());
        let is_better = |other: &Cause| {
            other.finding.fully_shrunk && Size::of(&other.finding.minimal.case) <= Size::of(&finding.minimal.case)
        };
        if let Some(better) = other.clone().filter(is_better) {
            if causes.all().iter().all(|cause| cause.path != path) {
                folder.discard()?;
            }
            causes.meet(&better.path, aliases);
            self.events.tell(Event::Repeated { path: better.path, finding: better.finding });
            return Ok(());
        }
        let replaces = other.map(|other| other.path).filter(|other| *other != path);
        replaces.as_ref().map(|larger| self.shared.options.findings.remove(larger)).transpose()?;
        causes.insert(path.clone(), finding.clone(), replaces.as_ref(), aliases);
        self.events.tell(Event::Found { path, finding: Box::new(finding), replaces });
        Ok(())
    }

    fn folder(&self, path: Option<PathBuf>) -> Folder<'a> {
        let others = self.shared.causes().all().into_iter().map(|cause| cause.path).collect();
        Folder::new(&self.shared.options.findings, path, others)
    }

    /// Puts back what a stored file isn't trusted with.
    fn as_typed(&self, finding: &Finding) -> Finding {
        let mut finding = finding.clone();
        for Evidence { case, .. } in finding.evidence_mut() {
            for (run, typed) in [&mut case.a, &mut case.b].into_iter().zip(&self.shared.options.sides) {
                (run.side.build, run.side.unknown) = (typed.build.clone(), typed.unknown.clone());
            }
        }
        finding
    }
}

/// Confirms, shrinks and saves one case that the user gave.
pub fn given(
    builds: [Arc<Build>; 2],
    hit: Hit,
    options: &TriageOptions,
    start: Instant,
    observe: &mut dyn FnMut(Option<Event>),
) -> Result<()> {
    let shared = Shared::new(builds, options, start);
    let work = |job: u32, events: &Events| {
        let mut triage = Triage { job, shared: &shared, harness: &mut Harness::new(shared.builds.clone()), events };
        triage.begin(hit.clone(), &[])?.map_or(Ok(()), |cause| triage.finish(cause))
    };
    shared.run_jobs(1, work, observe)
}
