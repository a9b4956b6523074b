//! Runs a case under the evaluation callback until its fault shows, and reads the two graphs.

use super::culprit::{self, Measure};
use super::probe::Probe;
use crate::case::{Case, Expect, Knob, Relation};
use crate::compare::{Mode, TracedRuns};
use crate::error::Result;
use crate::result::Trace;
use crate::result::{Comparison, Noise, Precision, Verdict};

/// A fault that tracing seems to hide gets at least this many runs, since its rate may be unknown.
const MIN_RUNS: u32 = 4;

pub fn trace(probe: &mut Probe) -> Result<Option<Trace>> {
    let (case, comparison) = (&probe.evidence.case, &probe.evidence.comparison);
    if !matches!(comparison.verdict, Verdict::Rounding | Verdict::Wrong | Verdict::NonFinite) {
        return Ok(None);
    }
    let [a, b] = [&case.a.route, &case.b.route];
    let are_routes_alike = a == b || (a.shares_calls() == b.shares_calls() && !b.is_free_form());
    if case.a.text == case.b.text && are_routes_alike {
        return trace_case(probe, case, comparison);
    }
    // The sides decode different tokens, so all their tensors differ. With one token a ubatch, no token can see a
    // later one or another sequence's, and a side that leaks differs from itself.
    for (name, run) in [("B", &case.b), ("A", &case.a)] {
        if !probe.one_build() || !probe.prepare() {
            break;
        }
        let mut alone = run.clone();
        alone.side.knobs.set(Knob::Ubatch, 1);
        let stand_in = Case { a: alone, b: run.clone(), relation: Relation::Given, expect: Expect::Close };
        let comparison = probe.harness.compare(&stand_in, Mode::FreshContext)?;
        if matches!(comparison.verdict, Verdict::Wrong | Verdict::NonFinite) {
            let said = format!("The sides decode different tokens, so side {name} was traced against itself at -ub 1.");
            return Ok(trace_case(probe, &stand_in, &comparison)?.map(|trace| Trace {
                remark: Some(trace.remark.as_ref().map_or(said.clone(), |more| format!("{said} {more}"))),
                ..trace
            }));
        }
    }
    Ok(None)
}

fn trace_case(probe: &mut Probe, case: &Case, untraced: &Comparison) -> Result<Option<Trace>> {
    let precision = untraced.noise.as_ref().map_or(Precision::QuantizedWeights, |noise| noise.precision);
    for _ in 0..probe.repeats().max(MIN_RUNS) {
        if !probe.prepare() {
            return Ok(None);
        }
        let Some(traced) = probe.harness.run_traced(case)? else { return Ok(None) };
        if shows_fault(&traced, untraced) {
            let measure = match untraced.verdict {
                Verdict::Rounding => Measure::Bits,
                _ => Measure::beyond(precision, traced.difference.mean_kl),
            };
            return Ok(Some(culprit::find(&traced.graphs, measure)));
        }
    }
    Ok(Some(Trace { vanished: true, culprit: None, by_layer: Vec::new(), remark: None }))
}

fn shows_fault(traced: &TracedRuns, untraced: &Comparison) -> bool {
    let is_above_noise = |noise: &Noise| noise.excess(traced.difference.level()) > 1.0;
    !traced.all_finite
        || match untraced.verdict {
            Verdict::Rounding => traced.difference.differing > 0,
            _ => untraced.noise.as_ref().is_some_and(is_above_noise),
        }
}
