//! A build as the parent process sees it. llama.cpp itself always runs in another process.

mod adapter;
mod build;
mod child;
mod handle;
mod library;
mod locate;
mod models;
pub mod profile;
mod script;
pub mod tool;
mod watch;

use std::sync::Arc;
use std::time::Duration;

pub use build::{Build, EngineChoice, Setup};
pub use models::Models;
pub use script::run_script;

use crate::case::Run;
use crate::result::{Graph, Scores, Stop, Tokens};
use crate::worker::{KeptRows, Slot};

/// The text of each token, by id. Control tokens have none.
pub type Vocabulary = Arc<[Vec<u8>]>;

/// How long a run may take before it counts as hung. A finding always rests on `Full`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timeout {
    /// For variants of a case that is known to hang.
    Short,
    Search,
    Full,
}

#[derive(Clone, Debug)]
pub struct RunOptions {
    /// Never go on in the context that an earlier run left behind.
    pub fresh_context: bool,
    pub slot: Slot,
    pub keep: KeptRows,
}

/// One side's way to a build. It starts, keeps and replaces its own processes.
pub trait Engine {
    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop>;

    /// Empty where the engine can't see it.
    fn vocabulary(&mut self, run: &Run) -> Result<Vocabulary, Stop>;

    /// Runs the prelude and then the run. A text without a whole chunk gives no rows.
    fn run(&mut self, run: &Run, options: &RunOptions) -> Result<Scores, Stop>;

    /// Like `run`, and records every tensor of the run itself. `None` where the engine can't see them.
    fn trace(&mut self, _run: &Run, _options: &RunOptions) -> Result<Option<(Scores, Graph)>, Stop> {
        Ok(None)
    }

    fn set_timeout(&mut self, _timeout: Timeout) {}

    /// Ends every process, so that the next run is in a fresh one.
    fn restart(&mut self);

    /// Time spent inside llama.cpp's decode so far.
    fn decode_time(&self) -> Duration;
}
