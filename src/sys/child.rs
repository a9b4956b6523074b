//! A child process whose output is logged, and which ends when its parent does.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{ChildStdin, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

use super::platform::process::{self, Group};
use super::{files, interrupt};
use crate::error::{IoContext, Result};

/// How long a child that has closed its pipes may take to end.
const EXIT_TIME: Duration = Duration::from_secs(5);

/// The command that must stand before each program of our own kind, where the kernel can't run those.
static EMULATOR: OnceLock<Vec<OsString>> = OnceLock::new();

/// Killed when dropped, with all that it started, and when the thread that started it ends.
pub struct Child {
    process: std::process::Child,
    log: File,
    /// Where the log of the current request starts.
    log_start: u64,
    group: Group,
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
    /// A command that runs this very program again.
    pub fn own_program() -> Result<Command> {
        let command = match EMULATOR.get() {
            Some(_) => std::env::current_exe().map(Child::program),
            None => process::own_program(),
        };
        command.cannot("find", "this program")
    }

    /// A command that runs one of a build's programs.
    pub fn program(path: impl AsRef<OsStr>) -> Command {
        let mut words = EMULATOR.get().into_iter().flatten().map(OsString::as_os_str).chain([path.as_ref()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);
        command
    }

    /// For a pplfuzz that was started through `runner`. If it can't start itself, that is an emulator.
    pub fn start_programs_through(runner: &[String]) {
        let own = std::env::current_exe().and_then(|own| Command::new(own).arg("--version").output());
        if !own.is_ok_and(|output| output.status.success()) {
            EMULATOR.get_or_init(|| runner.iter().map(OsString::from).collect());
        }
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
        let log = files::log_in(scratch).cannot("make a scratch file in", scratch)?;
        let share = || log.try_clone().cannot("share a scratch file in", scratch);
        command.stdout(if pipes_output { Stdio::piped() } else { share()?.into() }).stderr(share()?);
        let (process, group) = Group::spawn(&mut command).cannot("run", command.get_program())?;
        Ok(Child { process, log, log_start: 0, group, is_awaited: true })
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
        let _ = files::read_at(&self.log, &mut text, start);
        String::from_utf8_lossy(&text).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// `None` where the system doesn't tell.
    pub fn activity(&self) -> Option<Activity> {
        process::TELLS_ACTIVITY.then_some(())?;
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
        self.group.ending(self.process.wait().unwrap_or_default())
    }

    fn kill(&mut self) {
        if self.is_running() {
            self.group.kill(&mut self.process);
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        // A process that is stuck in a driver can't be killed, and must not hold up the end of a command.
        if self.is_awaited && !interrupt::requested() {
            let _ = self.process.wait();
        } else if self.is_running() {
            self.group.reap_later(&self.process);
        }
    }
}
