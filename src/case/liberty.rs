//! What a route does that llama.h allows, but that llama-server seldom or never does. llama.cpp has bugs there, so
//! few routes take these liberties, a shrink adds none, and a signature names them.

use std::collections::BTreeSet;
use std::fmt;

use super::{Call, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liberty {
    /// llama.cpp puts a shift's work off until the next decode, and the values are saved or loaded before that.
    PendingShift,
    PendingCopy,
    /// A recurrent state's snapshots are asked to go back to before its last decode.
    DeepRollback,
    /// Such a state is copied after it has gone back, and before its next decode.
    CopiedRollback,
    DeviceCheckpoint,
    Keep,
}

/// Follows a route's steps, and notes its liberties.
#[derive(Clone, Debug, Default)]
pub struct Liberties {
    pub taken: BTreeSet<Liberty>,
    pending: BTreeSet<Liberty>,
    snapshots: u32,
    /// Sequences whose snapshots have been asked to go back since they were last decoded.
    rolled_back: BTreeSet<u32>,
    /// The sequence of each token in the last call.
    last_call: Vec<u32>,
}

impl Liberties {
    pub fn new(snapshots: u32) -> Liberties {
        Liberties { snapshots, ..Liberties::default() }
    }

    /// `removed` is how many tokens the step took from a sequence that it didn't empty.
    pub fn note(&mut self, step: &Step, calls: &[Call], removed: u32) {
        use Step::*;
        let touches_values = matches!(step, Save { .. } | Restore { .. } | SaveAll | RestoreAll | Checkpoint { .. });
        if touches_values || matches!(step, Rollback { .. } | Abort { .. }) {
            self.taken.extend(&self.pending);
        }
        let is_deep = |sequence: &u32| removed as usize >= self.last_call.iter().filter(|it| *it == sequence).count();
        self.taken.extend(match step {
            Remove { sequence, .. } if (1..=self.snapshots).contains(&removed) && is_deep(sequence) => {
                Some(Liberty::DeepRollback)
            }
            Abort { .. } | RemoveFromAll { from: 1.. } if self.snapshots > 0 => Some(Liberty::DeepRollback),
            Checkpoint { on_device: true, .. } => Some(Liberty::DeviceCheckpoint),
            Copy { from, .. } if self.rolled_back.contains(from) => Some(Liberty::CopiedRollback),
            Keep { .. } => Some(Liberty::Keep),
            _ => None,
        });
        let last_decode = calls.iter().rfind(|call| matches!(call, Call::Decode(_)));
        let spans = last_decode.map_or(&[][..], Call::spans);
        self.last_call = spans.iter().flat_map(|span| span.positions.clone().map(|_| span.sequence)).collect();
        self.rolled_back.retain(|sequence| !self.last_call.contains(sequence));
        if matches!(step, Remove { .. }) && (1..=self.snapshots).contains(&removed) {
            self.rolled_back.insert(step.last_sequence());
        }
        if last_decode.is_some() {
            self.pending.clear();
        }
        self.pending.extend(match step {
            Shift { .. } | Cut { .. } if !calls.is_empty() => Some(Liberty::PendingShift),
            Copy { .. } => Some(Liberty::PendingCopy),
            _ => None,
        });
    }
}

impl fmt::Display for Liberty {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Liberty::PendingShift => "a shift still pending",
            Liberty::PendingCopy => "a copy still pending",
            Liberty::DeepRollback => "a rollback past the last decode",
            Liberty::CopiedRollback => "a rollback still pending",
            Liberty::DeviceCheckpoint => "a checkpoint on the device",
            Liberty::Keep => "one sequence kept",
        })
    }
}
