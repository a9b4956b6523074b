//! Runs a finding's own reproducer script, to record what it prints.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::Setup;
use crate::error::{IoContext, Result};
use crate::sys::{Child, Ending, interrupt};

const MAX_OUTPUT_BYTES: u64 = 8 << 10;

/// Its output, and a last line that says how it ended.
pub fn run_script(script: &Path, arguments: &[&Path], limit: Duration, setup: &Setup) -> Result<String> {
    let mut command = Command::new("bash");
    // A script that is killed can't clear up after itself.
    let temporary = tempfile::tempdir_in(&setup.cache).cannot("make a folder in", &setup.cache)?;
    command.arg("--").arg(script).args(arguments).env("TMPDIR", temporary.path()).stdin(Stdio::null());
    let mut child = Child::spawn(command, &setup.cache)?;
    let ending = match child.wait_at_most(limit).then(|| child.ending()) {
        Some(Ending::Exited(code)) => format!("exit code {code}"),
        Some(_) => "exit code 125".into(),
        None => format!("stopped unfinished after {} s", limit.as_secs()),
    };
    interrupt::check()?;
    Ok(format!("{}{ending}\n", child.output(MAX_OUTPUT_BYTES)))
}
