//! Asks one of a build's programs which flags it takes.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::{Setup, locate};
use crate::case::Help;
use crate::error::Result;
use crate::sys::{Child, interrupt};

/// A program may open its devices first.
const HELP_TIME: Duration = Duration::from_secs(30);
const MAX_HELP_BYTES: u64 = 1 << 20;

/// Empty where the program doesn't run. Its build may still be of use, through its library.
pub fn help_of(program: &str, setup: &Setup) -> Result<Help> {
    let (parts, no_variables) = (locate::locate(program)?, BTreeMap::new());
    let mut command = Command::new(program);
    parts.prepare(&mut command, &no_variables)?;
    command.arg("--help").stdin(Stdio::null());
    let Ok(mut child) = Child::spawn(command, &setup.cache) else { return Ok(Help::default()) };
    child.wait_at_most(HELP_TIME);
    interrupt::check()?;
    Ok(Help::parse(&child.output(MAX_HELP_BYTES)))
}
