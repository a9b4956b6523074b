//! The parent's hold on one worker: how it is started and asked.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use super::build::Setup;
use super::child::{self, Child};
use super::locate::{Parts, Stamp};
use super::watch::{TICK, Watch};
use super::{Vocabulary, profile};
use crate::case::{Model, Text};
use crate::error::{IoContext, Result, bad_input};
use crate::result::{Failure, FailureKind, Stage, Stop, Tokens};
use crate::sys::{interrupt, terminal};
use crate::worker::protocol::{self, Description, LibraryPaths, Request, Response, Settings};
use crate::worker::{RowFiles, WORKER_ARGUMENT};

#[derive(Clone)]
pub enum WorkerSource {
    Builtin,
    Library { paths: LibraryPaths, parts: Box<Parts>, stamp: Stamp },
}

impl WorkerSource {
    pub fn library(parts: &Parts, llama: PathBuf, adapter: PathBuf) -> WorkerSource {
        let paths = LibraryPaths { llama, adapter, backend_folders: parts.library_folders.clone() };
        WorkerSource::Library { paths, parts: Box::new(parts.clone()), stamp: parts.stamp() }
    }
}

pub struct Worker {
    child: Child,
    socket: BufReader<UnixStream>,
    verbose: bool,
    /// Whether its answer to `Start` is still to be read.
    starting: bool,
    pub environment: BTreeMap<String, String>,
    pub model: Option<(Model, Settings)>,
    pub vocabulary: Option<Vocabulary>,
    pub tokenized: Option<(Text, Tokens)>,
    pub context: Option<Settings>,
    pub contexts: u32,
}

/// The socket, retried each tick for as long as the child is well.
struct Patient<'a> {
    socket: &'a mut BufReader<UnixStream>,
    child: &'a Child,
    watch: Watch,
    stage: Stage,
    stop: Option<Stop>,
}

impl Patient<'_> {
    fn retry(&mut self, mut call: impl FnMut(&mut BufReader<UnixStream>) -> io::Result<usize>) -> io::Result<usize> {
        use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
        loop {
            match call(self.socket) {
                Err(error) if matches!(error.kind(), WouldBlock | TimedOut | Interrupted) => {
                    self.stop = self.child.check(&mut self.watch, self.stage).err();
                    if self.stop.is_some() {
                        return Err(TimedOut.into());
                    }
                }
                result => return result,
            }
        }
    }
}

impl Read for Patient<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.retry(|socket| socket.read(bytes))
    }
}

