//! A child process that runs llama.cpp: the environment that it gets, and what its silence or its death means.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

use regex::Regex;

use super::watch::Watch;
use crate::case::Knob;
use crate::result::{Failure, FailureKind, Stage, Stop};
use crate::sys::{Child, Ending, crash, interrupt};

const LOG_LINES: usize = 12;
const BACKTRACE_FRAMES: usize = 16;
const LOG_BYTES: u64 = 16 << 10;
/// With these words a fork turns settings or a model down only when it comes to use them, by an error or by an abort.
const LATE_REFUSALS: [&str; 3] = ["is not a supported combination", "cannot fix it", "is not compatible with LoRA"];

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
    let refusal = output.lines().find(|line| LATE_REFUSALS.iter().any(|words| line.contains(words)));
    if let Some(line) = refusal.filter(|_| kind != FailureKind::Hang) {
        return Failure::new(FailureKind::Unsupported, stage, printable(line.trim_matches(['=', ' '])), Vec::new());
    }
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
            let kind = if is_bad_address && failure.kind == FailureKind::OutOfMemory {
                FailureKind::Crash
            } else {
                failure.kind
            };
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
    // A fork may print a backtrace of its own whatever it is told, by gdb or by glibc, which would bury the cause.
    static FRAME: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^#\d+ .* in |^\[(Inferior|New LWP|Thread debugging)|\[0x[0-9a-f]+\]$").expect("a valid pattern")
    });
    let is_frame = |line: &str| line.starts_with(crash::FRAME_MARK) || FRAME.is_match(line);
    let shown = log.lines().rev().map(printable).filter(|line| !line.trim().is_empty() && !is_frame(line));
    let mut lines: Vec<String> = shown.take(LOG_LINES).collect();
    lines.reverse();
    lines
}

fn printable(line: &str) -> String {
    line.chars().filter(|c| !c.is_control()).take(400).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_backtrace_that_llama_cpp_prints_itself_is_not_taken_for_its_last_words() {
        let log = "ggml.c:9: fatal error\n#3  0x0000556 in ggml_abort ()\n./libggml.so(ggml_abort+0x10)[0x7f3a]\n";
        assert_eq!(super::last_lines(log), ["ggml.c:9: fatal error"]);
    }
}
