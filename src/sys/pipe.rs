//! Pipes that are waited on for a limited time.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

/// Holds the logits of a small run, so that its worker needn't wait for the reader.
#[cfg(target_os = "linux")]
const CAPACITY: usize = 256 << 10;

/// A read or a write that can't begin within the time limit fails with `TimedOut`.
pub struct Timed<P> {
    pipe: P,
    limit: Duration,
}

impl<P: AsFd> Timed<P> {
    pub fn new(pipe: P, limit: Duration) -> io::Result<Timed<P>> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        #[cfg(target_os = "linux")]
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, CAPACITY);
        Ok(Timed { pipe, limit })
    }

    fn when_ready(&mut self, event: PollFlags, mut call: impl FnMut(&mut P) -> io::Result<usize>) -> io::Result<usize> {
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

impl<P: AsFd + Read> Read for Timed<P> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |pipe| pipe.read(bytes))
    }
}

impl<P: AsFd + Write> Write for Timed<P> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, |pipe| pipe.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
