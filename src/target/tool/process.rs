//! One run of one of a build's programs.

use std::io::{self, Read};
use std::process::Command;
use std::time::{Duration, Instant};

use super::output;
use crate::error::{IoContext, Result};
use crate::result::{Failure, FailureKind, Stage, Stop};
use crate::sys::pipe::Exchange;
use crate::sys::{Child, Ending, terminal};
use crate::target::watch::{TICK, Watch};
use crate::target::{Setup, process};

const MAX_LOG_BYTES: u64 = 1 << 30;

/// Reading from it gives what the program writes to the pipe.
pub struct Process {
    child: Child,
    exchange: Exchange,
    watch: Watch,
    stop: Option<Stop>,
    verbose: bool,
}

/// A program that has ended by itself.
pub struct Ended {
    child: Child,
    pub ending: Ending,
    pub log: String,
}

impl Process {
    /// `flags` tell the program where its input is, and where to write.
    pub fn start(
        mut command: Command,
        input: &[u8],
        flags: [Option<&str>; 2],
        watch: Watch,
        setup: &Setup,
    ) -> Result<Process> {
        let exchange =
            Exchange::with(&mut command, input, &setup.cache, TICK).cannot("write a text to", &setup.cache)?;
        for (flag, name) in flags.into_iter().zip([&exchange.input, &exchange.output]) {
            command.args(flag.into_iter().flat_map(|flag| [flag.as_ref(), name.as_os_str()]));
        }
        let child = Child::spawn(command, &setup.cache)?;
        Ok(Process { child, exchange, watch, stop: None, verbose: setup.verbose })
    }

    /// Keeps the program's output out of the verbose log.
    pub fn quiet(self) -> Process {
        Process { verbose: false, ..self }
    }

    fn check(&mut self) {
        self.stop = process::check(&self.child, &mut self.watch, Stage::Decode).err();
    }

    /// Waits for the end, and drops whatever is still written to the pipe.
    pub fn finish(mut self) -> Result<Ended, Stop> {
        let _ = io::copy(&mut self, &mut io::sink());
        let mut checked = Instant::now();
        while self.stop.is_none() && self.child.is_running() {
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
            None => Ok(Ended { ending: self.child.ending(), child: self.child, log }),
        }
    }
}

impl Read for Process {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.stop.is_none() {
            // Something that the program started may hold the pipe after the program has gone.
            let had_ended = !self.child.is_running();
            match self.exchange.results.read(bytes) {
                Err(error) if error.kind() != io::ErrorKind::TimedOut => return Err(error),
                Err(_) if had_ended => return Ok(0),
                Err(_) => self.check(),
                read => return read,
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Ended {
    pub fn is_success(&self) -> bool {
        self.ending == Ending::Exited(0)
    }

    /// What went wrong, given that the results aren't there.
    pub fn failure(mut self) -> Failure {
        let stage = output::stage(&self.log);
        if let Some(objection) = output::objection(&self.log) {
            return Failure::new(FailureKind::Unsupported, stage, objection, Vec::new());
        }
        let (message, log) = match (output::refusal(&self.log), &self.ending) {
            (Some(log), _) => ("llama.cpp gave up", log),
            (_, Ending::Exited(0)) => ("exited with code 0, but without its results", &self.log[..]),
            (_, Ending::Exited(1)) => ("exited with code 1", &self.log[..]),
            _ => return process::death(&mut self.child, stage),
        };
        Failure::new(FailureKind::Refused, stage, message.into(), process::last_lines(log))
    }
}
