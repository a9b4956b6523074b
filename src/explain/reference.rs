//! Which side is the odd one out, against the plainest way to run its text on a CPU.

use super::probe::Probe;
use crate::case::{Case, Draw, Expect, Knob, Knobs, Relation, Run, Side, cost};
use crate::compare::{Harness, Mode, Which};
use crate::error::Result;
use crate::result::{Comparison, Verdict};

const REFERENCE: &str = "a plain CPU reference (one thread, -fa off, F32 cache, no devices)";

/// Whether each side departs from one reference.
type Departures = [bool; 2];

pub fn odd_one_out(probe: &mut Probe) -> Result<(Option<String>, Option<Departures>)> {
    let comparison = &probe.evidence.comparison;
    match comparison.verdict {
        Verdict::Wrong => by_logits(probe),
        // Either side may differ from a reference by rounding, and tokens don't depend on how a model is run.
        Verdict::Rounding | Verdict::Tokens => Ok((None, None)),
        _ => Ok((by_failure(probe)?, None)),
    }
}

/// The plainest way to run the text on a CPU. It keeps only what changes the right answer.
pub fn reference(run: &Run, ubatch: u32) -> Run {
    let mut knobs = Knobs::default();
    for (knob, value) in run.side.knobs.iter() {
        let defines_answer = knob.spec().draw == Draw::Never && !knob.is_switch();
        if defines_answer || knob.presents_devices() || matches!(knob, Knob::Chunk | Knob::Chunks) {
            knobs.set(knob, value);
        }
    }
    let knobs = knobs.with(Knob::Batch, run.batching().chunk).with(Knob::Ubatch, ubatch).with(Knob::Threads, 1);
    let knobs = knobs.with(Knob::FlashAttention, "off").with(Knob::Devices, "none");
    let knobs = knobs.with(Knob::CacheK, "f32").with(Knob::CacheV, "f32");
    Run::new(run.model.clone(), Side { knobs, ..run.side.clone() }, run.text.clone())
}

/// Compares one side with the reference on its own build, as often as a flaky fault needs. `None` without the time.
fn against_reference(probe: &mut Probe, side: usize, ubatch: u32) -> Result<Option<Comparison>> {
    let (case, comparison) = (&probe.evidence.case, &probe.evidence.comparison);
    let run = [&case.a, &case.b][side];
    let against = Case { a: reference(run, ubatch), b: run.clone(), relation: Relation::Given, expect: Expect::Close };
    let chunks = comparison.a.summary.chunks.len().max(comparison.b.summary.chunks.len()).max(1);
    if cost::seconds(&against.a, &probe.harness.facts(&run.model)?, chunks) > probe.time_left().as_secs_f64() {
        return Ok(None);
    }
    let mut own_harness = None;
    if !probe.one_build() {
        // Four copies of a large model wouldn't fit.
        probe.harness.restart();
        let build = &probe.harness.builds()[side];
        own_harness = Some(Harness::new([build.clone(), build.clone()]));
    }
    let mut last = None;
    for _ in 0..if probe.is_flaky() { probe.repeats() } else { 1 } {
        if !probe.prepare() {
            return Ok(None);
        }
        let comparison =
            last.insert(own_harness.as_mut().unwrap_or(probe.harness).compare(&against, Mode::FreshContext)?);
        if comparison.verdict > Verdict::Rounding {
            break;
        }
    }
    Ok(last.filter(|comparison| comparison.verdict != Verdict::Skipped))
}

fn by_failure(probe: &mut Probe) -> Result<Option<String>> {
    let comparison = &probe.evidence.comparison;
    let fails = [&comparison.a, &comparison.b].map(|side| side.is_faulty());
    let Some(side) = fails.iter().position(|fails| *fails) else { return Ok(None) };
    let run = reference([&probe.evidence.case.a, &probe.evidence.case.b][side], 1);
    let seconds = cost::seconds(&run, &probe.harness.facts(&run.model)?, run.batching().chunks.unwrap_or(1) as usize);
    if seconds > probe.time_left().as_secs_f64() || !probe.prepare() {
        return Ok(None);
    }
    let outcome = match probe.harness.run([Which::A, Which::B][side], &run)? {
        Ok(scores) if scores.rows.iter().all(|row| row.finite) => "runs",
        Err(failure) if Verdict::of_failure(&failure) == Verdict::Skipped => return Ok(None),
        _ => "fails too",
    };
    let name = ["A", "B"][side];
    let who = if fails == [true, true] { "Both sides fail".into() } else { format!("Only side {name} fails") };
    Ok(Some(format!("{who}. On side {name}'s build, {REFERENCE} {outcome} at -ub 1.")))
}

fn departures(probe: &mut Probe, ubatch: u32) -> Result<Option<Departures>> {
    let mut departs = [false; 2];
    for (side, departs) in departs.iter_mut().enumerate() {
        match against_reference(probe, side, ubatch)? {
            Some(comparison) if !comparison.a.is_faulty() => {
                *departs = comparison.verdict > Verdict::Rounding;
            }
            _ => return Ok(None),
        }
    }
    Ok(Some(departs))
}

/// Sizes of ubatch can agree bit for bit and all be wrong, so token by token is the reference that counts.
fn by_logits(probe: &mut Probe) -> Result<(Option<String>, Option<Departures>)> {
    let chunk = probe.evidence.case.chunk_tokens();
    let (single, whole) = (departures(probe, 1)?, departures(probe, chunk)?);
    let found = [(1, single), (chunk, whole)].into_iter().filter_map(|(ubatch, found)| Some((ubatch, found?)));
    Ok((sentence(&found.collect::<Vec<_>>(), probe.one_build()), single.or(whole)))
}

fn sentence(found: &[(u32, Departures)], one_build: bool) -> Option<String> {
    let who = |departs: Departures| match departs {
        [true, true] => "Both sides depart",
        [true, false] => "Only side A departs",
        [false, true] => "Only side B departs",
        [false, false] => "Neither side departs",
    };
    let &(ubatch, first) = found.first()?;
    let whose = if one_build { "" } else { " on its own build" };
    let fact = format!("{} from {REFERENCE}{whose}", who(first));
    let conclusion = match (first, one_build) {
        ([true, false], _) => ": side A is the odd one out",
        ([false, true], _) => ": side B is the odd one out",
        ([false, false], false) => ": each build agrees with itself, so this can't tell which is right",
        _ => "",
    };
    Some(match found.get(1) {
        Some(&(other, second)) if second != first => {
            format!(
                "{fact} at -ub {ubatch}. {} from it at -ub {other}, so it depends on the ubatch itself.",
                who(second)
            )
        }
        Some((other, _)) => format!("{fact} at -ub {ubatch} or {other}{conclusion}."),
        None => format!("{fact} at -ub {ubatch}{conclusion}."),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_side_is_called_odd_only_where_the_references_agree() {
        let says = |second| sentence(&[(1, [false, true]), (64, second)], true).unwrap();
        assert!(says([false, true]).ends_with("side B is the odd one out."));
        assert!(!says([true, false]).contains("odd one out"));
    }

    #[test]
    fn two_builds_that_each_agree_with_themselves_get_no_blame() {
        assert!(sentence(&[(1, [false, false])], false).unwrap().contains("can't tell which is right"));
    }
}
