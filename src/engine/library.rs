//! The built-in and library engines, as the parent sees them: long-lived workers that keep a model loaded.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::build::{Build, Setup};
use super::child::{self, Child, TICK, Watch};
use super::failure::{Failure, FailureKind, Stage, Stop};
use super::locate::{Parts, Stamp};
use super::protocol::{self, Description, LibraryPaths, Request, Response, Settings};
use super::rows::{Keep, RowFiles};
use super::worker::WORKER_ARGUMENT;
use super::{Engine, Graph, RunOptions, Vocabulary};
use crate::case::{Kind, Knob, Model, Run, Scope, Text, cost};
use crate::error::{IoContext, Result, bad_input};
use crate::perplexity::{Scores, Tokens};
use crate::terminal;

/// Most switches are read once a process, so each set of them needs a worker of its own.
const MAX_WORKERS: usize = 3;
/// Idle workers are kept only beside models this small.
const SMALL_MODEL_BYTES: u64 = 64 << 20;
/// Backends keep caches that only grow, so a worker is retired after this many contexts.
const MAX_CONTEXTS: u32 = 5000;
/// Tracing waits for each operation, and reads all that it wrote.
const TRACING_SLOWDOWN: f64 = 10.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tracing {
    Off,
    /// The context has the callback, so that a traced run can go on in it.
    Ready,
    On,
}

type Outcome = (Scores, Option<Graph>);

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

struct Worker {
    child: Child,
    socket: BufReader<UnixStream>,
    verbose: bool,
    environment: BTreeMap<String, String>,
    model: Option<(Model, Settings)>,
    vocabulary: Option<Vocabulary>,
    tokenized: Option<(Text, Tokens)>,
    context: Option<Settings>,
    contexts: u32,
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
    fn start(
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
            environment,
            model: None,
            vocabulary: None,
            tokenized: None,
            context: None,
            contexts: 0,
        };
        let start = Request::Start { library, verbose: setup.verbose };
        let started = worker.ask(&start, Stage::Load, Watch::new(Duration::ZERO, true))?;
        if let (Response::Started { libraries }, WorkerSource::Library { parts, .. }) = (started, source) {
            parts.require_own(name, &libraries)?;
        }
        Ok(worker)
    }

    fn ask(&mut self, request: &Request, stage: Stage, watch: Watch) -> Result<Response, Stop> {
        self.child.mark_log();
        let mut line = Patient { socket: &mut self.socket, child: &self.child, watch, stage, stop: None };
        let response = protocol::send(&mut line, request).and_then(|()| protocol::receive(&mut line));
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

    fn garbled(&self, stage: Stage) -> Stop {
        self.child.failure(FailureKind::Crash, stage, "answered with nonsense".into()).into()
    }
}

fn unsupported(stage: Stage, cause: String) -> Stop {
    Failure::new(FailureKind::Unsupported, stage, cause, Vec::new()).into()
}

