//! Runs a finding's own reproducer script, to record what it prints.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::build::Setup;
use super::child::Child;
use super::watch::TICK;
use crate::error::Result;
use crate::sys::interrupt;

const MAX_OUTPUT_BYTES: u64 = 8 << 10;

/// Its output, and a last line that says how it ended.
pub fn run_script(script: &Path, arguments: &[&Path], limit: Duration, setup: &Setup) -> Result<String> {
    let mut command = Command::new("bash");
    let mut child = Child::spawn(command.arg(script).args(arguments).stdin(Stdio::null()), &setup.cache, Vec::new())?;
    let deadline = Instant::now() + limit;
    let ending = loop {
        match child.process.try_wait() {
            Ok(Some(status)) => break format!("exit code {}", status.code().unwrap_or(125)),
            Ok(None) if Instant::now() < deadline && !interrupt::requested() => std::thread::sleep(TICK / 10),
            _ => {
                // SAFETY: the child leads its own process group, which holds the programs that it started.
                unsafe { libc::killpg(child.process.id() as i32, libc::SIGKILL) };
                break format!("stopped unfinished after {} s", limit.as_secs());
            }
        }
    };
    interrupt::check()?;
    Ok(format!("{}{ending}\n", child.output(MAX_OUTPUT_BYTES)))
}
