//! What a finding means for a pasted command: the flags to change.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::case::{Draw, Knob, Knobs, ParsedSide, Relation, Run, Side, quote};
use crate::result::{Finding, Flip, Status};
use crate::store::ZIP_FILE;
use crate::triage::Listed;

#[derive(Debug, Serialize)]
pub struct Advice {
    pub changes: Vec<Change>,
    /// Why there is none.
    pub remark: Option<String>,
    pub zip: String,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Change {
    pub flag: String,
    /// What the smallest case showed, in words.
    pub evidence: String,
}

impl Advice {
    /// From the worst new finding that the command can meet, or else the worst. `command` has its defaults spelled out.
    pub fn from(findings: &[Listed], command: &ParsedSide) -> Option<Advice> {
        let of = |Listed { path, finding, .. }: &Listed| {
            let zip = path.join(ZIP_FILE).to_string_lossy().into_owned();
            match changes(finding, command) {
                Ok(changes) => Advice { changes, remark: None, zip },
                Err(remark) => Advice { changes: Vec::new(), remark: Some(remark), zip },
            }
        };
        let all = findings.iter().filter(|listed| listed.status == Status::New).map(of);
        all.min_by_key(|advice| advice.changes.is_empty())
    }

    pub fn lines(&self) -> Vec<String> {
        let changes =
            self.changes.iter().map(|change| format!("flag to change: {} ({})", change.flag, change.evidence));
        let remark = self.remark.iter().map(|remark| format!("no flag to change: {remark}"));
        changes.chain(remark).chain([format!("attach to an issue: {}", quote(&self.zip))]).collect()
    }
}

fn setting(knob: Knob, value: Option<&str>) -> String {
    let words = Vec::from_iter(value.iter().flat_map(|value| Knobs::words(knob, value)).map(|word| quote(&word)));
    if words.is_empty() { format!("no {}", knob.spelling()) } else { words.join(" ") }
}

/// The run that goes wrong and the one that doesn't, where that is known.
fn faulty_and_healthy(finding: &Finding) -> Option<[&Run; 2]> {
    let (case, comparison) = (&finding.minimal.case, &finding.minimal.comparison);
    let fails = [&comparison.a, &comparison.b].map(|side| side.is_faulty() || side.wrong_node().is_some());
    match if fails.contains(&true) { fails } else { finding.explanation.departs? } {
        [true, false] => Some([&case.a, &case.b]),
        [false, true] => Some([&case.b, &case.a]),
        _ => None,
    }
}

/// The knob that a flip set, and its value.
fn turn_of(flip: &Flip) -> Option<(Knob, Option<String>)> {
    match flip.change.strip_prefix("without ") {
        Some(flag) => Knob::ALL
            .iter()
            .find(|knob| knob.spelling() == flag)
            .map(|knob| (*knob, knob.spec().default.map(String::from))),
        None => Side::parse(&flip.change).ok()?.side.knobs.iter().next().map(|(knob, it)| (knob, Some(it.into()))),
    }
}

fn changes(finding: &Finding, command: &ParsedSide) -> Result<Vec<Change>, String> {
    let (case, written) = (&finding.minimal.case, &command.side.knobs);
    let sides = faulty_and_healthy(finding);
    let faulty = sides.map_or(&case.b, |[faulty, _]| faulty);
    let is_chosen = |relation| command.routes.values().any(|relations| relations.contains(&relation));
    if let Some(liberty) = faulty.liberties().first() {
        return Err(format!("the fault needs {liberty}, which llama.cpp's own programs avoid"));
    }
    let relations = &faulty.route.kindred_relations() | &BTreeSet::from([case.relation]);
    if relations.contains(&Relation::Shift) && !is_chosen(Relation::Shift) {
        return Err("the fault needs a shift of the cache, as --context-shift and --cache-reuse make".into());
    }
    let needs_slots = faulty.route.sequences().unwrap_or(faulty.batching().busy_sequences()) > 1;
    if needs_slots && command.slots == Some(1) && case.relation != Relation::Restore {
        return Err("the fault needs several sequences, and the command has one".into());
    }
    // Each is a knob, with a value that shows the fault and one that doesn't.
    let mut turns: Vec<(Knob, Option<String>, Option<String>)> = Vec::new();
    let value = |run: &Run, knob| run.side.knobs.get(knob).map(String::from);
    let levelled = finding.explanation.flips.iter().filter(|it| it.sides != Flip::BOTH && it.fault_stays == Some(true));
    let harmless = Vec::from_iter(levelled.filter_map(turn_of).map(|(knob, _)| knob));
    let mut differences = case.a.side.knobs.differences(&case.b.side.knobs);
    differences.retain(|knob| !harmless.contains(knob));
    if let Some([faulty, healthy]) = sides {
        turns.extend(differences.iter().copied().map(|knob| (knob, value(faulty, knob), value(healthy, knob))));
    }
    let cures = finding.explanation.cures().into_iter().filter_map(turn_of);
    turns.extend(cures.map(|(knob, cure)| (knob, value(&case.a, knob), cure)));
    // A server can't turn special tokens off, and its `-b` says nothing of sequences.
    turns.retain(|(knob, ..)| {
        !(matches!(knob, Knob::ParseSpecial | Knob::Snapshots) || (*knob == Knob::Batch && needs_slots))
    });
    // The smallest case's sizes say little about those of a real prompt.
    let is_spared = |(knob, _, healthy): &&(Knob, _, Option<String>)| {
        knob.spec().draw != Draw::Batching && written.get(*knob) == healthy.as_deref()
    };
    if let Some((knob, faulty, _)) = turns.iter().find(is_spared) {
        return Err(format!("the fault needs {}, which the command doesn't have", setting(*knob, faulty.as_deref())));
    }
    // The command's own flags are the first to try.
    turns.sort_by_key(|(knob, ..)| !written.is_set(*knob));
    turns.dedup_by_key(|(knob, ..)| *knob);
    let mut changes = Vec::from_iter(turns.iter().map(|(knob, faulty, healthy)| {
        let [faulty, healthy] = [faulty, healthy].map(|value| setting(*knob, value.as_deref()));
        let evidence = format!("the smallest case goes wrong with {faulty}, and not with {healthy}");
        Change { flag: knob.spelling().into(), evidence }
    }));
    let choosers = command.routes.iter().filter_map(|(flag, chosen)| {
        let relation = chosen.iter().find(|relation| relations.contains(relation))?;
        Some(Change { flag: flag.clone(), evidence: format!("it leads to such calls: {}", relation.help()) })
    });
    changes.splice(0..0, choosers);
    let evidence = "the result depends on it, but nothing says which value is right";
    let unsettled = differences.iter().filter(|_| sides.is_none());
    changes.splice(0..0, unsettled.map(|knob| Change { flag: knob.spelling().into(), evidence: evidence.into() }));
    if needs_slots && case.relation != Relation::Restore && changes.iter().all(|change| change.flag != "-np") {
        changes.push(Change { flag: "-np".into(), evidence: "the smallest case has several sequences".into() });
    }
    if changes.is_empty() { Err("no one setting that was tried makes the fault go away".into()) } else { Ok(changes) }
}
