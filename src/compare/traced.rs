//! A case's two runs under llama.cpp's evaluation callback.

use super::{Harness, Kept, Which};
use crate::case::{Case, Run};
use crate::error::Result;
use crate::result::{Difference, Graph, Stop};
use crate::sys::interrupt;
use crate::target::RunOptions;
use crate::worker::{KeptRows, Slot};

pub struct TracedRuns {
    pub graphs: [Graph; 2],
    /// Of the logits that the traced runs gave.
    pub difference: Difference,
    pub all_finite: bool,
}

impl Harness {
    /// `None` where an engine can't trace, or a side fails.
    pub fn run_traced(&mut self, case: &Case) -> Result<Option<TracedRuns>> {
        let Some((a, graph_a)) = self.trace_one(Which::A, &case.a, Slot::A)? else { return Ok(None) };
        let Some((b, graph_b)) = self.trace_one(Which::B, &case.b, Slot::B)? else { return Ok(None) };
        let all_finite = a.scores.rows.iter().chain(&b.scores.rows).all(|row| row.finite);
        Ok(Some(TracedRuns { graphs: [graph_a, graph_b], difference: self.difference(&a, &b)?, all_finite }))
    }

    fn trace_one(&mut self, which: Which, run: &Run, slot: Slot) -> Result<Option<(Kept, Graph)>> {
        interrupt::check()?;
        self.make_room(which, run)?;
        let options = RunOptions { fresh_context: true, slot, keep: KeptRows::Spread };
        let traced = Stop::settle(self.engine(which).trace(run, &options))?.ok().flatten();
        Ok(traced.map(|(scores, graph)| (Kept { scores, slot, keep: options.keep }, graph)))
    }
}
