//! What a fault needs, where it starts, and which side has it. docs/explaining.md describes each part.

mod audit;
mod bisect;
mod culprit;
mod edges;
mod flips;
mod pairing;
mod probe;
mod reference;
mod tracing;

use std::time::Duration;

use crate::case::Case;
use crate::compare::{Harness, Mode};
use crate::error::Result;
use crate::result::{Evidence, Explanation, Rate, Trace};
use crate::sys::Deadline;
pub use audit::operation;
pub use bisect::{Bisection, State};
use probe::Probe;
pub use reference::reference;

/// Runs in which a flaky fault may show itself, where nothing is known of its rate.
const MAX_FIRST_RUNS: u32 = 8;
const MAX_TRACE_TIME: Duration = Duration::from_secs(60);

/// Starts nothing after the deadline, and returns what it has by then.
pub fn explain(harness: &mut Harness, evidence: &Evidence, deadline: Deadline) -> Result<Explanation> {
    let mut explanation = Explanation { operation: operation(harness, evidence)?, ..Explanation::default() };
    let mut probe = Probe::new(harness, evidence, deadline.clone());
    if !probe.calibrate()? {
        return Ok(explanation);
    }
    let [first, later] = flips::plan(&probe)?;
    explanation.flips = flips::run(&mut probe, first)?;
    // A wrong node says where the fault is, and needs no second side.
    if evidence.comparison.wrong_node().is_none() {
        explanation.trace = tracing::trace(&mut probe)?;
        let (by_reference, departs) = reference::odd_one_out(&mut probe)?;
        explanation.departs = departs;
        let (by_audit, operation) =
            deadline.enforce(|| audit::wrong_side(probe.harness, evidence))?.unwrap_or_default();
        explanation.odd_one_out =
            by_audit.into_iter().chain(by_reference).reduce(|one, other| format!("{one} {other}"));
        explanation.operation = operation;
    }
    explanation.edges = edges::find(&mut probe)?;
    explanation.flips.extend(flips::run(&mut probe, later)?);
    Ok(explanation)
}

/// `None` where an engine can't trace, a side fails, or the case shows no fault even untraced.
pub fn trace(harness: &mut Harness, case: &Case) -> Result<Option<Trace>> {
    let deadline = harness.clock().after(MAX_TRACE_TIME);
    for runs in 1..=MAX_FIRST_RUNS {
        if !harness.builds().iter().all(|build| build.capabilities().tracing) || deadline.has_passed() {
            break;
        }
        let comparison = harness.compare(case, Mode::FreshContext)?;
        if comparison.is_finding(case) {
            let evidence = Evidence { case: case.clone(), comparison, rate: Rate { hits: 1, runs } };
            return tracing::trace(&mut Probe::new(harness, &evidence, deadline));
        }
    }
    Ok(None)
}
