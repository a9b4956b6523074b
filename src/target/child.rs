//! A child process that runs llama.cpp: how it is started, watched and buried.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::watch::Watch;
use crate::case::Knob;
use crate::error::{Error, IoContext, Result};
use crate::result::{Failure, FailureKind, Stage, Stop};
use crate::sys::{host, interrupt};

/// The usual limit of a main thread, so that a tokenizer overflows here when it would for a user.
const STACK_BYTES: libc::rlim_t = 8 << 20;
const LOG_LINES: usize = 12;
const LOG_BYTES: u64 = 16 << 10;

/// Killed when dropped, and when the thread that started it ends.
pub struct Child {
    pub process: std::process::Child,
    log: File,
    /// Where the log of the current request starts.
    log_start: u64,
    earlier_memory_kills: u64,
    /// Whether dropping it waits until it has gone, and its memory is free.
    pub is_awaited: bool,
}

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

impl Child {
    /// Sends the command's output to a nameless log in `scratch`, and lets it inherit `descriptors`.
    pub fn spawn(command: &mut Command, scratch: &Path, descriptors: Vec<RawFd>) -> Result<Child> {
        let log = tempfile::tempfile_in(scratch).cannot("make a scratch file in", scratch)?;
        let share = || log.try_clone().cannot("share a scratch file in", scratch);
        // Its own process group keeps Ctrl-C from looking like a crash.
        command.stdout(share()?).stderr(share()?).process_group(0);
        let parent = std::process::id();
        // SAFETY: only async-signal-safe calls are made between fork and exec.
        unsafe { command.pre_exec(move || confine(parent, &descriptors)) };
        let earlier_memory_kills = host::memory_kills();
        let process = command.spawn().cannot("run", command.get_program())?;
        // When memory runs out, the kernel should take a worker and not the fuzzer.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", process.id()), "1000");
        Ok(Child { process, log, log_start: 0, earlier_memory_kills, is_awaited: true })
    }

    fn log_length(&self) -> u64 {
        self.log.metadata().map_or(0, |metadata| metadata.len())
    }

    /// Forgets the output so far. Call it only while the child is idle.
    pub fn mark_log(&mut self) {
        self.log_start = self.log_length();
        if self.log_start > 1 << 20 && self.log.set_len(0).and_then(|()| io::Seek::rewind(&mut self.log)).is_ok() {
            self.log_start = 0;
        }
    }

    /// The last `bytes` of the output since the mark.
    pub fn output(&self, bytes: u64) -> String {
        let end = self.log_length();
        let start = self.log_start.max(end.saturating_sub(bytes)).min(end);
        let mut text = vec![0; (end - start) as usize];
        let _ = self.log.read_exact_at(&mut text, start);
        String::from_utf8_lossy(&text).into_owned()
    }

    pub fn failure(&self, kind: FailureKind, stage: Stage, message: String) -> Failure {
        Failure::new(kind, stage, message, last_lines(&self.output(LOG_BYTES)))
    }

    /// Says how a child that has stopped answering ended, and ends it if it hasn't.
    pub fn death(&mut self, stage: Stage) -> Failure {
        let patience = std::time::Instant::now() + Duration::from_secs(5);
        while matches!(self.process.try_wait(), Ok(None)) && std::time::Instant::now() < patience {
            std::thread::sleep(Duration::from_micros(200));
        }
        let _ = self.process.kill();
        let status = self.process.wait().unwrap_or_default();
        let signal = status.signal();
        let (kind, message) = match signal {
            Some(libc::SIGKILL) if host::memory_kills() > self.earlier_memory_kills => {
                (FailureKind::OutOfMemory, "killed for lack of memory".into())
            }
            Some(signal) => (FailureKind::Crash, format!("killed by {}", signal_name(signal))),
            None => (FailureKind::Crash, format!("exited with code {}", status.code().unwrap_or_default())),
        };
        let failure = Failure { signal, ..self.failure(kind, stage, message) };
        // Short of memory or not, a program has no business with a bad address.
        if matches!(signal, Some(libc::SIGSEGV | libc::SIGBUS)) { Failure { kind, ..failure } } else { failure }
    }

    /// Call this each time a wait of one tick brought nothing.
    pub fn check(&self, watch: &mut Watch, stage: Stage) -> Result<(), Stop> {
        if interrupt::requested() {
            return Err(Error::Interrupted.into());
        }
        match watch.tick(host::activity(self.process.id())) {
            Some(message) => Err(self.failure(FailureKind::Hang, stage, message).into()),
            None => Ok(()),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        static DYING: Mutex<Vec<u32>> = Mutex::new(Vec::new());
        let _ = self.process.kill();
        if self.is_awaited {
            let _ = self.process.wait();
        } else if matches!(self.process.try_wait(), Ok(None)) {
            let mut dying = DYING.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: these are our own children, and nothing else waits for them.
            dying.retain(|process| unsafe { libc::waitpid(*process as i32, std::ptr::null_mut(), libc::WNOHANG) } == 0);
            dying.push(self.process.id());
        }
    }
}

/// The end of a log, safe to print.
pub fn last_lines(log: &str) -> Vec<String> {
    let printable = |line: &str| line.chars().filter(|c| !c.is_control()).take(400).collect::<String>();
    let shown = log.lines().rev().map(printable).filter(|line| !line.trim().is_empty());
    let mut lines: Vec<String> = shown.take(LOG_LINES).collect();
    lines.reverse();
    lines
}

fn confine(parent: u32, descriptors: &[RawFd]) -> io::Result<()> {
    // SAFETY: plain system calls on this process's own limits and descriptors.
    unsafe {
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        if libc::getppid() as u32 != parent {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        for (resource, wanted) in [(libc::RLIMIT_STACK, STACK_BYTES), (libc::RLIMIT_CORE, 0)] {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            libc::getrlimit(resource, &mut limit);
            limit.rlim_cur = wanted.min(limit.rlim_max);
            libc::setrlimit(resource, &limit);
        }
        for descriptor in descriptors {
            libc::fcntl(*descriptor, libc::F_SETFD, 0);
        }
    }
    Ok(())
}

fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), String::from)
}
