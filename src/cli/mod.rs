//! The command line: one file a command, each of which parses, calls the library and prints.

mod advice;
mod aim;
mod audit;
mod bisect;
mod compare;
mod compiling;
mod corpus;
mod downloads;
mod families;
mod fuzz;
mod manual;
mod model;
mod perplexity;
pub mod print;
mod progress;
mod replay;
mod shrink;
pub mod sides;
pub mod stored;
mod suspects;
mod texts;

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use clap::builder::{PathBufValueParser, TypedValueParser, ValueParser};
use clap::error::ErrorKind;
use clap::{Arg, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

pub use compare::require_compared;

use crate::error::{Exit, IoContext, Result};
use crate::sys::host;
use crate::sys::{interrupt, terminal};
use crate::target::{EngineChoice, Setup, serve_if_host};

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
    Fuzz(Box<fuzz::Arguments>),
    /// Shrink and save one case: a finding, or the arguments of `compare`
    Shrink(shrink::Arguments),
    /// Run one text on two sides, and give a verdict
    Compare(compare::Arguments),
    /// Check each operation of one run against exact arithmetic
    Audit(audit::Arguments),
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
    /// Print a completion script for a shell
    Completions(manual::CompletionArguments),
    /// Print the man page
    Man,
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

/// clap's message and its tips, without the usage that would bury them.
fn one_line(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines =
        text.lines().map(str::trim).take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let words: Vec<&str> = lines.filter(|line| !line.is_empty() && !line.contains("as a value, use")).collect();
    let is_flag = error.kind() == ErrorKind::UnknownArgument && !text.contains("similar");
    format!(
        "{}{}\n",
        words.join(" "),
        if is_flag { "; llama.cpp's flags go inside --a and --b, or after --" } else { "" }
    )
}

/// Runs the command line of the `pplfuzz` program.
pub fn main() -> ExitCode {
    serve_if_host();
    let exit = run().and_then(|exit| terminal::check_output().map(|()| exit)).unwrap_or_else(|error| {
        terminal::log(&format!("error: {error}\n"));
        error.exit()
    });
    ExitCode::from(exit as u8)
}

/// A shell leaves the `~` in `--out=~/x` and in a quoted path alone.
fn expanding_home(command: clap::Command) -> clap::Command {
    let expand = |path: PathBuf| path.to_str().map_or(path.clone(), |word| host::expand_home(word).into());
    let takes_path = |argument: &Arg| argument.get_value_parser().type_id() == ValueParser::path_buf().type_id();
    let parser = PathBufValueParser::new().map(expand);
    let command = command
        .mut_args(|argument| if takes_path(&argument) { argument.value_parser(parser.clone()) } else { argument });
    command.mut_subcommands(expanding_home)
}

fn run() -> Result<Exit> {
    let cli = match expanding_home(Cli::command()).try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches))
    {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => {
            let printed = help
                .print()
                .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) });
            return printed.map(|()| Exit::Clean).cannot("write to", "standard output");
        }
        Err(help) if help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => help.exit(),
        Err(error) => {
            terminal::log(&one_line(&error));
            return Ok(Exit::BadInput);
        }
    };
    interrupt::listen();
    match cli.command {
        Command::Completions(arguments) => manual::completions(arguments),
        Command::Man => manual::man(),
        Command::Fuzz(arguments) => fuzz::run(*arguments),
        Command::Shrink(arguments) => shrink::run(arguments),
        Command::Audit(arguments) => audit::run(arguments),
        Command::Compare(arguments) => compare::run(arguments),
        Command::Model(arguments) => model::run(arguments),
        Command::Replay(arguments) => replay::run(arguments),
        Command::Bisect(arguments) => bisect::run(arguments),
        Command::Corpus(arguments) => corpus::run(arguments),
        Command::Perplexity(arguments) => perplexity::run(arguments),
    }
}
