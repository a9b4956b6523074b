//! Calls that by llama.h's word change nothing. Programs make them at the edges of their work, and few tests do.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Idle {
    /// From the sequence's end on.
    RemoveNothing,
    CopyToItself,
    ShiftByZero,
    /// Saves and restores a sequence that holds nothing.
    ReloadEmpty,
    /// A batch with no token, and one with a token that the vocabulary lacks.
    InvalidBatches,
}

impl Idle {
    pub const ALL: [Idle; 5] =
        [Idle::RemoveNothing, Idle::CopyToItself, Idle::ShiftByZero, Idle::ReloadEmpty, Idle::InvalidBatches];

    pub fn name(self) -> &'static str {
        match self {
            Idle::RemoveNothing => "llama_memory_seq_rm of nothing",
            Idle::CopyToItself => "llama_memory_seq_cp onto itself",
            Idle::ShiftByZero => "llama_memory_seq_add by zero",
            Idle::ReloadEmpty => "llama_state_seq_set_data of an empty sequence",
            Idle::InvalidBatches => "an invalid llama_decode",
        }
    }
}
