//! A route: the list of steps by which a chunk's tokens reach the model.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::limits::MAX_STEPS;
use super::{Batching, Call, Draft, History, Mode, Pattern, Relation, Sequences, Step};

/// Its steps are taken for one chunk at a time, on a cleared memory. Without any, chunks are fed as llama-perplexity
/// feeds them, several at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Pattern", into = "Pattern")]
pub struct Route {
    pub steps: Vec<Step>,
    /// In place of steps: the requests that take one chunk through llama-server.
    pub history: Option<History>,
}

impl Route {
    pub fn of(steps: Vec<Step>) -> Route {
        Route { steps, history: None }
    }

    pub fn served(history: History) -> Route {
        Route { steps: Vec::new(), history: Some(history) }
    }

    /// Its steps, or its requests.
    pub fn length(&self) -> usize {
        self.history.as_ref().map_or(self.steps.len(), |history| history.requests.len())
    }

    pub fn remove(&mut self, range: Range<usize>) {
        match &mut self.history {
            Some(history) => drop(history.requests.drain(range)),
            None => drop(self.steps.drain(range)),
        }
    }

    /// Whether tokens are scored after some that they have seen were removed.
    pub fn cuts_text(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Cut { .. }))
            || self.history.as_ref().is_some_and(History::may_cut_text)
    }

    pub fn is_plain(&self) -> bool {
        self.steps.is_empty() && self.history.is_none()
    }

    /// The whole chunk from a later position on, with no call on the cache.
    pub(crate) fn starting_at(position: u32) -> Route {
        Route::of(vec![Step::Shift { sequence: 0, to: position }, Step::decode(0, None)])
    }

    /// Whether it is a list of any steps or requests, and none of the few routes that have names.
    pub fn is_free_form(&self) -> bool {
        matches!(Pattern::from(self.clone()), Pattern::Steps(_) | Pattern::Served(_))
    }

    /// The furthest that it moves any sequence.
    pub(crate) fn latest_start(&self) -> u32 {
        let moved = |step: &Step| match step {
            Step::Shift { to: distance, .. } | Step::Cut { draft: Draft { tokens: distance, .. }, .. } => *distance,
            _ => 0,
        };
        self.steps.iter().map(moved).max().unwrap_or(self.cuts_text().into())
    }

    pub fn text_mode(&self) -> Mode {
        let has_text = |step: &Step| match step {
            Step::Batch { parts, .. } => parts.iter().any(|part| part.text > 0),
            _ => matches!(step, Step::Decode { .. } | Step::Cut { .. }),
        };
        self.steps.iter().take_while(|step| !has_text(step)).fold(Mode::default(), |mode, step| match *step {
            Step::Embeddings { on } => Mode { embeddings: on, ..mode },
            Step::Adapter { on } => Mode { adapter: on, ..mode },
            _ => mode,
        })
    }

    /// A route that must give the same answer, with no call on the cache. That of a named route decodes the text in
    /// the same calls, unless it is all that the route does.
    pub fn reference(&self, batching: Batching) -> Route {
        if self.history.is_some() {
            return Route::served(History::alone(batching));
        }
        if self.is_free_form() {
            let mut steps = Mode::default().switches_to(self.text_mode());
            steps.extend((!steps.is_empty()).then(|| Step::decode(0, None)));
            return Route::of(steps);
        }
        let mut reached = Some(0);
        let text_alone = |step: &Step| {
            let Step::Decode { to, calls, .. } = step else { return None };
            let goes_further = reached.is_some_and(|reached| to.is_none_or(|to| to > reached));
            reached = if goes_further { *to } else { reached };
            goes_further.then(|| Step::Decode { sequence: 0, to: *to, calls: calls.clone(), beside: None })
        };
        let steps: Vec<Step> = self.steps.iter().filter_map(text_alone).collect();
        if steps == self.steps { Route::default() } else { Route::of(steps) }
    }

    /// Sequences in the context, or `None` for as many as `-b` and `-c` give.
    pub fn sequences(&self) -> Option<u32> {
        let slots = self.history.as_ref().map(|history| history.slots);
        self.steps.iter().map(|step| step.last_sequence().saturating_add(1)).max().or(slots)
    }

    /// Whether every step is legal, and the whole chunk is decoded.
    pub fn fits(&self, batching: Batching) -> bool {
        if let Some(history) = &self.history {
            return history.fits(batching);
        }
        let mut sequences = Sequences::new(batching, true);
        self.is_plain()
            || (self.steps.len() <= MAX_STEPS
                && self.steps.iter().all(|step| sequences.apply(step).is_some())
                && sequences.first_untaken().is_none())
    }

    /// The calls that it makes for one chunk, where llama.cpp refuses nothing.
    pub fn calls(&self, batching: Batching) -> impl Iterator<Item = Call> {
        let mut sequences = Sequences::new(batching, true);
        self.steps.iter().map_while(move |step| sequences.apply(step)).flatten()
    }

    /// How often it takes the logits of one position, at most.
    pub fn most_takes(&self, batching: Batching) -> u32 {
        self.after(self.steps.len(), batching).most_takes().max(1)
    }

    /// What a context holds after so many of its steps.
    pub fn after(&self, steps: usize, batching: Batching) -> Sequences {
        let mut sequences = Sequences::new(batching, true);
        self.steps[..steps].iter().for_each(|step| drop(sequences.apply(step)));
        sequences
    }

    /// Whether its text shares calls with another sequence's tokens.
    pub fn shares_calls(&self) -> bool {
        self.steps.iter().any(|step| step.cache_call().is_none() && step.sequences().len() > 1)
    }

    /// Whether it has other sequences than its calls alone imply.
    pub fn has_company(&self) -> bool {
        self.shares_calls() || (self.is_free_form() && self.sequences() > Some(1))
    }

    /// The calls that a fault on it may need, without those that only lead to another: of a named route, one.
    pub fn cache_calls(&self) -> BTreeSet<&'static str> {
        match self.is_free_form() {
            true => self.telling_calls().collect(),
            false => self.main_cache_call().into_iter().collect(),
        }
    }

    /// The relations of the named routes that make such calls as it does.
    pub fn kindred_relations(&self) -> BTreeSet<Relation> {
        let of_steps = self.telling_steps().filter_map(|step| match step {
            Step::Shift { .. } | Step::Cut { .. } => Some(Relation::Shift),
            Step::Copy { .. } => Some(Relation::Copy),
            Step::Restore { .. } | Step::Rollback { .. } => Some(Relation::Restore),
            Step::Remove { from, .. } if *from != Some(0) => Some(Relation::Redo),
            Step::RemoveFromAll { from: 1.. } => Some(Relation::Redo),
            _ => None,
        });
        let completions = self.history.iter().flat_map(History::completions);
        of_steps.chain(completions.filter(|it| it.reuse > 0).map(|_| Relation::Shift)).collect()
    }

    /// The one that says most. That doesn't depend on their order, and a removal mostly only sets the scene.
    pub fn main_cache_call(&self) -> Option<&'static str> {
        let rank = |step: &&Step| (!matches!(step, Step::Remove { .. } | Step::Clear), step.cache_call());
        let of_steps = self.telling_steps().filter(|step| step.cache_call().is_some()).max_by_key(rank);
        of_steps.and_then(Step::cache_call).or_else(|| self.history.as_ref()?.features().pop())
    }

    fn telling_calls(&self) -> impl Iterator<Item = &'static str> {
        self.telling_steps().filter_map(Step::cache_call).chain(self.history.iter().flat_map(History::features))
    }

    /// Saving only leads to a restore, and emptying a sequence mostly makes room for another call.
    fn telling_steps(&self) -> impl Iterator<Item = &Step> {
        let empties = |step: &Step| matches!(step, Step::Clear | Step::Remove { from: Some(0), .. });
        let has_others = self.steps.iter().any(|step| step.cache_call().is_some() && !empties(step));
        let is_restored = |step: &Step| self.steps.iter().any(|other| other.restores(step));
        self.steps.iter().filter(move |step| !(is_restored(step) || (has_others && empties(step))))
    }

    /// The position from which it does the same work as its reference: that of its last cache call.
    pub fn rejoins_at(&self) -> u32 {
        let before = self.steps.iter().rposition(|step| step.cache_call().is_some()).unwrap_or(0);
        let end = |step: &Step| if let Step::Decode { to, .. } = step { *to } else { None };
        self.steps[..before].iter().filter_map(end).max().unwrap_or(0)
    }

    /// Scales its lengths, and lowers those of a named route to fit a chunk and batch, where they can.
    pub fn resize(&mut self, scaled: impl Fn(u32) -> u32, chunk: u32, batch: u32) {
        let is_free_form = self.is_free_form();
        self.steps.iter_mut().flat_map(Step::lengths_mut).for_each(|number| *number = scaled(*number));
        let requests = self.history.iter_mut().flat_map(|history| &mut history.requests);
        requests.flat_map(|request| request.numbers_mut()).for_each(|number| *number = scaled(*number));
        if is_free_form {
            return;
        }
        let lower = |number: &mut u32, most: u32| *number = (*number).min(most).max(1);
        let mut reached = 0;
        for step in &mut self.steps {
            match step {
                Step::Decode { to, calls, beside, .. } => {
                    to.iter_mut().for_each(|to| lower(to, chunk - 2));
                    calls.iter_mut().for_each(|size| lower(size, batch - u32::from(beside.is_some())));
                    let room = batch.saturating_sub(calls.iter().copied().max().unwrap_or(1));
                    beside.iter_mut().for_each(|draft| lower(&mut draft.tokens, room));
                    reached = to.unwrap_or(chunk);
                }
                Step::Draft(draft) => lower(&mut draft.tokens, chunk - reached),
                _ => {}
            }
        }
    }

    pub fn numbers_mut(&mut self) -> Vec<&mut u32> {
        let requests = self.history.iter_mut().flat_map(|history| &mut history.requests);
        self.steps.iter_mut().flat_map(Step::numbers_mut).chain(requests.flat_map(|it| it.numbers_mut())).collect()
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.clone().numbers_mut().into_iter().map(|number| *number).collect()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(history) = &self.history {
            return history.fmt(f);
        }
        match self.is_plain() {
            true => f.write_str("as llama-perplexity feeds it"),
            false => f.write_str(&self.steps.iter().map(Step::to_string).collect::<Vec<_>>().join("; ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Knobs;

    #[test]
    fn a_reference_makes_the_same_calls_of_the_text_and_no_others() {
        for pattern in Pattern::examples(4) {
            let wanted = match pattern {
                Pattern::Plain | Pattern::Pieces { .. } | Pattern::Stepwise { .. } | Pattern::Split { .. } => {
                    Pattern::Plain
                }
                Pattern::Interleave { size, .. } => Pattern::Pieces { sizes: vec![size] },
                _ => Pattern::Split { at: 4 },
            };
            let route = Route::from(pattern);
            assert_eq!(route.rejoins_at(), if wanted == (Pattern::Split { at: 4 }) { 4 } else { 0 });
            assert_eq!(route.reference(Knobs::default().batching()), wanted.into());
        }
    }
}
