//! A child process that runs llama.cpp: the environment that it gets, and what its silence or its death means.

use std::collections::BTreeMap;
use std::process::Command;

use super::watch::Watch;
use crate::case::Knob;
use crate::result::{Failure, FailureKind, Stage, Stop};
use crate::sys::{Child, Ending, crash, interrupt};

const LOG_LINES: usize = 12;
const BACKTRACE_FRAMES: usize = 16;
const LOG_BYTES: u64 = 16 << 10;

/// Gives a command the side's variables, and none that would change llama.cpp's settings unseen.
pub fn set_environment(command: &mut Command, variables: &BTreeMap<String, String>) {
    for (name, _) in std::env::vars_os() {
        let is_knob = |name| Knob::named(name).is_some_and(|knob| knob.is_switch() && !knob.presents_devices());
        if name.to_str().is_some_and(|name| name.starts_with("LLAMA_ARG_") || is_knob(name)) {
            command.env_remove(name);
        }
    }
    // An abort would otherwise start gdb, and threads that spin while they wait crawl on busy cores.
    command.env("GGML_NO_BACKTRACE", "1").env("OMP_WAIT_POLICY", "passive").env("KMP_BLOCKTIME", "0").envs(variables);
}

pub fn failure(child: &Child, kind: FailureKind, stage: Stage, message: String) -> Failure {
    let output = child.output(LOG_BYTES);
    let frames = output.lines().filter_map(|line| line.strip_prefix(crash::FRAME_MARK)).filter(|name| !name.is_empty());
    let mut backtrace: Vec<String> = frames.map(printable).collect();
    backtrace.dedup();
    backtrace.truncate(BACKTRACE_FRAMES);
    Failure { backtrace, ..Failure::new(kind, stage, message, last_lines(&output)) }
}

/// Says how a child that has stopped answering ended, and ends it if it hasn't.
pub fn death(child: &mut Child, stage: Stage) -> Failure {
    match child.ending() {
        Ending::Exited(code) => failure(child, FailureKind::Crash, stage, format!("exited with code {code}")),
        Ending::OutOfMemory => failure(child, FailureKind::OutOfMemory, stage, "killed for lack of memory".into()),
        Ending::Killed { signal, name, is_bad_address } => {
            let failure = failure(child, FailureKind::Crash, stage, format!("killed by {name}"));
            // Short of memory or not, a program has no business with a bad address.
            let kind = if is_bad_address { FailureKind::Crash } else { failure.kind };
            Failure { kind, signal: Some(signal), ..failure }
        }
    }
}

/// Call this each time a wait of one tick brought nothing.
pub fn check(child: &Child, watch: &mut Watch, stage: Stage) -> Result<(), Stop> {
    interrupt::check()?;
    match watch.tick(child.activity()) {
        Some(message) => Err(failure(child, FailureKind::Hang, stage, message).into()),
        None => Ok(()),
    }
}

/// The end of a log, safe to print.
pub fn last_lines(log: &str) -> Vec<String> {
    let shown =
        log.lines().rev().map(printable).filter(|line| !line.trim().is_empty() && !line.starts_with(crash::FRAME_MARK));
    let mut lines: Vec<String> = shown.take(LOG_LINES).collect();
    lines.reverse();
    lines
}

fn printable(line: &str) -> String {
    line.chars().filter(|c| !c.is_control()).take(400).collect()
}
