//! Pipes that are waited on for a limited time.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

/// Holds the logits of a small run, so that its worker needn't wait for the reader.
#[cfg(target_os = "linux")]
const CAPACITY: usize = 256 << 10;

/// A read or a write that can't begin within the time limit fails with `TimedOut`.
pub struct Timed {
    pipe: File,
    limit: Duration,
}

pub use {Timed as Reader, Timed as Writer};

impl Timed {
    pub fn new(pipe: impl Into<OwnedFd>, limit: Duration) -> io::Result<Timed> {
        let pipe = File::from(pipe.into());
        rustix::io::ioctl_fionbio(&pipe, true)?;
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, CAPACITY);
        Ok(Timed { pipe, limit })
    }

    fn when_ready(
        &mut self,
        event: PollFlags,
        mut call: impl FnMut(&mut File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&mut self.pipe) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            let limit = Timespec::try_from(self.limit).ok();
            if !matches!(rustix::event::poll(&mut [PollFd::new(&self.pipe, event)], limit.as_ref()), Ok(1)) {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Read for Timed {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |pipe| pipe.read(bytes))
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, |pipe| pipe.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A program's input, which is its standard input too, and its results, each under a name that it can open. They leave
/// nothing behind, and no file grows with the results.
pub struct Exchange {
    pub input: OsString,
    pub output: OsString,
    pub results: Reader,
}

impl Exchange {
    pub fn with(command: &mut Command, input: &[u8], scratch: &Path, limit: Duration) -> io::Result<Exchange> {
        let mut file = tempfile::tempfile_in(scratch)?;
        file.write_all(input).and_then(|()| file.rewind())?;
        // Even a program that never writes to the pipe holds it, so that its end is seen at once.
        let (ours, theirs) = io::pipe()?;
        let output = format!("/dev/fd/{}", theirs.as_raw_fd()).into();
        // SAFETY: one async-signal-safe call is made between fork and exec.
        unsafe { command.pre_exec(move || Ok(rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?)) };
        command.stdin(file);
        Ok(Exchange { input: "/dev/stdin".into(), output, results: Timed::new(ours, limit)? })
    }
}
