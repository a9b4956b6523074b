//! A step: one thing that is done to a context. `sequences` says when each is legal, and which calls it makes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Positions count from the start of the chunk. A draft is tokens from the chunk's far end, which stand for a rejected
/// guess or another user's text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", deny_unknown_fields)]
pub enum Step {
    /// Goes on with the chunk's text, up to position `to` or else to its end.
    Decode {
        sequence: u32,
        #[serde(default)]
        to: Option<u32>,
        /// The sizes of the calls, round and round. Without any, each call is as large as `-b` allows.
        #[serde(default)]
        calls: Vec<u32>,
        /// Each call starts with this draft.
        #[serde(default)]
        beside: Option<Draft>,
    },
    Draft(Draft),
    /// Removes the sequence's tokens from position `from` on, or else its draft.
    Remove {
        sequence: u32,
        #[serde(default)]
        from: Option<u32>,
    },
    Copy {
        from: u32,
        to: u32,
    },
    Save {
        sequence: u32,
    },
    Clear,
    /// Loads the state that was saved last.
    Restore {
        sequence: u32,
    },
    /// Moves a sequence, or the place where an empty one will start, so that its first token has position `to`.
    Shift {
        sequence: u32,
        to: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Draft {
    pub sequence: u32,
    pub tokens: u32,
}

impl Step {
    pub fn decode(sequence: u32, to: Option<u32>) -> Step {
        Step::Decode { sequence, to, calls: Vec::new(), beside: None }
    }

    /// The function of llama.h that it calls, unless that is `llama_decode`.
    pub fn cache_call(&self) -> Option<&'static str> {
        match self {
            Step::Decode { .. } | Step::Draft(_) => None,
            Step::Remove { .. } => Some("llama_memory_seq_rm"),
            Step::Copy { .. } => Some("llama_memory_seq_cp"),
            Step::Save { .. } => Some("llama_state_seq_get_data"),
            Step::Clear => Some("llama_memory_clear"),
            Step::Restore { .. } => Some("llama_state_seq_set_data"),
            Step::Shift { .. } => Some("llama_memory_seq_add"),
        }
    }

    pub fn last_sequence(&self) -> u32 {
        match *self {
            Step::Decode { sequence, beside, .. } => sequence.max(beside.map_or(0, |draft| draft.sequence)),
            Step::Copy { from, to } => from.max(to),
            Step::Clear => 0,
            Step::Draft(Draft { sequence, .. })
            | Step::Remove { sequence, .. }
            | Step::Save { sequence }
            | Step::Restore { sequence }
            | Step::Shift { sequence, .. } => sequence,
        }
    }

    /// Its positions and counts, for the shrinker to lower.
    pub fn numbers_mut(&mut self) -> Vec<&mut u32> {
        let numbers = match self {
            Step::Decode { to, calls, beside, .. } => {
                to.iter_mut().chain(calls).chain(beside.iter_mut().map(|draft| &mut draft.tokens)).collect()
            }
            Step::Draft(Draft { tokens: number, .. }) | Step::Shift { to: number, .. } => vec![number],
            Step::Remove { from, .. } => from.iter_mut().collect(),
            Step::Copy { .. } | Step::Save { .. } | Step::Clear | Step::Restore { .. } => Vec::new(),
        };
        numbers.into_iter().filter(|number| **number > 0).collect()
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let of = |sequence: &u32| if *sequence == 0 { String::new() } else { format!(" in sequence {sequence}") };
        match self {
            Step::Decode { sequence, to, calls, beside } => {
                let end = to.map_or("the end".into(), |to| format!("position {to}"));
                write!(f, "decode up to {end}{}", of(sequence))?;
                match &calls[..] {
                    [] => {}
                    [1] => f.write_str(", token by token")?,
                    sizes => write!(f, ", in calls of {sizes:?} tokens")?,
                }
                beside
                    .map_or(Ok(()), |draft| write!(f, ", each beside {} of sequence {}", draft.tokens, draft.sequence))
            }
            Step::Draft(Draft { sequence, tokens }) => write!(f, "decode a draft of {tokens}{}", of(sequence)),
            Step::Remove { sequence, from: None } => write!(f, "remove the draft{}", of(sequence)),
            Step::Remove { sequence, from: Some(from) } => write!(f, "remove all from position {from}{}", of(sequence)),
            Step::Copy { from, to } => write!(f, "copy sequence {from} to {to}"),
            Step::Save { sequence } => write!(f, "save sequence {sequence}"),
            Step::Clear => f.write_str("clear the memory"),
            Step::Restore { sequence } => write!(f, "restore as sequence {sequence}"),
            Step::Shift { sequence, to } => write!(f, "shift to start at position {to}{}", of(sequence)),
        }
    }
}
