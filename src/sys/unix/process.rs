//! How a child is confined, ended and reaped.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Mutex, PoisonError};

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};

use crate::sys::Ending;

/// The usual limit of a main thread, so that a tokenizer overflows here when it would for a user.
pub(super) const STACK_BYTES: u64 = 8 << 20;
/// Whether the system tells a process that sleeps from one that waits for a core.
pub const TELLS_ACTIVITY: bool = true;

pub fn own_program() -> io::Result<Command> {
    // This link still leads to the running program after a newer one has been installed over it.
    let own = Some(PathBuf::from("/proc/self/exe")).filter(|link| link.exists());
    let mut command = Command::new(own.map_or_else(std::env::current_exe, Ok)?);
    command.arg0("pplfuzz");
    Ok(command)
}

/// A child, and all that it starts.
pub struct Group {
    earlier_memory_kills: u64,
}

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<(Child, Group)> {
        // Its own process group keeps Ctrl-C from looking like a crash.
        command.process_group(0);
        let parent = rustix::process::getpid();
        // SAFETY: only async-signal-safe calls are made between fork and exec.
        unsafe { command.pre_exec(move || confine(parent)) };
        let group = Group { earlier_memory_kills: memory_kills() };
        let child = command.spawn()?;
        // When memory runs out, the kernel should take a worker and not the fuzzer.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), "1000");
        Ok((child, group))
    }

    /// The child must not have been waited for, or its number may be another's.
    pub fn kill(&self, child: &mut Child) {
        let _ = rustix::process::kill_process_group(Pid::from_child(child), Signal::KILL);
    }

    pub fn ending(&self, status: ExitStatus) -> Ending {
        match status.signal() {
            Some(libc::SIGKILL) if memory_kills() > self.earlier_memory_kills => Ending::OutOfMemory,
            Some(signal) => Ending::Killed {
                signal,
                name: signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), String::from),
                is_bad_address: matches!(signal, libc::SIGSEGV | libc::SIGBUS),
            },
            None => Ending::Exited(status.code().unwrap_or_default()),
        }
    }

    pub fn reap_later(&self, child: &Child) {
        static DYING: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
        let mut dying = DYING.lock().unwrap_or_else(PoisonError::into_inner);
        dying.retain(|process| matches!(rustix::process::waitpid(Some(*process), WaitOptions::NOHANG), Ok(None)));
        dying.push(Pid::from_child(child));
    }
}

/// Processes that the kernel has killed for lack of memory since it started.
fn memory_kills() -> u64 {
    let counts = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counts.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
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
