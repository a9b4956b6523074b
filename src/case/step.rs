//! A step: one thing that is done to a context. `sequences` says when each is legal, and which calls it makes.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Idle;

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
    /// One call that several sequences may share, made `rounds` times.
    Batch {
        parts: Vec<Part>,
        rounds: u32,
        /// The parts take turns, a token at a time.
        #[serde(default)]
        mixed: bool,
        #[serde(default)]
        outputs: Outputs,
    },
    /// Removes the sequence's tokens from position `from` on, or else its draft.
    Remove {
        sequence: u32,
        #[serde(default)]
        from: Option<u32>,
    },
    /// Decodes a draft and then text up to `to`, removes the draft, and shifts that text into its place.
    Cut {
        draft: Draft,
        to: u32,
    },
    /// Removes all other sequences.
    Keep {
        sequence: u32,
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
    SaveAll,
    RestoreAll,
    /// Saves the part of a sequence's state that a removal can't bring back.
    Checkpoint {
        sequence: u32,
        #[serde(default)]
        on_device: bool,
    },
    /// Loads the sequence's checkpoint, and removes what came after it.
    Rollback {
        sequence: u32,
    },
    /// Moves a sequence, or the place where an empty one will start, so that its first token has position `to`.
    Shift {
        sequence: u32,
        to: u32,
    },
    /// Decodes a draft, aborts that after this many operations, and removes what is left of it.
    Abort {
        draft: Draft,
        after: u32,
    },
    /// Fills the cache with a draft of an empty sequence, has a call of all sequences find no slot, and drops the draft.
    Overfill {
        sequence: u32,
    },
    /// While they are on, a row is the token's embedding, and not its logits.
    Embeddings {
        on: bool,
    },
    /// A LoRA adapter.
    Adapter {
        on: bool,
    },
    /// Removes the tokens of every sequence from position `from` on, in one call.
    RemoveFromAll {
        from: u32,
    },
    /// Clears the memory, and leaves the old values in its buffers.
    Forget,
    Idle {
        call: Idle,
        sequence: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Draft {
    pub sequence: u32,
    pub tokens: u32,
}

/// A sequence's share of a call: so many tokens of the text, unless it holds a draft, and then so many of a draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub sequence: u32,
    #[serde(default)]
    pub text: u32,
    #[serde(default)]
    pub draft: u32,
}

/// Which of a part's scored positions ask for their logits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outputs {
    #[default]
    All,
    Last,
    /// The last and the middle one.
    Few,
}

/// What changes every row. All of a route's text is decoded in one mode, and drafts in any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mode {
    pub embeddings: bool,
    pub adapter: bool,
}

impl Mode {
    pub fn switches_to(self, other: Mode) -> Vec<Step> {
        let embeddings = (self.embeddings != other.embeddings).then_some(Step::Embeddings { on: other.embeddings });
        let adapter = (self.adapter != other.adapter).then_some(Step::Adapter { on: other.adapter });
        embeddings.into_iter().chain(adapter).collect()
    }
}

impl Step {
    pub fn decode(sequence: u32, to: Option<u32>) -> Step {
        Step::Decode { sequence, to, calls: Vec::new(), beside: None }
    }

