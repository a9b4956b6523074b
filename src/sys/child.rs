//! A child process whose output is logged, and which ends when its parent does.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

use super::{host, interrupt};
use crate::error::{IoContext, Result};

/// The usual limit of a main thread, so that a tokenizer overflows here when it would for a user.
pub(super) const STACK_BYTES: u64 = 8 << 20;
/// How long a child that has closed its pipes may take to end.
const EXIT_TIME: Duration = Duration::from_secs(5);

/// Killed when dropped, with all that it started, and when the thread that started it ends.
pub struct Child {
    process: std::process::Child,
    log: File,
    /// Where the log of the current request starts.
    log_start: u64,
    earlier_memory_kills: u64,
    /// Whether dropping it waits until it has gone, and its memory is free.
    pub is_awaited: bool,
}

/// How a child ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(i32),
    OutOfMemory,
    Killed { signal: i32, name: String, is_bad_address: bool },
}

pub struct Activity {
    pub cpu_time: Duration,
    /// It could run, or is waiting for the disk.
    pub waits_for_machine: bool,
}

impl Child {
    /// The name by which a program opens its standard input.
    pub const INPUT: &str = "/dev/stdin";

    /// A command that runs this very program again.
    pub fn own_program() -> Result<Command> {
        // This link still leads to the running program after a newer one has been installed over it.
        let own = Some(PathBuf::from("/proc/self/exe")).filter(|link| link.exists());
        let mut command = Command::new(own.map_or_else(std::env::current_exe, Ok).cannot("find", "this program")?);
        command.arg0("pplfuzz");
        Ok(command)
    }

    /// Lets the command inherit a pipe, and returns the name by which it can open that.
    pub fn share(command: &mut Command, pipe: PipeWriter) -> impl AsRef<OsStr> + use<> {
        let name = format!("/dev/fd/{}", pipe.as_raw_fd());
        // SAFETY: one async-signal-safe call is made between fork and exec.
        unsafe { command.pre_exec(move || Ok(rustix::io::fcntl_setfd(&pipe, rustix::io::FdFlags::empty())?)) };
        name
    }

    /// Sends all of the command's output to a nameless log in `scratch`.
    pub fn spawn(command: Command, scratch: &Path) -> Result<Child> {
        Child::spawn_logged(command, scratch, false)
    }

    /// Logs only standard error, and returns the pipes to standard input and from standard output.
    pub fn spawn_piped(mut command: Command, scratch: &Path) -> Result<(Child, ChildStdin, ChildStdout)> {
        command.stdin(Stdio::piped());
        let mut child = Child::spawn_logged(command, scratch, true)?;
        let pipes = child.process.stdin.take().zip(child.process.stdout.take());
        let (input, output) = pipes.expect("both streams were asked for as pipes");
        Ok((child, input, output))
    }

    /// Takes the command, since it holds the child's ends of any pipes, and while it does a death would go unseen.
    fn spawn_logged(mut command: Command, scratch: &Path, pipes_output: bool) -> Result<Child> {
        let log = tempfile::tempfile_in(scratch).cannot("make a scratch file in", scratch)?;
        let share = || log.try_clone().cannot("share a scratch file in", scratch);
        command.stdout(if pipes_output { Stdio::piped() } else { share()?.into() }).stderr(share()?);
        // Its own process group keeps Ctrl-C from looking like a crash.
        command.process_group(0);
        let parent = rustix::process::getpid();
        // SAFETY: only async-signal-safe calls are made between fork and exec.
        unsafe { command.pre_exec(move || confine(parent)) };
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

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// `None` where the system doesn't tell.
    pub fn activity(&self) -> Option<Activity> {
        let (mut system, id) = (System::new(), sysinfo::Pid::from_u32(self.process.id()));
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, wanted);
        system.process(id).map(|process| Activity {
            cpu_time: Duration::from_millis(process.accumulated_cpu_time()),
            waits_for_machine: matches!(process.status(), ProcessStatus::Run | ProcessStatus::UninterruptibleDiskSleep),
        })
    }

    /// Says whether it has ended.
    pub fn wait_at_most(&mut self, time: Duration) -> bool {
        let start = Instant::now();
        while self.is_running() && start.elapsed() < time && !interrupt::requested() {
            std::thread::sleep((start.elapsed() / 16).clamp(Duration::from_micros(200), Duration::from_millis(20)));
        }
        !self.is_running()
    }

    /// Says how a child that has stopped answering ended, and ends it if it hasn't.
    pub fn ending(&mut self) -> Ending {
        self.wait_at_most(EXIT_TIME);
        self.kill();
        let status = self.process.wait().unwrap_or_default();
        match status.signal() {
            Some(libc::SIGKILL) if host::memory_kills() > self.earlier_memory_kills => Ending::OutOfMemory,
            Some(signal) => Ending::Killed {
                signal,
                name: signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), String::from),
                is_bad_address: matches!(signal, libc::SIGSEGV | libc::SIGBUS),
            },
            None => Ending::Exited(status.code().unwrap_or_default()),
        }
    }

    fn kill(&mut self) {
        // Once the child has been waited for, its number may be another's.
        if self.is_running() {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        static DYING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
        self.kill();
        // A process that is stuck in a driver can't be killed, and must not hold up the end of a command.
        if self.is_awaited && !interrupt::requested() {
            let _ = self.process.wait();
        } else if self.is_running() {
            let mut dying = DYING.lock().unwrap_or_else(PoisonError::into_inner);
            dying.retain(|process| matches!(rustix::process::waitpid(Some(*process), WaitOptions::NOHANG), Ok(None)));
            dying.push(Pid::from_child(&self.process));
        }
    }
}

fn confine(parent: Pid) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    if rustix::process::getppid() != Some(parent) {
        return Err(io::ErrorKind::BrokenPipe.into());
    }
    for (resource, wanted) in [(Resource::Stack, STACK_BYTES), (Resource::Core, 0)] {
        let maximum = rustix::process::getrlimit(resource).maximum;
        let current = Some(wanted.min(maximum.unwrap_or(u64::MAX)));
        let _ = rustix::process::setrlimit(resource, Rlimit { current, maximum });
    }
    Ok(())
}
