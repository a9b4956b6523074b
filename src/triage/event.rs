//! What jobs tell the thread that started them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::Record;
use crate::result::Finding;

pub enum Event {
    Compared(Box<Record>),
    /// A case that gave no comparison, and why.
    Skipped(String),
    /// A generated model that fails on every build.
    Dropped,
    /// A generated model of this family that this build doesn't load.
    Unloadable {
        family: String,
        build: String,
    },
    /// What a job is doing other than searching, if anything.
    Busy {
        job: u32,
        with: Option<String>,
    },
    /// A finding is saved, perhaps in place of a larger one with the same cause.
    Found {
        path: PathBuf,
        finding: Box<Finding>,
        replaces: Option<PathBuf>,
    },
    /// A finding is confirmed and saved, and will be shrunk when the search has had its share of the time.
    Postponed {
        path: PathBuf,
        finding: Arc<Finding>,
    },
    /// An unshrunk finding has given way to whatever came of shrinking it.
    Withdrawn(PathBuf),
    /// A hit with the cause of a finding that is saved already.
    Repeated {
        path: PathBuf,
        finding: Arc<Finding>,
    },
    Unconfirmed(PathBuf),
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
