//! Runs a finding's own reproducer script, to record what it prints.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::Setup;
use super::watch::TICK;
use crate::error::Result;
use crate::sys::{Child, Ending, interrupt};

const MAX_OUTPUT_BYTES: u64 = 8 << 10;

/// Its output, and a last line that says how it ended.
pub fn run_script(script: &Path, arguments: &[&Path], limit: Duration, setup: &Setup) -> Result<String> {
    let mut command = Command::new("bash");
    command.arg(script).args(arguments).stdin(Stdio::null());
    let (mut child, deadline) = (Child::spawn(command, &setup.cache)?, Instant::now() + limit);
    while child.is_running() && Instant::now() < deadline && !interrupt::requested() {
        std::thread::sleep(TICK / 10);
    }
    let ending = match (!child.is_running()).then(|| child.ending()) {
        Some(Ending::Exited(code)) => format!("exit code {code}"),
        Some(_) => "exit code 125".into(),
        None => format!("stopped unfinished after {} s", limit.as_secs()),
    };
    interrupt::check()?;
    Ok(format!("{}{ending}\n", child.output(MAX_OUTPUT_BYTES)))
}