    /// What it calls of llama.h, unless that is an ordinary `llama_decode`.
    pub fn cache_call(&self) -> Option<&'static str> {
        Some(match self {
            Step::Decode { .. } | Step::Draft(_) | Step::Batch { .. } => return None,
            Step::Remove { from: Some(0), .. } => "llama_memory_seq_rm of a whole sequence",
            Step::Remove { .. } => "llama_memory_seq_rm",
            Step::Keep { .. } => "llama_memory_seq_keep",
            Step::Copy { .. } => "llama_memory_seq_cp",
            Step::Save { .. } => "llama_state_seq_get_data",
            Step::Clear => "llama_memory_clear",
            Step::Restore { .. } => "llama_state_seq_set_data",
            Step::SaveAll => "llama_state_get_data",
            Step::RestoreAll => "llama_state_set_data",
            Step::Checkpoint { .. } => "llama_state_seq_get_data_ext",
            Step::Rollback { .. } => "llama_state_seq_set_data_ext",
            Step::Shift { .. } | Step::Cut { .. } => "llama_memory_seq_add",
            Step::Abort { .. } => "an aborted llama_decode",
            Step::Overfill { .. } => "a llama_decode with no slot",
            Step::Embeddings { .. } => "llama_set_embeddings",
            Step::Adapter { .. } => "llama_set_adapters_lora",
            Step::RemoveFromAll { .. } => "llama_memory_seq_rm of any sequence",
            Step::Forget => "llama_memory_clear without its data",
            Step::Idle { call, .. } => call.name(),
        })
    }

    /// Whether it loads what that step saved.
    pub fn restores(&self, saving: &Step) -> bool {
        use Step::*;
        matches!(
            (saving, self),
            (Save { .. }, Restore { .. }) | (SaveAll, RestoreAll) | (Checkpoint { .. }, Rollback { .. })
        )
    }

    /// The one that it acts on last comes last.
    pub fn sequences_mut(&mut self) -> Vec<&mut u32> {
        match self {
            Step::Decode { sequence, beside, .. } => {
                beside.iter_mut().map(|draft| &mut draft.sequence).chain([sequence]).collect()
            }
            Step::Batch { parts, .. } => parts.iter_mut().map(|part| &mut part.sequence).collect(),
            Step::Copy { from, to } => vec![from, to],
            Step::Clear | Step::Forget | Step::RemoveFromAll { .. } | Step::SaveAll | Step::RestoreAll => Vec::new(),
            Step::Embeddings { .. } | Step::Adapter { .. } => Vec::new(),
            Step::Draft(draft) | Step::Cut { draft, .. } | Step::Abort { draft, .. } => vec![&mut draft.sequence],
            Step::Remove { sequence, .. }
            | Step::Keep { sequence }
            | Step::Save { sequence }
            | Step::Restore { sequence }
            | Step::Checkpoint { sequence, .. }
            | Step::Rollback { sequence }
            | Step::Overfill { sequence }
            | Step::Idle { sequence, .. }
            | Step::Shift { sequence, .. } => vec![sequence],
        }
    }

    pub fn sequences(&self) -> Vec<u32> {
        self.clone().sequences_mut().into_iter().map(|sequence| *sequence).collect()
    }

    pub fn last_sequence(&self) -> u32 {
        self.sequences().into_iter().max().unwrap_or(0)
    }

    /// Its positions and counts, for the shrinker to lower.
    pub fn numbers_mut(&mut self) -> Vec<&mut u32> {
        let numbers = match self {
            Step::Decode { to, calls, beside, .. } => {
                to.iter_mut().chain(calls).chain(beside.iter_mut().map(|draft| &mut draft.tokens)).collect()
            }
            Step::Batch { parts, rounds, .. } => [rounds]
                .into_iter()
                .chain(parts.iter_mut().flat_map(|part| [&mut part.text, &mut part.draft]))
                .collect(),
            Step::Draft(Draft { tokens: number, .. }) | Step::Shift { to: number, .. } => vec![number],
            Step::Cut { draft, to: number } | Step::Abort { draft, after: number } => vec![&mut draft.tokens, number],
            Step::Remove { from, .. } => from.iter_mut().collect(),
            Step::RemoveFromAll { from } => vec![from],
            _ => Vec::new(),
        };
        numbers.into_iter().filter(|number| **number > 0).collect()
    }

    /// Those of its numbers that should follow the length of the chunk.
    pub fn lengths_mut(&mut self) -> Vec<&mut u32> {
        let count = if matches!(self, Step::Abort { .. } | Step::Batch { rounds: 2.., .. }) { 1 } else { usize::MAX };
        let skipped = usize::from(matches!(self, Step::Batch { rounds: 1, .. }));
        self.numbers_mut().into_iter().skip(skipped).take(count).collect()
    }
}

fn of(sequence: &u32) -> String {
    if *sequence == 0 { String::new() } else { format!(" in sequence {sequence}") }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.text, self.draft) {
            (text, 0) => write!(f, "{text} of the text"),
            (0, draft) => write!(f, "a draft of {draft}"),
            (text, draft) => write!(f, "{text} of the text and a draft of {draft}"),
        }?;
        write!(f, " in sequence {}", self.sequence)
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = |on: &bool| if *on { "on" } else { "off" };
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
            Step::Batch { parts, rounds, mixed, outputs } => {
                let calls = if *rounds == 1 { "one call".into() } else { format!("each of {rounds} calls") };
                write!(f, "decode in {calls} {}", Vec::from_iter(parts.iter().map(Part::to_string)).join(", then "))?;
                f.write_str(if *mixed { ", mixed token by token" } else { "" })?;
                f.write_str(["", ", with the last logits only", ", with few logits"][*outputs as usize])
            }
            Step::Remove { sequence, from: None } => write!(f, "remove the draft{}", of(sequence)),
            Step::Remove { sequence, from: Some(0) } => write!(f, "drop sequence {sequence}"),
            Step::Remove { sequence, from: Some(from) } => write!(f, "remove all from position {from}{}", of(sequence)),
            Step::Cut { draft: Draft { sequence, tokens }, to } => {
                write!(
                    f,
                    "decode a draft of {tokens} and text up to position {to}{}, and cut the draft out",
                    of(sequence)
                )
            }
            Step::Keep { sequence } => write!(f, "keep only sequence {sequence}"),
            Step::Copy { from, to } => write!(f, "copy sequence {from} to {to}"),
            Step::Save { sequence } => write!(f, "save sequence {sequence}"),
            Step::Clear => f.write_str("clear the memory"),
            Step::Restore { sequence } => write!(f, "restore as sequence {sequence}"),
            Step::SaveAll => f.write_str("save the whole context"),
            Step::RestoreAll => f.write_str("restore the whole context"),
            Step::Checkpoint { sequence, on_device } => {
                write!(f, "make a checkpoint{}{}", of(sequence), if *on_device { ", on the device" } else { "" })
            }
            Step::Rollback { sequence } => write!(f, "go back to the checkpoint{}", of(sequence)),
            Step::Shift { sequence, to } => write!(f, "shift to start at position {to}{}", of(sequence)),
            Step::Abort { draft: Draft { sequence, tokens }, after } => {
                write!(f, "abort a draft of {tokens}{} at operation {after}", of(sequence))
            }
            Step::Overfill { sequence } => write!(f, "fill the cache with sequence {sequence}, and drop that"),
            Step::Embeddings { on } => write!(f, "turn embeddings {}", state(on)),
            Step::Adapter { on } => write!(f, "turn a LoRA adapter {}", state(on)),
            Step::RemoveFromAll { from } => write!(f, "remove all from position {from} in every sequence"),
            Step::Forget => f.write_str("clear the memory, but not its data"),
            Step::Idle { call, sequence } => write!(f, "try {}{}", call.name(), of(sequence)),
        }
    }
}