/// Starts a worker only to ask what its build has.
pub fn describe(
    name: &str,
    source: &WorkerSource,
    environment: &BTreeMap<String, String>,
    setup: &Setup,
) -> Result<Description> {
    let answer = Worker::start(name, source, environment.clone(), setup, None)
        .and_then(|mut worker| worker.ask(&Request::Describe, Stage::Load, Watch::new(Duration::ZERO, true)));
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

pub struct LibraryEngine {
    build: Arc<Build>,
    source: WorkerSource,
    files: RowFiles,
    /// The most recently used first.
    workers: Vec<Worker>,
    /// How much longer than `cost` says this side's runs have lately taken, at worst.
    slowness: f64,
    decode_time: Duration,
}

impl LibraryEngine {
    pub fn new(build: Arc<Build>, source: WorkerSource, files: RowFiles) -> LibraryEngine {
        LibraryEngine { build, source, files, workers: Vec::new(), slowness: 10.0, decode_time: Duration::ZERO }
    }

    /// Asks the current worker. After any failure its state is unknown, so it is replaced.
    fn ask(&mut self, request: &Request, stage: Stage, usual_seconds: f64) -> Result<Response, Stop> {
        let expected = Duration::from_secs_f64((usual_seconds * self.slowness.max(1.0)).min(1e6));
        let watch = Watch::new(expected, self.build.gpus().next().is_some());
        let response = self.workers[0].ask(request, stage, watch);
        if response.is_err() {
            self.workers.remove(0);
        }
        response
    }

    /// Brings a worker with the run's environment and model to the front.
    fn load(&mut self, run: &Run) -> Result<(), Stop> {
        if let Some(objection) = self.build.objection(&run.side) {
            return Err(unsupported(Stage::Load, objection));
        }
        let environment = run.side.environment();
        let models = &self.build.setup().models;
        match self.workers.iter().position(|worker| worker.environment == environment) {
            Some(index) => self.workers[..=index].rotate_right(1),
            None => {
                self.workers.truncate(if models.facts(&run.model)?.bytes < SMALL_MODEL_BYTES {
                    MAX_WORKERS - 1
                } else {
                    0
                });
                let Build { name, .. } = &*self.build;
                self.workers
                    .insert(0, Worker::start(name, &self.source, environment, self.build.setup(), Some(&self.files))?);
            }
        }
        let settings = settings(run, Scope::Model);
        if self.workers[0].model.as_ref().is_some_and(|loaded| loaded.0 == run.model && loaded.1 == settings) {
            return Ok(());
        }
        let request = Request::Load { path: models.path(&run.model)?, settings: settings.clone() };
        self.ask(&request, Stage::Load, models.facts(&run.model)?.bytes as f64 * 1e-9)?;
        let worker = &mut self.workers[0];
        worker.model = Some((run.model.clone(), settings));
        (worker.vocabulary, worker.tokenized, worker.context) = (None, None, None);
        Ok(())
    }

    fn run_in_order(&mut self, run: &Run, options: &RunOptions, tracing: Tracing) -> Result<Outcome, Stop> {
        self.workers.retain(|worker| worker.contexts < MAX_CONTEXTS);
        let mut options = options.clone();
        for earlier in &run.prelude {
            self.run_one(earlier, &RunOptions { keep: Keep::Nothing, ..options }, tracing.min(Tracing::Ready))?;
            options.fresh_context = false;
        }
        self.run_one(run, &options, tracing)
    }

    fn run_one(&mut self, run: &Run, options: &RunOptions, tracing: Tracing) -> Result<Outcome, Stop> {
        let tokens = self.tokenize(run)?;
        let batching = run.batching();
        let chunks = batching.chunks_in(tokens.len());
        if chunks == 0 {
            return Ok((
                Scores { tokens, batching, vocabulary: 0, rows: Vec::new(), exact: true, printed: None },
                None,
            ));
        }
        let usual = cost::seconds(run, &self.build.setup().models.facts(&run.model)?, chunks);
        let traced = tracing == Tracing::On;
        let usual = if traced { usual * TRACING_SLOWDOWN } else { usual };
        let mut settings = context_settings(run);
        settings.extend((tracing != Tracing::Off).then(|| ("trace".into(), "on".into())));
        if options.fresh_context || self.workers[0].context.as_ref() != Some(&settings) {
            self.ask(&Request::Open { settings: settings.clone() }, Stage::Context, usual)?;
            self.workers[0].context = Some(settings);
            self.workers[0].contexts += 1;
        }
        let descriptor = self.files.file(options.slot).as_raw_fd();
        let request =
            Request::Evaluate { batching, route: run.route.clone(), descriptor, keep: options.keep.clone(), traced };
        let start = Instant::now();
        match self.ask(&request, Stage::Decode, usual)? {
            Response::Scored { rows, vocabulary, decode_nanos, graph }
                if rows.len() == chunks * batching.scored_per_chunk() as usize =>
            {
                self.slowness = (self.slowness * 0.99).max(start.elapsed().as_secs_f64() / usual.max(0.02));
                self.decode_time += Duration::from_nanos(decode_nanos);
                Ok((Scores { tokens, batching, vocabulary, rows, exact: true, printed: None }, graph))
            }
            Response::WriteFailed(code) => {
                Ok(Err(io::Error::from_raw_os_error(code)).cannot("write logits to", self.files.folder())?)
            }
            _ => Err(self.workers.remove(0).garbled(Stage::Decode)),
        }
    }
}

impl Engine for LibraryEngine {
    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop> {
        self.load(run)?;
        if let Some((_, tokens)) = self.workers[0].tokenized.as_ref().filter(|(text, _)| *text == run.text) {
            return Ok(tokens.clone());
        }
        let request = Request::Tokenize { text: run.text.to_vec() };
        let Response::Tokens(tokens) = self.ask(&request, Stage::Tokenize, cost::tokenizing_seconds(&run.text))? else {
            return Err(self.workers.remove(0).garbled(Stage::Tokenize));
        };
        Ok(self.workers[0].tokenized.insert((run.text.clone(), tokens.into())).1.clone())
    }

    fn vocabulary(&mut self, run: &Run) -> Result<Vocabulary, Stop> {
        self.load(run)?;
        if let Some(vocabulary) = &self.workers[0].vocabulary {
            return Ok(vocabulary.clone());
        }
        let Response::Vocabulary(pieces) = self.ask(&Request::Vocabulary, Stage::Tokenize, 0.1)? else {
            return Err(self.workers.remove(0).garbled(Stage::Tokenize));
        };
        Ok(self.workers[0].vocabulary.insert(pieces.into()).clone())
    }

    fn run(&mut self, run: &Run, options: &RunOptions) -> Result<Scores, Stop> {
        Ok(self.run_in_order(run, options, Tracing::Off)?.0)
    }

    fn trace(&mut self, run: &Run, options: &RunOptions) -> Result<Option<(Scores, Graph)>, Stop> {
        let (scores, graph) = self.run_in_order(run, options, Tracing::On)?;
        Ok(graph.map(|graph| (scores, graph)))
    }

    fn restart(&mut self) {
        self.workers.clear();
    }

    fn decode_time(&self) -> Duration {
        self.decode_time
    }
}

/// The run's knobs of one scope, with each item of a list on its own.
fn settings(run: &Run, scope: Scope) -> Settings {
    let knobs = run.side.knobs.in_scope(scope);
    let changed = knobs.iter().filter(|(knob, value)| knob.spec().default != Some(value));
    let items = changed.flat_map(|(knob, value)| {
        let is_separator = move |c| {
            (c == ',' && matches!(knob.spec().kind, Kind::List { .. })) || (c == '/' && knob == Knob::TensorSplit)
        };
        value.split(is_separator).map(move |item| (knob.spec().name.to_owned(), item.to_owned()))
    });
    items.collect()
}

/// Adds what llama-perplexity derives, which overrides the knobs of the same names.
fn context_settings(run: &Run) -> Settings {
    let (knobs, batching) = (&run.side.knobs, run.batching());
    let derived = [
        ("ctx-size", batching.chunk * run.sequences()),
        ("sequences", run.sequences()),
        ("batch-size", batching.batch),
        ("ubatch-size", batching.ubatch),
        ("threads", knobs.threads()),
        ("threads-batch", knobs.batch_threads()),
    ];
    let mut settings = settings(run, Scope::Context);
    settings.retain(|(key, _)| derived.iter().all(|(name, _)| key != name));
    settings.extend(derived.map(|(key, value)| (key.to_owned(), value.to_string())));
    settings
}
