//! How a child is confined and ended, and what its exit code means.

use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use windows_sys::Win32::System::Diagnostics::Debug::{SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SetErrorMode};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation, SetInformationJobObject,
    TerminateJobObject,
};
use windows_sys::Win32::System::Threading::CREATE_NEW_PROCESS_GROUP;

use crate::sys::Ending;

/// Whether the system tells a process that sleeps from one that waits for a core.
pub const TELLS_ACTIVITY: bool = false;
/// The exit code of `abort` in the older C runtime.
pub(super) const ABORTED: u32 = 3;
const NO_MEMORY: [u32; 2] = [0xC000_0017, 0xC000_012D];
const SIGSEGV: i32 = 11;

/// Each exit code of a crash, its name, and the number of the signal that Linux would send.
const CRASHES: &[(u32, &str, i32)] = &[
    (ABORTED, "abort()", 6),
    (0xC000_0005, "STATUS_ACCESS_VIOLATION", SIGSEGV),
    (0xC000_0006, "STATUS_IN_PAGE_ERROR", 7),
    (0xC000_001D, "STATUS_ILLEGAL_INSTRUCTION", 4),
    (0xC000_0094, "STATUS_INTEGER_DIVIDE_BY_ZERO", 8),
    (0xC000_00FD, "STATUS_STACK_OVERFLOW", SIGSEGV),
    (0xC000_0374, "STATUS_HEAP_CORRUPTION", 6),
    (0xC000_0409, "STATUS_STACK_BUFFER_OVERRUN, which is how abort() ends", 6),
    (0xE06D_7363, "an uncaught C++ exception", 6),
];

pub fn own_program() -> io::Result<Command> {
    std::env::current_exe().map(Command::new)
}

/// A child, and all that it starts: a job, which ends with this process too.
pub struct Group(OwnedHandle);

impl Group {
    pub fn spawn(command: &mut Command) -> io::Result<(Child, Group)> {
        // SAFETY: the job's handle is checked and then owned, and the limits have the size that is given.
        unsafe {
            // Children inherit this, and a crash would otherwise wait for a click.
            SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
            let job = CreateJobObjectW(std::ptr::null(), std::ptr::null());
            if job.is_null() {
                return Err(io::Error::last_os_error());
            }
            let group = Group(OwnedHandle::from_raw_handle(job));
            let mut limits: JOBOBJECT_EXTENDED_LIMIT_INFORMATION = std::mem::zeroed();
            limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
            let size = size_of_val(&limits) as u32;
            SetInformationJobObject(job, JobObjectExtendedLimitInformation, (&raw const limits).cast(), size);
            // Its own process group keeps Ctrl-C from looking like a crash.
            let child = command.creation_flags(CREATE_NEW_PROCESS_GROUP).spawn()?;
            AssignProcessToJobObject(job, child.as_raw_handle());
            Ok((child, group))
        }
    }

    pub fn kill(&self, child: &mut Child) {
        // SAFETY: the handle is open.
        unsafe { TerminateJobObject(self.0.as_raw_handle(), 1) };
        let _ = child.kill();
    }

    pub fn ending(&self, status: ExitStatus) -> Ending {
        let code = status.code().unwrap_or_default();
        match CRASHES.iter().find(|crash| crash.0 == code as u32) {
            Some(&(_, name, signal)) => Ending::Killed { signal, name: name.into(), is_bad_address: signal == SIGSEGV },
            None if NO_MEMORY.contains(&(code as u32)) => Ending::OutOfMemory,
            None => Ending::Exited(code),
        }
    }

    /// Closing its handle is enough.
    pub fn reap_later(&self, _: &Child) {}
}
