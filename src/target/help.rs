//! Asks one of a build's programs which flags it takes.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use super::parts::{Parts, Program};
use super::{Setup, locate};
use crate::case::{Help, split_subcommand};
use crate::error::Result;
use crate::sys::{Child, interrupt};

/// A program may open its devices first.
const HELP_TIME: Duration = Duration::from_secs(30);
const MAX_HELP_BYTES: u64 = 1 << 20;

/// Of the program that a pasted command names.
pub fn help_of(typed: &str, setup: &Setup) -> Result<Help> {
    text_of(typed, setup).map(|text| Help::parse(&text))
}

pub(super) fn text_of(typed: &str, setup: &Setup) -> Result<String> {
    let (path, subcommand) = split_subcommand(typed);
    text(&Program { path: path.into(), subcommand }, &locate::locate(typed)?, setup)
}

/// Empty where the program doesn't run. Its build may still be of use, through its library.
pub(super) fn text(program: &Program, parts: &Parts, setup: &Setup) -> Result<String> {
    let mut command = program.command();
    parts.prepare(&mut command, &BTreeMap::new())?;
    command.arg("--help").stdin(Stdio::null());
    let Ok(mut child) = Child::spawn(command, &setup.cache) else { return Ok(String::new()) };
    child.wait_at_most(HELP_TIME);
    interrupt::check()?;
    Ok(child.output(MAX_HELP_BYTES))
}
