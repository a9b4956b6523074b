//! A route: the list of steps by which a chunk's tokens reach the model.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::limits::MAX_STEPS;
use super::{Batching, Call, Pattern, Sequences, Step};

/// Its steps are taken for one chunk at a time, on a cleared memory. Without any, chunks are fed as llama-perplexity
/// feeds them, several at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Pattern", into = "Pattern")]
pub struct Route {
    pub steps: Vec<Step>,
}

impl Route {
    pub fn is_plain(&self) -> bool {
        self.steps.is_empty()
    }

    /// The whole chunk from a later position on, with no call on the cache.
    pub(crate) fn starting_at(position: u32) -> Route {
        Route { steps: vec![Step::Shift { sequence: 0, to: position }, Step::decode(0, None)] }
    }

    /// The furthest that it moves any sequence.
    pub(crate) fn latest_start(&self) -> u32 {
        self.steps.iter().map(|step| if let Step::Shift { to, .. } = step { *to } else { 0 }).max().unwrap_or(0)
    }

    /// The same text in the same calls and nothing else, which must give the same answer. For a route that does
    /// nothing else, that is the plain one.
    pub fn reference(&self) -> Route {
        let mut reached = Some(0);
        let text_alone = |step: &Step| {
            let Step::Decode { to, calls, .. } = step else { return None };
            let goes_further = reached.is_some_and(|reached| to.is_none_or(|to| to > reached));
            reached = if goes_further { *to } else { reached };
            goes_further.then(|| Step::Decode { sequence: 0, to: *to, calls: calls.clone(), beside: None })
        };
        let steps: Vec<Step> = self.steps.iter().filter_map(text_alone).collect();
        if steps == self.steps { Route::default() } else { Route { steps } }
    }

    /// Sequences in the context, or `None` for as many as `-b` and `-c` give.
    pub fn sequences(&self) -> Option<u32> {
        self.steps.iter().map(|step| step.last_sequence().saturating_add(1)).max()
    }

    /// Whether every step is legal, and the whole chunk is decoded.
    pub fn fits(&self, batching: Batching) -> bool {
        let mut sequences = Sequences::new(batching, true);
        self.is_plain()
            || (self.steps.len() <= MAX_STEPS
                && self.steps.iter().all(|step| sequences.apply(step).is_some())
                && sequences.is_complete())
    }

    /// The calls that it makes for one chunk, where llama.cpp refuses nothing.
    pub fn calls(&self, batching: Batching) -> impl Iterator<Item = Call> {
        let mut sequences = Sequences::new(batching, true);
        self.steps.iter().map_while(move |step| sequences.apply(step)).flatten()
    }

    /// Whether its text shares calls with another sequence's tokens.
    pub fn shares_calls(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Decode { beside: Some(_), .. }))
    }

    /// The function of llama.h, other than `llama_decode`, that it calls last.
    pub fn last_cache_call(&self) -> Option<&'static str> {
        self.steps.iter().rev().find_map(Step::cache_call)
    }

    /// The position from which it does the same work as its reference: that of its last cache call.
    pub fn rejoins_at(&self) -> u32 {
        let before = self.steps.iter().rposition(|step| step.cache_call().is_some()).unwrap_or(0);
        let end = |step: &Step| if let Step::Decode { to, .. } = step { *to } else { None };
        self.steps[..before].iter().filter_map(end).max().unwrap_or(0)
    }

    /// Lowers the route's numbers to fit a smaller chunk and batch, where they can.
    pub fn clamp(&mut self, chunk: u32, batch: u32) {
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
        self.steps.iter_mut().flat_map(Step::numbers_mut).collect()
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.clone().numbers_mut().into_iter().map(|number| *number).collect()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_plain() {
            true => f.write_str("as llama-perplexity feeds it"),
            false => f.write_str(&self.steps.iter().map(Step::to_string).collect::<Vec<_>>().join("; ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            assert_eq!(route.reference(), wanted.into());
        }
    }
}
