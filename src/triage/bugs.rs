//! The bugs that a campaign knows of, so that each is shrunk once and saved once.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::TriageOptions;
use crate::case::Relation;
use crate::result::{BuildInfo, Finding, Match, Signature, Status};

/// A finding, as a campaign reports it.
#[derive(Clone)]
pub struct Listed {
    pub path: PathBuf,
    pub finding: Arc<Finding>,
    pub status: Status,
}

#[derive(Clone)]
pub struct Bug {
    pub path: PathBuf,
    /// Only an outline, unless this run saved it.
    pub finding: Arc<Finding>,
    pub signature: Signature,
    /// `None` for a finding of an earlier run, until this one meets it.
    pub status: Option<Status>,
    /// Whether `--known` names it.
    pub is_accepted: bool,
    /// Unshrunk hits that looked different, and shrank to this.
    pub aliases: Vec<(Relation, Signature)>,
}

impl Bug {
    pub fn new(path: PathBuf, finding: Finding, status: Option<Status>) -> Bug {
        let signature = finding.signature();
        Bug { path, finding: Arc::new(finding), signature, status, is_accepted: false, aliases: Vec::new() }
    }

    /// Whether it can stand for a hit on these builds. An accepted bug does so on any.
    pub fn is_on(&self, builds: &[BuildInfo; 2]) -> bool {
        let is_same = |(one, other): (&BuildInfo, &BuildInfo)| one.engine == other.engine && one.sha256 == other.sha256;
        self.is_accepted || self.finding.builds.iter().zip(builds).all(is_same)
    }
}

pub struct Bugs {
    all: Vec<Bug>,
    /// The signatures of the hits that jobs are confirming now.
    claimed: BTreeSet<(Status, String)>,
    max_findings: usize,
}

impl Bugs {
    /// Starts with `--known`, and with what earlier runs left in the output folder.
    pub fn new(options: &TriageOptions) -> Bugs {
        let accepted = options.known.iter().cloned();
        let accepted =
            accepted.map(|(path, finding)| Bug { is_accepted: true, ..Bug::new(path, finding, Some(Status::Known)) });
        let earlier = options.findings.outlines().into_iter().map(|(path, finding)| Bug::new(path, finding, None));
        Bugs { all: accepted.chain(earlier).collect(), claimed: BTreeSet::new(), max_findings: options.max_findings }
    }

    pub fn all(&self) -> Vec<Bug> {
        self.all.clone()
    }

    fn new_findings(&self) -> usize {
        self.all.iter().filter(|bug| bug.status == Some(Status::New)).count()
    }

    pub fn is_full(&self) -> bool {
        self.new_findings() >= self.max_findings
    }

    /// Whether the caller should look into this: no other job is, and there is room for what comes of it.
    pub fn claim(&mut self, signature: &Signature, likely: Status) -> bool {
        let taken = self.new_findings() + self.claimed.iter().filter(|(status, _)| *status == Status::New).count();
        (likely != Status::New || taken < self.max_findings) && self.claimed.insert((likely, signature.to_string()))
    }

    pub fn release(&mut self, signature: &Signature, likely: Status) {
        self.claimed.remove(&(likely, signature.to_string()));
    }

    pub fn forget(&mut self, path: &Path) {
        self.all.retain(|bug| bug.is_accepted || bug.path != path);
    }

    /// Notes that this run has met a bug, which keeps the status that it has.
    pub fn meet(&mut self, bug: &Bug, status: Status, aliases: &[(Relation, Signature)]) -> Listed {
        let mut listed = Listed { path: bug.path.clone(), finding: bug.finding.clone(), status };
        if let Some(bug) = self.all.iter_mut().find(|each| each.path == bug.path) {
            listed.status = *bug.status.get_or_insert(status);
            bug.aliases.extend_from_slice(aliases);
        }
        listed
    }

    /// Another bug that a new finding is of, and that says at least as much.
    pub fn duplicate_of(&self, new: &Bug, at_least: Match) -> Option<Bug> {
        let is_same = |bug: &&Bug| {
            let needed = if bug.signature.is_exact && (new.signature.is_exact || !bug.is_accepted) {
                at_least
            } else {
                Match::Certain
            };
            // What the base is known to share can't stand for what it lacks.
            (bug.is_accepted || bug.status.is_none_or(|status| status == Status::New))
                && bug.is_on(&new.finding.builds)
                && bug.signature.compare(&new.signature) >= needed
        };
        self.all.iter().find(is_same).cloned()
    }

    pub fn insert(&mut self, bug: Bug) {
        self.forget(&bug.path);
        self.all.push(bug);
    }
}
