//! The running totals of a campaign.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use crate::generate::Stretch;
use crate::learn::LeftOut;
use crate::result::{Rate, Status};
use crate::triage::{Doubt, Event, Listed};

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
    pub stretches: Counts,
    /// The cases that put pressure on races, and their chunks.
    pub races: Rate,
    pub raced_chunks: usize,
    pub skipped: Counts,
    pub dropped: u64,
    /// Families that each build doesn't load.
    pub unloadable: BTreeMap<String, BTreeSet<String>>,
    pub learned: BTreeSet<String>,
    /// Architectures that no model can be made of.
    pub left_out: BTreeMap<String, LeftOut>,
    pub learning: Duration,
    /// Those saved by this run, and those of earlier runs that it met again.
    pub findings: Vec<Listed>,
    pub repeats: u64,
    pub unconfirmed: u64,
    /// Those of the unconfirmed hits that may be new, and that there was no time to try again.
    pub untried: u64,
    pub not_shown_again: u64,
    /// Comparisons in which both sides gave logits.
    pub with_logits: u64,
    /// Graph nodes that audits checked, and those that they couldn't.
    pub checked_nodes: u64,
    pub unchecked_nodes: u64,
    pub checked_ops: BTreeSet<String>,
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
                self.with_logits += u64::from(record.kl.is_some());
                self.checked_nodes += record.audits.iter().map(|audit| audit.checked).sum::<u64>();
                self.unchecked_nodes += record.audits.iter().map(|audit| audit.unchecked).sum::<u64>();
                self.checked_ops.extend(record.audits.iter().flat_map(|audit| audit.ops.iter().cloned()));
                count(&mut self.verdicts, record.verdict.name());
                count(&mut self.relations, record.relation.name());
                count(&mut self.families, &record.family);
                count(&mut self.weights, &record.weights);
                count(&mut self.lengths, record.length);
                record.stretch.inspect(|stretch| count(&mut self.stretches, stretch));
                if record.stretch == Some(Stretch::Races.name()) {
                    self.races.record(record.verdict.breaks(record.expect));
                    self.raced_chunks += record.chunks;
                }
            }
            Event::Skipped(reason) => {
                let fits = self.skipped.len() < MAX_REASONS || self.skipped.contains_key(&reason);
                count(&mut self.skipped, if fits { &reason } else { "other reasons" });
            }
            Event::OnOffer(family) => drop(self.learned.insert(family)),
            Event::LeftOut { architecture, cause } => drop(self.left_out.insert(architecture, cause)),
            Event::Learned(time) => self.learning += time,
            Event::Dropped => self.dropped += 1,
            Event::Unloadable { family, build } => drop(self.unloadable.entry(build).or_default().insert(family)),
            Event::Busy { job, with: Some(task) } => drop(self.busy.insert(job, task)),
            Event::Busy { job, with: None } => drop(self.busy.remove(&job)),
            Event::Found(listed) | Event::Postponed(listed) => {
                self.findings.retain(|known| known.path != listed.path);
                self.findings.push(listed);
            }
            Event::Repeated(listed) => {
                self.repeats += 1;
                if !self.has(&listed.path) {
                    self.findings.push(listed);
                }
            }
            Event::DecodedForFinding(time) => self.decoding_for_findings += time,
            Event::Minimal => {}
            Event::Withdrawn(path) => self.findings.retain(|known| known.path != path),
            Event::Unconfirmed { doubt, .. } => {
                self.unconfirmed += 1;
                self.untried += u64::from(doubt == Doubt::CutOff);
                self.not_shown_again += u64::from(doubt == Doubt::NotShownAgain);
            }
            Event::Timed { searching, decoding } => {
                self.searching += searching;
                self.decoding += decoding;
            }
        }
    }

    pub fn has(&self, path: &Path) -> bool {
        self.findings.iter().any(|known| known.path == path)
    }

    pub fn count(&self, status: Status) -> usize {
        self.findings.iter().filter(|listed| listed.status == status).count()
    }

    /// New findings first, and of those the ones that nobody would notice.
    pub fn rank_findings(&mut self) {
        self.findings.sort_by_key(|it| (it.status, it.finding.minimal.comparison.verdict.rank(), it.path.clone()));
    }
}
