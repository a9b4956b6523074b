//! Whether a build can run a model at all, which tells a broken build from a case that asks too much.

use super::{Harness, Which, side_result};
use crate::case::{Case, Knob, Knobs, Model, Run, Side, Text};
use crate::error::Result;
use crate::result::{Comparison, Failure, FailureKind, KeptRows, SideResult, Stage, Verdict};
use crate::target::RunOptions;

/// One short chunk in one ubatch, on one CPU thread.
fn plainest(model: &Model, side: &Side) -> Run {
    let sizes = [(Knob::Chunk, 16), (Knob::Batch, 16), (Knob::Chunks, 1), (Knob::Threads, 1)];
    let knobs = sizes.into_iter().fold(Knobs::default(), |knobs, (knob, value)| knobs.with(knob, value));
    let mut knobs = knobs.with(Knob::FlashAttention, "off").with(Knob::Devices, "none");
    // This is part of what the model is.
    knobs.put(Knob::OverrideKv, side.knobs.get(Knob::OverrideKv));
    let side = Side { knobs, variables: side.variables.clone(), ..Side::default() };
    Run::new(model.clone(), side, Text::from("a b c d e f g h i j k l m n o p q r s t u v w x y z 1 2 3 4 5 6 7 8 9"))
}

impl Harness {
    /// What the model gives on a short plain text, in the plainest configuration of that side.
    pub fn plain_run(&mut self, which: Which, model: &Model, side: &Side) -> Result<SideResult> {
        let key = (which as usize, model.clone());
        if let Some(result) = self.plain_runs.get(&key) {
            return Ok(result.clone());
        }
        let options = RunOptions::fresh(KeptRows::Nothing);
        let result = side_result(&self.run_keeping(which, &plainest(model, side), options)?);
        Ok(self.plain_runs.get_or_insert(key, || result).clone())
    }

    /// Whether a side that failed in the comparison fails on a plain text too.
    pub fn fails_on_plain_text(&mut self, case: &Case, comparison: &Comparison) -> Result<bool> {
        let (which, run) = if comparison.a.is_faulty() { (Which::A, &case.a) } else { (Which::B, &case.b) };
        Ok(comparison.verdict > Verdict::Wrong && self.plain_run(which, &run.model, &run.side)?.is_faulty())
    }

    /// Whether a learned model fails in the plainest run, which may be the fault of the shape that we drew. Another
    /// build that runs it proves that it is sound, unless the one that failed is only too old to load it.
    pub fn is_unfit(&mut self, case: &Case, comparison: &Comparison) -> Result<bool> {
        if case.recipe().is_none_or(|recipe| recipe.blueprint.is_none())
            || !self.fails_on_plain_text(case, comparison)?
        {
            return Ok(false);
        }
        let is_refused = |it: &Failure| (it.stage, it.kind) == (Stage::Load, FailureKind::Refused);
        let (a, b) = (&comparison.a, &comparison.b);
        let is_too_old = !a.is_faulty() && b.failure.as_ref().is_some_and(is_refused);
        let (other, run) = if a.is_faulty() { (Which::B, &case.b) } else { (Which::A, &case.a) };
        Ok(is_too_old || self.plain_run(other, &run.model, &run.side)?.is_faulty())
    }

    /// Whether the comparison shows a fault of llama.cpp's.
    pub fn is_finding(&mut self, case: &Case, comparison: &Comparison) -> Result<bool> {
        let failure = comparison.failure();
        Ok(match case.recipe() {
            _ if !comparison.verdict.breaks(case.expect) => false,
            _ if comparison.shared && failure.is_some_and(|failure| failure.is_lack_of_support()) => false,
            Some(_) if self.is_unfit(case, comparison)? => false,
            // Such a model is made to overflow, and some of its kind do so on any backend.
            Some(recipe) if recipe.large_activations && comparison.verdict == Verdict::NonFinite => {
                comparison.is_finding(case) && !self.fails_on_plain_text(case, comparison)?
            }
            _ if comparison.is_finding(case) => true,
            // A failure that two given sides share is no difference, but a build that can't run at all is broken. Only
            // a user's own file may deserve an error or NaN.
            None if failure.is_none_or(|failure| failure.kind == FailureKind::Refused) => false,
            _ => self.fails_on_plain_text(case, comparison)?,
        })
    }
}
