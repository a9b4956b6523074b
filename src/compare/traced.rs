//! Runs under llama.cpp's evaluation callback.

use super::{Harness, Kept, Which};
use crate::case::{Case, Run};
use crate::error::Result;
use crate::result::{Difference, Graph, KeptRows, Stop};
use crate::target::RunOptions;

pub struct TracedRuns {
    pub graphs: [Graph; 2],
    /// Of the logits that the traced runs gave.
    pub difference: Difference,
    pub all_finite: bool,
}

impl Harness {
    /// `None` where an engine can't trace, or a side fails.
    pub fn run_traced(&mut self, case: &Case) -> Result<Option<TracedRuns>> {
        // A route and its reference do the same work only after its last cache call.
        let from = case.a.route.rejoins_at().max(case.b.route.rejoins_at());
        let Some((a, graph_a)) = self.trace_one(Which::A, &case.a, from)? else { return Ok(None) };
        let Some((b, graph_b)) = self.trace_one(Which::B, &case.b, from)? else { return Ok(None) };
        let all_finite = a.scores.rows.iter().chain(&b.scores.rows).all(|row| row.finite);
        Ok(Some(TracedRuns { graphs: [graph_a, graph_b], difference: self.difference(&a, &b)?, all_finite }))
    }

    fn trace_one(&mut self, which: Which, run: &Run, from: u32) -> Result<Option<(Kept, Graph)>> {
        let options = RunOptions::fresh(KeptRows::Spread);
        let traced = Stop::settle(self.engine_for(which, run).and_then(|engine| engine.trace(run, &options, from)))?
            .ok()
            .flatten();
        Ok(traced.map(|(scores, graph)| (Kept { scores, keep: options.keep }, graph)))
    }
}