impl Write for Patient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(|socket| socket.get_mut().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Worker {
    /// Returns at once; [`Worker::wait_until_ready`] must come before any question.
    pub fn start(
        name: &str,
        source: &WorkerSource,
        environment: BTreeMap<String, String>,
        setup: &Setup,
        files: Option<&RowFiles>,
    ) -> Result<Worker, Stop> {
        // This link still leads to the running program after a newer one has been installed over it.
        let own = Some(PathBuf::from("/proc/self/exe")).filter(|link| link.exists());
        let program = own.map_or_else(std::env::current_exe, Ok).cannot("find", "this program")?;
        let mut command = Command::new(&program);
        std::os::unix::process::CommandExt::arg0(&mut command, "pplfuzz");
        child::set_environment(&mut command, &environment);
        let mut library = None;
        if let WorkerSource::Library { paths, parts, stamp } = source {
            parts.require_unchanged(name, stamp)?;
            parts.put_libraries_first(&mut command, &environment);
            library = Some(paths.clone());
        }
        let connect = || {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_read_timeout(Some(TICK))?;
            ours.set_write_timeout(Some(TICK))?;
            Ok((ours, theirs))
        };
        let (ours, theirs) = connect().cannot("make a socket for", &program)?;
        command.arg(WORKER_ARGUMENT).stdin(OwnedFd::from(theirs));
        let child = Child::spawn(&mut command, &setup.cache, files.map(RowFiles::descriptors).unwrap_or_default())?;
        // The command holds the worker's end of the socket, and while it does, a death would go unseen.
        drop(command);
        let mut worker = Worker {
            child,
            socket: BufReader::with_capacity(64 << 10, ours),
            verbose: setup.verbose,
            starting: true,
            environment,
            model: None,
            vocabulary: None,
            tokenized: None,
            context: None,
            contexts: 0,
        };
        // If this fails, the worker is dead, and waiting for it tells why.
        let _ = protocol::send(worker.socket.get_mut(), &Request::Start { library, verbose: setup.verbose });
        Ok(worker)
    }

    pub fn wait_until_ready(&mut self, name: &str, source: &WorkerSource) -> Result<(), Stop> {
        if std::mem::take(&mut self.starting) {
            let start = Instant::now();
            let started = self.exchange(None, Stage::Load, Watch::generous())?;
            profile::add(None, start.elapsed());
            if let (Response::Started { libraries }, WorkerSource::Library { parts, .. }) = (started, source) {
                parts.require_own(name, &libraries)?;
            }
        }
        Ok(())
    }

    /// Lets the worker take its time to die. A device's driver needs most of a second.
    pub fn reap_later(&mut self) {
        self.child.is_awaited = false;
    }

    pub fn ask(&mut self, request: &Request, stage: Stage, watch: Watch) -> Result<Response, Stop> {
        let start = Instant::now();
        self.child.mark_log();
        let response = self.exchange(Some(request), stage, watch);
        profile::add(Some(stage), start.elapsed());
        response
    }

    fn exchange(&mut self, request: Option<&Request>, stage: Stage, watch: Watch) -> Result<Response, Stop> {
        let mut line = Patient { socket: &mut self.socket, child: &self.child, watch, stage, stop: None };
        let sent = request.map_or(Ok(()), |request| protocol::send(&mut line, request));
        let mut response = sent.and_then(|()| protocol::receive(&mut line));
        while let Ok(sign @ (Response::CallEnded | Response::OperationEnded)) = &response {
            // Reads that keep succeeding never reach the check in `retry`.
            interrupt::check()?;
            if matches!(sign, Response::CallEnded) {
                line.watch.call_ended()
            } else {
                line.watch.operation_ended()
            }
            response = protocol::receive(&mut line);
        }
        let stop = line.stop;
        if self.verbose {
            terminal::log(&self.child.output(u64::MAX));
        }
        match response {
            Ok(Response::Refused(cause)) => Err(self.child.failure(FailureKind::Refused, stage, cause).into()),
            Ok(Response::Unsupported(cause)) => Err(unsupported(stage, cause)),
            Ok(response) => Ok(response),
            Err(_) => Err(stop.unwrap_or_else(|| self.child.death(stage).into())),
        }
    }

    pub fn garbled(&self, stage: Stage) -> Stop {
        self.child.failure(FailureKind::Crash, stage, "answered with nonsense".into()).into()
    }
}

pub fn unsupported(stage: Stage, cause: String) -> Stop {
    Failure::new(FailureKind::Unsupported, stage, cause, Vec::new()).into()
}

/// Starts a worker only to ask what its build has.
pub fn describe(
    name: &str,
    source: &WorkerSource,
    environment: &BTreeMap<String, String>,
    setup: &Setup,
) -> Result<Description> {
    let answer = Worker::start(name, source, environment.clone(), setup, None).and_then(|mut worker| {
        worker.wait_until_ready(name, source)?;
        worker.ask(&Request::Describe, Stage::Load, Watch::generous())
    });
    match Stop::settle(answer)? {
        Ok(Response::Described(description)) if !description.devices.is_empty() => Ok(description),
        Ok(_) => bad_input!("the build {name} has no backend that loads on this machine"),
        Err(failure) => {
            let cause =
                failure.log.last().map_or(failure.message.clone(), |last| format!("{}: {last}", failure.message));
            bad_input!("can't load the build {name}: {cause}. Rebuild it for this machine, or try --engine tool")
        }
    }
}
