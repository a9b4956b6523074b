//! The parent's hold on one worker: what it has loaded, and how it is asked.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::time::{Duration, Instant};

use super::launcher::{Connection, Launcher};
use crate::case::{Model, Text};
use crate::error::Result;
use crate::result::{FailureKind, Logits, Stage, Stop, Tokens};
use crate::sys::{interrupt, terminal};
use crate::target::watch::{Allowance, Watch};
use crate::target::{Vocabulary, process, profile};
use crate::worker::protocol::{self, Request, Response, Settings};

pub struct Worker {
    connection: Connection,
    verbose: bool,
    /// Whether its greeting and its answer to `Start` are still to be read.
    starting: bool,
    trials: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub model: Option<(Model, Settings)>,
    pub vocabulary: Option<Vocabulary>,
    /// The last text, whether its special tokens were parsed, and its tokens.
    pub tokenized: Option<((Text, bool), Tokens)>,
    pub context: Option<Settings>,
    pub contexts: u32,
    /// It has the shaders that were compiled before then.
    pub shaders_as_of: Instant,
}

/// The pipes, retried each tick for as long as the child is well.
struct Watched<'a> {
    connection: &'a mut Connection,
    watch: Watch,
    stage: Stage,
    stop: Option<Stop>,
    trials: &'a mut Vec<String>,
}

impl Watched<'_> {
    fn retry(&mut self, mut call: impl FnMut(&mut Connection) -> io::Result<usize>) -> io::Result<usize> {
        loop {
            match call(self.connection) {
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    self.stop = process::check(&self.connection.child, &mut self.watch, self.stage).err();
                    if self.stop.is_some() {
                        return Err(error);
                    }
                }
                result => return result,
            }
        }
    }

    /// The next response that is an answer, and no mere sign of life.
    fn answer(&mut self, mut logits: Option<&mut Logits>) -> Result<Response, Stop> {
        loop {
            match protocol::receive(self).map_err(|_| self.why_it_ended())? {
                Response::CallEnded => self.watch.call_ended(),
                Response::OperationEnded => self.watch.operation_ended(),
                Response::Trying { trial, is_on_gpu } => {
                    self.trials.push(trial);
                    self.watch = Watch::new(Duration::ZERO, Allowance::usual(is_on_gpu));
                }
                Response::Row { row, logits: bytes } => {
                    logits.iter_mut().try_for_each(|kept| kept.insert(row, &bytes))?
                }
                answer => return Ok(answer),
            }
            // Reads that keep succeeding never reach the check in `retry`.
            interrupt::check()?;
        }
    }

    fn why_it_ended(&mut self) -> Stop {
        let stop = self.stop.take().unwrap_or_else(|| process::death(&mut self.connection.child, self.stage).into());
        // A signal to our whole process group can reach a worker that is just starting.
        interrupt::check().map_or_else(Stop::Error, |()| stop)
    }
}

impl Read for Watched<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.retry(|connection| connection.responses.read(bytes))
    }
}

impl Write for Watched<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|connection| connection.requests.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Worker {
    /// Returns at once; [`Worker::wait_until_ready`] must come before any question.
    pub fn start(launcher: &Launcher, environment: BTreeMap<String, String>, is_spare: bool) -> Result<Worker, Stop> {
        Ok(Worker {
            connection: launcher.launch(&environment, is_spare)?,
            verbose: launcher.setup.verbose,
            starting: true,
            trials: Vec::new(),
            environment,
            model: None,
            vocabulary: None,
            tokenized: None,
            context: None,
            contexts: 0,
            shaders_as_of: Instant::now(),
        })
    }

    pub fn ready(launcher: &Launcher, environment: &BTreeMap<String, String>) -> Result<Worker, Stop> {
        let mut worker = Worker::start(launcher, environment.clone(), false)?;
        worker.wait_until_ready(launcher).map(|()| worker)
    }

    /// Those that it announced while probing.
    pub fn trials(self) -> Vec<String> {
        self.trials
    }

    pub fn wait_until_ready(&mut self, launcher: &Launcher) -> Result<(), Stop> {
        if std::mem::take(&mut self.starting) {
            let start = Instant::now();
            let started = self.exchange(Stage::Load, Watch::generous(), |pipes| {
                // Byte by byte, so that nothing of the first message is lost with this buffer.
                let version = protocol::greeting(&mut BufReader::with_capacity(1, &mut *pipes));
                launcher.check_version(version.map_err(|_| pipes.why_it_ended())?)?;
                pipes.answer(None)
            })?;
            profile::add(None, start.elapsed());
            if let Response::Started { libraries } = started {
                launcher.check_libraries(&libraries)?;
            }
        }
        Ok(())
    }

    /// Lets the worker take its time to die. A device's driver needs most of a second.
    pub fn reap_later(&mut self) {
        self.connection.child.is_awaited = false;
    }

    /// Any rows that come before the answer go to `logits`.
    pub fn ask(
        &mut self,
        request: &Request,
        stage: Stage,
        watch: Watch,
        logits: Option<&mut Logits>,
    ) -> Result<Response, Stop> {
        let start = Instant::now();
        self.connection.child.mark_log();
        let response = self.exchange(stage, watch, |pipes| {
            protocol::send(pipes, request).map_err(|_| pipes.why_it_ended())?;
            pipes.answer(logits)
        });
        profile::add(Some(stage), start.elapsed());
        response
    }

    fn exchange(
        &mut self,
        stage: Stage,
        watch: Watch,
        talk: impl FnOnce(&mut Watched) -> Result<Response, Stop>,
    ) -> Result<Response, Stop> {
        let response =
            talk(&mut Watched { connection: &mut self.connection, watch, stage, stop: None, trials: &mut self.trials });
        let child = &self.connection.child;
        if self.verbose {
            terminal::log(&child.output(u64::MAX));
        }
        match response? {
            Response::Refused(cause) => Err(process::failure(child, FailureKind::Refused, stage, cause).into()),
            Response::Unsupported(cause) => Err(Stop::unsupported(stage, cause)),
            response => Ok(response),
        }
    }

    pub fn garbled(&self, stage: Stage) -> Stop {
        process::failure(&self.connection.child, FailureKind::Crash, stage, "answered with nonsense".into()).into()
    }
}
