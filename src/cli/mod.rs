//! The command line: one file a command, each of which parses, calls the library and prints.

mod bisect;
mod compare;
mod corpus;
mod fuzz;
mod model;
mod perplexity;
pub mod print;
mod progress;
mod replay;
mod shrink;
pub mod sides;
pub mod stored;

use std::process::ExitCode;
use std::sync::Arc;

use clap::{Args, Parser, Subcommand};

use crate::engine::{EngineChoice, Setup};
use crate::error::{Exit, Result};
use crate::{interrupt, terminal};

/// A differential fuzzer for llama.cpp: finds and shrinks inputs on which two configurations disagree
///
/// A side is written like a shell line: "[VAR=value ...] [BUILD] [llama.cpp flags]". BUILD is a CMake build folder, an
/// install prefix, an unpacked release, a llama-* program, or `builtin`.
#[derive(Debug, Parser)]
#[command(
    name = "pplfuzz",
    version,
    after_help = "Exit codes: 0 nothing found, 1 a finding, 2 bad usage or input, 125 nothing could be compared, \
                  130 interrupted"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Search for cases on which two sides disagree, then shrink and save them
    Fuzz(fuzz::Arguments),
    /// Shrink and save one case: a finding, or the arguments of `compare`
    Shrink(shrink::Arguments),
    /// Run one text on two sides, and give a verdict
    Compare(compare::Arguments),
    /// List or generate small models, or make a twin of one
    Model(model::Arguments),
    /// Run saved findings and corpora again, on any build
    Replay(replay::Arguments),
    /// Name the first of several builds that shows a finding
    Bisect(bisect::Arguments),
    /// Keep a regression corpus
    Corpus(corpus::Arguments),
    /// Score a text as llama-perplexity does
    Perplexity(perplexity::Arguments),
}

/// Options of every command that runs llama.cpp.
#[derive(Clone, Debug, Default, Args)]
pub struct Common {
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
    /// Show llama.cpp's own log
    #[arg(long, short)]
    pub verbose: bool,
    /// How to reach a user's build
    #[arg(long, value_enum, default_value_t)]
    pub engine: EngineChoice,
}

impl Common {
    pub fn setup(&self) -> Result<Arc<Setup>> {
        Setup::new(self.engine, self.verbose)
    }
}

/// Runs the command line of the `pplfuzz` program.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    interrupt::listen();
    let result = match cli.command {
        Command::Fuzz(arguments) => fuzz::run(arguments),
        Command::Shrink(arguments) => shrink::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Model(arguments) => model::run(arguments),
        Command::Replay(arguments) => replay::run(arguments),
        Command::Bisect(arguments) => bisect::run(arguments),
        Command::Corpus(arguments) => corpus::run(arguments),
        Command::Perplexity(arguments) => perplexity::run(arguments),
    };
    let exit: Exit = result.unwrap_or_else(|error| {
        terminal::log(&format!("error: {error}\n"));
        error.exit()
    });
    ExitCode::from(exit as u8)
}
