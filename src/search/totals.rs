//! The running totals of a campaign.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::result::Finding;
use crate::triage::Event;

/// Reasons hold numbers, so there is no end to them.
const MAX_REASONS: usize = 20;

/// Comparisons by name, where a zero means that something was on offer and never ran.
pub type Counts = BTreeMap<String, u64>;

#[derive(Default)]
pub struct Totals {
    pub comparisons: u64,
    pub verdicts: Counts,
    pub relations: Counts,
    pub families: Counts,
    pub weights: Counts,
    pub lengths: Counts,
    pub skipped: Counts,
    pub dropped: u64,
    /// Families that each build doesn't load.
    pub unloadable: BTreeMap<String, BTreeSet<String>>,
    /// Those saved by this run, and those of earlier runs that it met again.
    pub findings: Vec<(PathBuf, Arc<Finding>)>,
    pub repeats: u64,
    pub unconfirmed: u64,
    pub busy: BTreeMap<u32, String>,
    pub searching: Duration,
    pub decoding: Duration,
    pub decoding_for_findings: Duration,
}

impl Totals {
    pub fn add(&mut self, event: Event) {
        let count = |counts: &mut Counts, name: &str| *counts.entry(name.to_owned()).or_default() += 1;
        match event {
            Event::Compared(record) => {
                self.comparisons += 1;
                count(&mut self.verdicts, record.verdict.name());
                count(&mut self.relations, record.relation.name());
                count(&mut self.families, &record.family);
                count(&mut self.weights, &record.weights);
                count(&mut self.lengths, record.length);
            }
            Event::Skipped(reason) => {
                let fits = self.skipped.len() < MAX_REASONS || self.skipped.contains_key(&reason);
                count(&mut self.skipped, if fits { &reason } else { "other reasons" });
            }
            Event::Dropped => self.dropped += 1,
            Event::Unloadable { family, build } => drop(self.unloadable.entry(build).or_default().insert(family)),
            Event::Busy { job, with: Some(task) } => drop(self.busy.insert(job, task)),
            Event::Busy { job, with: None } => drop(self.busy.remove(&job)),
            Event::Found { path, finding, replaces } => {
                self.findings.retain(|(known, _)| *known != path && Some(known) != replaces.as_ref());
                self.findings.push((path, finding.into()));
            }
            Event::Repeated { path, finding } => {
                self.repeats += 1;
                if !self.has(&path) {
                    self.findings.push((path, finding));
                }
            }
            Event::DecodedForFinding(time) => self.decoding_for_findings += time,
            Event::Minimal => {}
            Event::Postponed { path, finding } => self.findings.push((path, finding)),
            Event::Withdrawn(path) => self.findings.retain(|(known, _)| *known != path),
            Event::Unconfirmed(_) => self.unconfirmed += 1,
            Event::Timed { searching, decoding } => {
                self.searching += searching;
                self.decoding += decoding;
            }
        }
    }

    pub fn has(&self, path: &PathBuf) -> bool {
        self.findings.iter().any(|(known, _)| known == path)
    }
}
