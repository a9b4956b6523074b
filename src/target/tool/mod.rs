//! The target that runs a build's own llama-perplexity, once for each run, and reads what it prints and saves.

mod engine;
pub mod output;
mod process;
mod program;
mod tokens;

pub(super) use program::Tool;
