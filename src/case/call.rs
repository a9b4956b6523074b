//! The calls of llama.h that steps come down to. A worker makes them, and repro.c spells them out.

use std::ops::Range;

/// Its positions are llama.cpp's, which a shift moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    Decode(Vec<Span>),
    /// A decode that is aborted after so many operations, and may leave any part of its tokens.
    Abort {
        span: Span,
        after: u32,
    },
    /// Decodes a draft of `sequence` until there is no slot for one more token, and tries that token beside these.
    Overfill {
        sequence: u32,
        beside: Vec<Span>,
    },
    Context(ContextCall),
}

/// A call that decodes nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ContextCall {
    Remove {
        sequence: u32,
        from: u32,
    },
    /// Removes a range, and shifts the positions from there up to `end` into its place.
    Cut {
        sequence: u32,
        range: Range<u32>,
        end: u32,
    },
    Drop {
        sequence: u32,
    },
    Keep {
        sequence: u32,
    },
    Copy {
        from: u32,
        to: u32,
    },
    Save(State),
    Restore(State),
    Clear,
    Forget,
    /// llama.cpp may decline it, so each sequence's own removal follows.
    RemoveFromAll {
        from: u32,
    },
    ReloadEmpty {
        sequence: u32,
    },
    InvalidBatches,
    Shift {
        sequence: u32,
        by: i32,
    },
    Embeddings(bool),
    Adapter(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Sequence(u32),
    Whole,
    Checkpoint { sequence: u32, on_device: bool },
}

impl State {
    /// Where its bytes are kept: one place for any sequence, one for the context, and one for each checkpoint.
    pub fn shelf(self) -> usize {
        match self {
            State::Sequence(_) => 0,
            State::Whole => 1,
            State::Checkpoint { sequence, .. } => 2 + sequence as usize,
        }
    }
}

impl ContextCall {
    /// The sequence that is decoded again if llama.cpp declines the call, as it may.
    pub fn sequence_at_risk(&self) -> Option<u32> {
        match self {
            ContextCall::Remove { sequence, .. } | ContextCall::Cut { sequence, .. } => Some(*sequence),
            _ => None,
        }
    }
}

impl Call {
    pub fn spans(&self) -> &[Span] {
        match self {
            Call::Decode(spans) => spans,
            Call::Abort { span, .. } => std::slice::from_ref(span),
            _ => &[],
        }
    }
}

/// Neighbouring tokens of one sequence in a decode call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub sequence: u32,
    /// Counted from the start of the chunk.
    pub positions: Range<u32>,
    /// The position that llama.cpp gives to the sequence's first token.
    pub start: u32,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Text,
    /// Text that asks for no logits.
    Prompt,
    Draft,
}
