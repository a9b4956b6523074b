//! A build as the parent process sees it. llama.cpp itself always runs in another process.

mod build;
mod capabilities;
#[cfg(test)]
pub mod fake;
mod help;
mod library;
mod locate;
mod parts;
mod process;
pub mod profile;
mod runner;
mod script;
mod server;
mod setup;
mod shaders;
mod spelling;
mod switches;
pub mod tool;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use build::Build;
pub use capabilities::Capabilities;
pub use help::help_of;
pub use library::MAX_WORKERS;
pub use runner::{Runner, serve_if_host};
pub use script::run_script;
pub use setup::{EngineChoice, Models, Setup};
pub use shaders::ShaderCaches;

use crate::case::{Run, Side};
use crate::model::Header;
use crate::result::{Auditing, BuildInfo, Graph, KeptRows, Scores, Stage, Stop, Tokens};
pub use crate::worker::protocol::WantedTensors;

/// One way to reach a build: its library in a worker, its stock tool, a pplfuzz on another machine, or a fake. All jobs share it.
pub trait Target: Send + Sync {
    fn capabilities(&self) -> &Capabilities;

    /// What a finding records of it. This may read all of the build's files.
    fn describe(&self) -> BuildInfo;

    /// The dates of its files, where they tell one compile from another.
    fn stamp(&self) -> parts::Stamp {
        Vec::new()
    }

    /// An engine for one side of one job.
    fn engine(self: Arc<Self>) -> Box<dyn Engine>;
}

/// The text of each token, by id. Control tokens have none.
pub type Vocabulary = Arc<[Vec<u8>]>;

/// How long a run may take before it counts as hung. A finding always rests on `Full`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Timeout {
    /// For variants of a case that is known to hang.
    Short,
    Search,
    Full,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunOptions {
    /// Never go on in the context that an earlier run left behind.
    pub fresh_context: bool,
    pub keep: KeptRows,
    /// An engine that can't see the nodes ignores it.
    pub auditing: Option<Auditing>,
}

impl RunOptions {
    pub fn fresh(keep: KeptRows) -> RunOptions {
        RunOptions { fresh_context: true, keep, auditing: None }
    }
}

/// Runs one side's runs on a target, in processes that it starts, keeps and replaces. It is given only runs to which
/// its build has no [objection](Build::objection).
pub trait Engine {
    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop>;

    /// Empty where the engine can't see it.
    fn vocabulary(&mut self, run: &Run) -> Result<Vocabulary, Stop>;

    /// Runs the prelude and then the run. A text without a whole chunk gives no rows.
    fn run(&mut self, run: &Run, options: &RunOptions) -> Result<Scores, Stop>;

    /// Like `run`, and records every tensor of the run itself, in the calls from a position on. `None` where the
    /// engine can't see them.
    fn trace(&mut self, _run: &Run, _options: &RunOptions, _from: u32) -> Result<Option<(Scores, Graph)>, Stop> {
        Ok(None)
    }

    /// The tensors of a model with this metadata, where the build [teaches](Capabilities::teaches).
    fn wanted_tensors(&mut self, _side: &Side, _metadata: &Header) -> Result<WantedTensors, Stop> {
        Err(Stop::unsupported(Stage::Load, "this engine can't ask for a model's tensors"))
    }

    /// What the build calls the size of a model with this metadata.
    fn size_name(&mut self, _side: &Side, _metadata: &Header) -> Result<String, Stop> {
        Err(Stop::unsupported(Stage::Load, "this engine can't ask for a model's size"))
    }

    /// The run will come soon, so a process that is slow to start may do so meanwhile.
    fn expect(&mut self, _run: &Run) {}

    fn set_timeout(&mut self, _timeout: Timeout) {}

    /// Ends every process, so that the next run is in a fresh one.
    fn restart(&mut self);

    /// Time spent inside llama.cpp's decode so far.
    fn decode_time(&self) -> Duration;
}
