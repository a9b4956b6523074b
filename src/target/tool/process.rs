//! One run of one of a build's programs. Its input has no name and its results come through a pipe, so it leaves
//! nothing behind, and no file grows with the text.

use std::io::{self, PipeReader, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use super::output;
use crate::error::{IoContext, Result};
use crate::result::{Failure, FailureKind, Stage, Stop};
use crate::sys::terminal;
use crate::target::Setup;
use crate::target::child::{self, Child};
use crate::target::watch::{TICK, Watch};

/// The name by which a program opens its input.
pub const INPUT: &str = "/dev/stdin";
const MAX_LOG_BYTES: u64 = 1 << 30;

/// Reading from it gives what the program writes to the pipe.
pub struct Process {
    child: Child,
    pipe: PipeReader,
    watch: Watch,
    stop: Option<Stop>,
    verbose: bool,
}

/// A program that has ended by itself.
pub struct Ended {
    child: Child,
    pub status: ExitStatus,
    pub log: String,
}

impl Process {
    /// `pipe_flag` is the flag that tells the program where to write.
    pub fn start(
        mut command: Command,
        input: &[u8],
        pipe_flag: Option<&str>,
        watch: Watch,
        setup: &Setup,
    ) -> Result<Process> {
        let mut file = tempfile::tempfile_in(&setup.cache).cannot("make a scratch file in", &setup.cache)?;
        file.write_all(input).and_then(|()| file.rewind()).cannot("write a text to", &setup.cache)?;
        // Even a program that never writes to the pipe holds it, so that its end is seen at once.
        let (pipe, theirs) = io::pipe().cannot("make a pipe for", command.get_program())?;
        if let Some(flag) = pipe_flag {
            command.arg(flag).arg(format!("/dev/fd/{}", theirs.as_raw_fd()));
        }
        let child = Child::spawn(command.stdin(file), &setup.cache, vec![theirs.as_raw_fd()])?;
        Ok(Process { child, pipe, watch, stop: None, verbose: setup.verbose })
    }

    /// Keeps the program's output out of the verbose log.
    pub fn quiet(self) -> Process {
        Process { verbose: false, ..self }
    }

    fn check(&mut self) {
        self.stop = self.child.check(&mut self.watch, Stage::Decode).err();
    }

    /// Waits for the end, and drops whatever is still written to the pipe.
    pub fn finish(mut self) -> Result<Ended, Stop> {
        let _ = io::copy(&mut self, &mut io::sink());
        let mut checked = Instant::now();
        while self.stop.is_none() && matches!(self.child.process.try_wait(), Ok(None)) {
            std::thread::sleep(Duration::from_micros(200));
            if checked.elapsed() >= TICK {
                checked = Instant::now();
                self.check();
            }
        }
        let log = self.child.output(MAX_LOG_BYTES);
        if self.verbose {
            terminal::log(&log);
        }
        match self.stop {
            Some(Stop::Failed(mut hang)) => {
                hang.stage = output::stage(&log);
                Err(hang.into())
            }
            Some(stop) => Err(stop),
            None => Ok(Ended { status: self.child.process.wait().unwrap_or_default(), child: self.child, log }),
        }
    }
}

impl Read for Process {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.stop.is_none() {
            let mut wanted = libc::pollfd { fd: self.pipe.as_raw_fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: the pointer is to one live `pollfd`.
            if unsafe { libc::poll(&mut wanted, 1, TICK.as_millis() as i32) } > 0 {
                return self.pipe.read(bytes);
            }
            // Something that the program started may hold the pipe after the program has gone.
            if matches!(self.child.process.try_wait(), Ok(Some(_))) && unsafe { libc::poll(&mut wanted, 1, 0) } == 0 {
                return Ok(0);
            }
            self.check();
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Ended {
    /// What went wrong, given that the results aren't there.
    pub fn failure(mut self) -> Failure {
        let stage = output::stage(&self.log);
        if let Some(objection) = output::objection(&self.log) {
            return Failure::new(FailureKind::Unsupported, stage, objection, Vec::new());
        }
        let (message, log) = match (output::refusal(&self.log), self.status.code()) {
            (Some(log), _) => ("llama.cpp gave up", log),
            (_, Some(0)) => ("exited with code 0, but without its results", &self.log[..]),
            (_, Some(1)) => ("exited with code 1", &self.log[..]),
            _ => return self.child.death(stage),
        };
        Failure::new(FailureKind::Refused, stage, message.into(), child::last_lines(log))
    }
}
