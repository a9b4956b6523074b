//! The road by which a chunk's tokens reach the model. `perplexity::feed` travels it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Every route but `Plain` takes one chunk at a time, in calls of at most `-b` tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Route {
    /// As llama-perplexity does.
    #[default]
    Plain,
    /// Calls of these sizes, round and round.
    Pieces { sizes: Vec<u32> },
    /// A prompt, then token by token.
    Stepwise { at: u32 },
    /// Up to `at`, then the rest.
    Split { at: u32 },
    /// At `at`, `count` draft tokens are decoded and removed again.
    Redo { at: u32, count: u32 },
    /// At `at`, the sequence is copied, and the copy goes on.
    Copy { at: u32 },
    /// At `at`, the state is saved, and restored into another sequence of the cleared memory.
    Restore { at: u32 },
    /// Each call holds `beside` tokens of another sequence, then `size` of the chunk.
    Interleave { size: u32, beside: u32 },
    /// Tokens before `at` are decoded `by` positions late, then shifted back.
    Shift { at: u32, by: u32 },
}

/// Some models change their attention at position 8,192, so a shift across that is no longer harmless.
pub const MAX_SHIFTED_POSITION: u32 = 8000;

impl Route {
    /// The route with the same calls but without the cache operation, which must give the same answer.
    pub fn reference(&self) -> Route {
        match *self {
            Route::Redo { at, .. } | Route::Copy { at } | Route::Restore { at } | Route::Shift { at, .. } => {
                Route::Split { at }
            }
            Route::Interleave { size, .. } => Route::Pieces { sizes: vec![size] },
            _ => Route::Plain,
        }
    }

    /// Sequences in the context, or `None` for as many as `-b` and `-c` give.
    pub fn sequences(&self) -> Option<u32> {
        match self {
            Route::Plain => None,
            Route::Copy { .. } | Route::Restore { .. } | Route::Interleave { .. } => Some(2),
            _ => Some(1),
        }
    }

    pub fn fits(&self, chunk: u32, batch: u32) -> bool {
        let inside = |at: u32| (1..chunk).contains(&at);
        match *self {
            Route::Plain => true,
            Route::Pieces { ref sizes } => !sizes.is_empty() && sizes.iter().all(|size| (1..=batch).contains(size)),
            Route::Stepwise { at } | Route::Split { at } => inside(at),
            Route::Copy { at } | Route::Restore { at } => inside(at) && batch >= 2,
            Route::Redo { at, count } => inside(at) && (1..=chunk - at).contains(&count),
            Route::Interleave { size, beside } => size >= 1 && beside >= 1 && size.saturating_add(beside) <= batch,
            Route::Shift { at, by } => inside(at) && by >= 1 && at.saturating_add(by) <= MAX_SHIFTED_POSITION,
        }
    }

    /// Lowers the route's numbers to fit a smaller chunk and batch, where they can.
    pub fn clamp(&mut self, chunk: u32, batch: u32) {
        let lower = |number: &mut u32, most: u32| *number = (*number).min(most).max(1);
        match self {
            Route::Plain => {}
            Route::Pieces { sizes } => sizes.iter_mut().for_each(|size| lower(size, batch)),
            Route::Interleave { size, beside } => {
                lower(size, batch - 1);
                lower(beside, batch - *size);
            }
            Route::Redo { at, count } => {
                lower(at, chunk - 2);
                lower(count, chunk - *at);
            }
            _ => lower(self.numbers_mut()[0], chunk - 2),
        }
    }

    /// The route's numbers, for the mutator and the shrinker to change.
    pub fn numbers_mut(&mut self) -> Vec<&mut u32> {
        match self {
            Route::Plain => Vec::new(),
            Route::Pieces { sizes } => sizes.iter_mut().collect(),
            Route::Stepwise { at } | Route::Split { at } | Route::Copy { at } | Route::Restore { at } => vec![at],
            Route::Redo { at, count: other } | Route::Shift { at, by: other } => vec![at, other],
            Route::Interleave { size, beside } => vec![size, beside],
        }
    }

    pub fn numbers(&self) -> Vec<u32> {
        self.clone().numbers_mut().into_iter().map(|number| *number).collect()
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Route::Plain => write!(f, "as llama-perplexity feeds it"),
            Route::Pieces { sizes } => write!(f, "in calls of {sizes:?} tokens"),
            Route::Stepwise { at } => write!(f, "a prompt of {at}, then token by token"),
            Route::Split { at } => write!(f, "up to position {at}, then the rest"),
            Route::Redo { at, count } => write!(f, "at position {at}, decode {count} more and remove them"),
            Route::Copy { at } => write!(f, "at position {at}, copy the sequence"),
            Route::Restore { at } => write!(f, "at position {at}, save and restore the sequence"),
            Route::Interleave { size, beside } => write!(f, "{size} a call, beside {beside} of another sequence"),
            Route::Shift { at, by } => write!(f, "the first {at} decoded {by} late, then shifted back"),
        }
    }
}
