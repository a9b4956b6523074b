//! What jobs tell the thread that started them.

use std::path::PathBuf;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::{Listed, Record};
use crate::learn::LeftOut;

pub enum Event {
    Compared(Box<Record>),
    /// A case that gave no comparison, and why.
    Skipped(String),
    /// A model with large activations that overflows even on a plain text.
    Dropped,
    /// A generated model of this family that this build doesn't load.
    Unloadable {
        family: String,
        build: String,
    },
    /// A family that has been learned, and that the search now draws from.
    OnOffer(String),
    LeftOut {
        architecture: String,
        cause: LeftOut,
    },
    /// Time spent on learning.
    Learned(Duration),
    /// What a job is doing other than searching, if anything.
    Busy {
        job: u32,
        with: Option<String>,
    },
    /// A finding is saved, and all work on it is done.
    Found(Listed),
    /// A new finding is confirmed and saved, and has yet to be shrunk.
    Postponed(Listed),
    /// An unshrunk finding has given way to whatever came of shrinking it.
    Withdrawn(PathBuf),
    /// A hit of a bug that has a finding already.
    Repeated(Listed),
    Unconfirmed {
        path: PathBuf,
        doubt: Doubt,
    },
    /// Time that a job has spent searching, and how much of that inside llama.cpp's decode.
    Timed {
        searching: Duration,
        decoding: Duration,
    },
    /// Time inside llama.cpp's decode while looking into a hit.
    DecodedForFinding(Duration),
    /// A smallest case is saved and confirmed; its explanation and reports are still to come.
    Minimal,
}

pub struct Events(pub Sender<Event>);

impl Events {
    pub fn tell(&self, event: Event) {
        // The receiver outlives every job.
        let _ = self.0.send(event);
    }
}

/// Why a hit is left unconfirmed.
#[derive(Clone, Copy, PartialEq)]
pub enum Doubt {
    NotShownAgain,
    /// The run ended first, and it may be a new finding.
    CutOff,
    /// The run ended first, but the base has shown the fault, so confirming it could not have made it new.
    CutOffOnBase,
}
