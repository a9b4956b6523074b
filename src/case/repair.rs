//! Makes a legal and complete route of any list of steps, so that drawing and shrinking may edit them freely.

use super::limits::MAX_STEPS;
use super::{Batching, Route, Sequences, Step};

/// To empty a sequence, to switch the mode, and to decode.
const CLOSING_STEPS: usize = 4;

impl Route {
    /// Illegal steps are cut down or else left out, and what has no logits yet is decoded at the end.
    pub fn repaired(&self, batching: Batching) -> Route {
        if self.fits(batching) {
            return self.clone();
        }
        if let Some(history) = &self.history {
            return Route::served(history.repaired(batching));
        }
        let (mut sequences, mut steps) = (Sequences::new(batching, true), Vec::new());
        for step in self.steps.iter().take(MAX_STEPS - CLOSING_STEPS) {
            let tries = [step.clone(), cut_down(step.clone(), &sequences, batching)];
            steps.extend(tries.into_iter().find(|step| sequences.apply(step).is_some()));
        }
        if let Some(untaken) = sequences.first_untaken() {
            let goes_on =
                |sequence: &u32| sequences.held(*sequence).draft == 0 && sequences.held(*sequence).text <= untaken;
            // The sequence that was touched last is the likeliest to show a fault.
            let touched = Vec::from_iter(steps.iter().flat_map(Step::sequences).rev());
            let begun = touched.iter().copied().filter(|sequence| sequences.held(*sequence).text > 0);
            let found = begun.chain(touched.iter().copied()).find(goes_on);
            let sequence = found.or(touched.last().copied()).unwrap_or(0);
            steps.extend((!goes_on(&sequence)).then_some(Step::Remove { sequence, from: Some(0) }));
            steps.extend(sequences.switches_for_text().into_iter().chain([Step::decode(sequence, None)]));
        }
        Route::of(steps)
    }

    /// Without the steps that make this call, and those that lead to them or need them.
    pub fn without_call(&self, call: &str, batching: Batching) -> Route {
        if let Some(history) = &self.history {
            return Route::served(history.without(call).repaired(batching));
        }
        let making = self.steps.iter().find(|step| step.cache_call() == Some(call));
        let kept = self.steps.iter().filter_map(|step| match *step {
            _ if making.is_some_and(|making| making.restores(step)) => None,
            _ if step.cache_call() != Some(call) => Some(step.clone()),
            // The tokens that these bring are still wanted.
            Step::Cut { draft, to } => Some(Step::decode(draft.sequence, Some(to))),
            _ => None,
        });
        Route::of(kept.collect()).repaired(batching)
    }
}

/// The step with its numbers lowered to what the chunk and the batch have room for.
fn cut_down(mut step: Step, sequences: &Sequences, Batching { chunk, batch, .. }: Batching) -> Step {
    let room = |sequence| chunk - sequences.held(sequence).end();
    match &mut step {
        Step::Decode { to, calls, .. } => {
            *to = to.filter(|to| *to < chunk);
            calls.iter_mut().for_each(|size| *size = batch.min(*size));
        }
        Step::Batch { parts, .. } => {
            let share = (batch / parts.len().max(1) as u32).max(1);
            parts.retain(|part| part.sequence < batch);
            for part in parts {
                part.text = part.text.min(share);
                part.draft = part.draft.min(share - part.text);
            }
        }
        Step::Draft(draft) => draft.tokens = draft.tokens.min(room(draft.sequence)),
        Step::Abort { draft, .. } => draft.tokens = draft.tokens.min(room(draft.sequence)).min(batch),
        Step::Cut { draft, to } => {
            draft.tokens = draft.tokens.min(room(draft.sequence) / 2);
            *to = (*to).min(chunk - draft.tokens);
        }
        _ => {}
    }
    step
}
