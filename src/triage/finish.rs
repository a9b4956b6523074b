//! The second half of triage, for a new finding that is saved already: shrink, explain and file it.

use std::path::Path;

use super::bugs::{Bug, Listed};
use super::folder::Folder;
use super::{Event, LEAST_EXPLAIN_TIME, Triage, UNSETTLED, Unshrunk, shrink};
use crate::case::Relation;
use crate::error::{IoContext, Result};
use crate::explain;
use crate::result::{Finding, Match, Signature, Status, Verdict};
use crate::target::{Timeout, run_script};

impl Triage<'_> {
    /// Shrinks, explains and files a finding.
    pub fn finish(&mut self, mut unshrunk: Unshrunk) -> Result<()> {
        self.switch_to(&unshrunk.builds)?;
        let twins = tempfile::tempdir().cannot("make a folder in", std::env::temp_dir())?;
        let (finding, mut folder) = (&mut unshrunk.finding, self.folder(Some(unshrunk.path.clone())));
        // It was confirmed once, and a rare fault's misses don't undo that.
        let is_shown = self.shrink(finding, &mut folder, twins.path());
        let (settled, mut successor) = (self.settled, None);
        let done = is_shown.and_then(|is_shown| {
            if is_shown
                && !unshrunk.is_resumed
                && let Some(hit) = self.blame_smallest(finding)?
            {
                successor = self.hit(hit)?;
                self.switch_to(&unshrunk.builds)?;
            }
            match self.settled > settled {
                // The build that is wrong has a finding of its own now.
                true => folder.discard(),
                false if is_shown => self.explain(finding, &mut folder),
                false => Ok(()),
            }
        });
        self.file(unshrunk, folder).and(done)?;
        successor.map_or(Ok(()), |unshrunk| self.finish(unshrunk))
    }

    fn explain(&mut self, finding: &mut Finding, folder: &mut Folder) -> Result<()> {
        self.doing("explaining");
        let time = self.shared.options.shrink_time.max(LEAST_EXPLAIN_TIME);
        self.harness.set_timeout(shrink::timeout_for(&finding.minimal.comparison));
        let first_trace = finding.explanation.trace.take().filter(|_| !finding.fully_shrunk);
        let explained = explain::explain(&mut self.harness, &finding.minimal, self.shared.allow(time))?;
        let first_operation = std::mem::replace(&mut finding.explanation, explained).operation;
        let explanation = &mut finding.explanation;
        explanation.operation = explanation.operation.take().or(first_operation);
        explanation.trace = explanation.trace.take().or(first_trace);
        let is_settled = finding.minimal.comparison.failure().is_some() || explanation.operation.is_some();
        if finding.two_builds && self.base.is_some() && !is_settled {
            explanation.odd_one_out = Some(UNSETTLED.into());
        }
        self.harness.set_timeout(Timeout::Full);
        finding.pieces = self.harness.pieces(&finding.minimal.case.a)?;
        let path = self.save(finding, folder)?;
        let tools: Option<Vec<&Path>> = self.harness.builds().iter().map(|build| build.stock_tool()).collect();
        let runs_script = finding.minimal.comparison.verdict != Verdict::Hang && !finding.is_of_windows();
        if let Some(tools) = tools.filter(|_| runs_script) {
            self.doing("running the stock tool");
            let output = run_script(&path.join("repro.sh"), &tools, time, self.harness.setup())?;
            folder.save(finding, self.harness.setup(), Some(&output))?;
        }
        Ok(())
    }

    /// Keeps the finding, unless shrinking has shown it to be a bug that has one. No other finding is ever removed.
    fn file(&mut self, Unshrunk { path, finding, alias, is_resumed, .. }: Unshrunk, mut folder: Folder) -> Result<()> {
        let mut bugs = self.shared.bugs();
        bugs.forget(&path);
        self.events.tell(Event::Withdrawn(path));
        let Some(path) = folder.path().map(Path::to_owned) else { return Ok(()) };
        let mut bug = Bug::new(path.clone(), finding, Some(Status::New));
        // What the user asked to have shrunk is kept, whatever else is known.
        let other = bugs
            .duplicate_of(&bug, if is_resumed { Match::Certain } else { Match::Likely })
            .filter(|_| alias.is_some());
        if let Some(other) = other {
            if other.path != path {
                folder.discard()?;
            }
            self.events.tell(Event::Repeated(bugs.meet(&other, Status::New, alias.as_slice())));
            return Ok(());
        }
        // A flaky fault, or one whose first hit looked different, would fail the test that tells a later hit for its own.
        let is_elusive = |(_, first): &(Relation, Signature)| {
            bug.finding.minimal.rate.is_flaky() || first.site != bug.signature.site
        };
        bug.aliases = Vec::from_iter(alias.filter(is_elusive));
        self.events.tell(Event::Found(Listed { path, finding: bug.finding.clone(), status: Status::New }));
        bugs.insert(bug);
        Ok(())
    }
}
