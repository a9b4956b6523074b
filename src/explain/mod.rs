//! What a fault needs, where it starts, and which side has it. docs/explaining.md describes each part.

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
pub use bisect::{Bisection, State};
use probe::Probe;
pub use reference::reference;

/// Runs in which a flaky fault may show itself, where nothing is known of its rate.
const MAX_FIRST_RUNS: u32 = 8;
const MAX_TRACE_TIME: Duration = Duration::from_secs(60);

/// Starts nothing after the deadline, and returns what it has by then.
pub fn explain(harness: &mut Harness, evidence: &Evidence, deadline: Deadline) -> Result<Explanation> {
    let mut explanation = Explanation::default();
    let mut probe = Probe::new(harness, evidence, deadline);
    if !probe.calibrate()? {
        return Ok(explanation);
    }
    let [first, later] = flips::plan(&probe)?;
    explanation.flips = flips::run(&mut probe, first)?;
    explanation.trace = tracing::trace(&mut probe)?;
    explanation.odd_one_out = reference::odd_one_out(&mut probe)?;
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
