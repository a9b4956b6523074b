//! One side's workers: they live long, keep a model loaded, and are replaced when they fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Library;
use super::worker::Worker;
use crate::case::{Kind, Knob, Run, Scope, Side, cost};
use crate::model::{Header, ModelFacts};
use crate::result::{FailureKind, Graph, KeptRows, Logits, Scores, Stage, Stop, Tokens};
use crate::target::watch::{Allowance, Watch};
use crate::target::{Engine, RunOptions, Timeout, Vocabulary};
use crate::worker::protocol::{Observing, Request, Response, Settings, WantedTensors};

/// Most switches are read once a process, so each set of them needs a worker of its own.
pub const MAX_WORKERS: usize = 5;
/// A worker on a device takes a second to start and holds half a gigabyte there, so spare ones need this much free.
const ROOMY_DEVICE_BYTES: u64 = 16 << 30;
/// Idle workers are kept only beside models this small, which all generated ones are.
const SMALL_MODEL_BYTES: u64 = 128 << 20;
/// Backends keep caches that only grow, so a worker is retired after this many contexts.
const MAX_CONTEXTS: u32 = 5000;
/// Tracing waits for each operation, and reads all that it wrote.
const TRACING_SLOWDOWN: f64 = 10.0;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tracing {
    Off,
    /// The context has the callback, so that a traced run can go on in it.
    Ready,
    On(Observing),
}

type Outcome = (Scores, Option<Graph>);

pub struct LibraryEngine {
    library: Arc<Library>,
    /// The most recently used first.
    workers: Vec<Worker>,
    /// Started ahead of need, and never used. A driver starts one process at a time, so more would gain nothing.
    spare: Option<Worker>,
    /// Workers started in a row with none left alive.
    starts: u32,
    timeout: Timeout,
    decode_time: Duration,
}

impl LibraryEngine {
    pub fn new(library: Arc<Library>) -> LibraryEngine {
        LibraryEngine {
            library,
            workers: Vec::new(),
            spare: None,
            starts: 0,
            timeout: Timeout::Full,
            decode_time: Duration::ZERO,
        }
    }

    fn expected(&self, usual_seconds: f64) -> Duration {
        Duration::from_secs_f64((usual_seconds * self.library.slowness()).min(1e6))
    }

    fn watch(&self, stage: Stage, usual_seconds: f64) -> Watch {
        let capabilities = &self.library.capabilities;
        let compiles_kernels = capabilities.has_gpu().then(|| capabilities.compiles_shaders());
        let is_work = matches!(stage, Stage::Tokenize | Stage::Decode);
        let allowance = match (compiles_kernels, self.timeout) {
            (Some(false) | None, Timeout::Short) if is_work => Allowance::HASTY,
            (_, Timeout::Full) if stage == Stage::Tokenize => Allowance::TOKENIZER_FINAL,
            _ if stage == Stage::Tokenize => Allowance::TOKENIZER,
            (Some(false), Timeout::Search) if stage == Stage::Decode && self.library.has_decoded() => {
                Allowance::WARM_DEVICE
            }
            (Some(false), _) if self.library.has_decoded() => Allowance::WARM_DEVICE_FINAL,
            (has_gpu, _) => Allowance::usual(has_gpu.is_some()),
        };
        Watch::new(self.expected(usual_seconds), allowance)
    }

    fn ask(&mut self, request: &Request, stage: Stage, usual_seconds: f64) -> Result<Response, Stop> {
        self.ask_watching(request, stage, self.watch(stage, usual_seconds), None)
    }

    /// Asks the current worker. After a failure its state is unknown, so it is replaced, unless it only refused a model.
    fn ask_watching(
        &mut self,
        request: &Request,
        stage: Stage,
        watch: Watch,
        logits: Option<&mut Logits>,
    ) -> Result<Response, Stop> {
        let response = self.workers[0].ask(request, stage, watch, logits);
        match &response {
            Err(Stop::Failed(it)) if (it.stage, it.kind) == (Stage::Load, FailureKind::Refused) => {
                self.workers[0].model = None
            }
            Err(_) => drop(self.workers.remove(0)),
            Ok(_) => {}
        }
        response
    }

    fn ask_without_model(&mut self, side: &Side, request: &Request) -> Result<Response, Stop> {
        self.bring_worker(side, true)?;
        self.workers[0].model = None;
        self.ask(request, Stage::Load, 0.01)
    }

    /// Brings a worker with the run's environment and model to the front.
    fn load(&mut self, run: &Run) -> Result<(), Stop> {
        let bytes = self.library.launcher.setup.models.facts(&run.model)?.bytes;
        self.bring_worker(&run.side, bytes < SMALL_MODEL_BYTES)?;
        let settings = settings(run, Scope::Model);
        if self.workers[0].model.as_ref().is_some_and(|loaded| loaded.0 == run.model && loaded.1 == settings) {
            return Ok(());
        }
        let request = Request::Load {
            path: self.library.launcher.setup.models.native_path(&run.model)?,
            settings: settings.clone(),
        };
        self.ask(&request, Stage::Load, bytes as f64 * 1e-9)?;
        let worker = &mut self.workers[0];
        worker.model = Some((run.model.clone(), settings));
        (worker.vocabulary, worker.tokenized, worker.context) = (None, None, None);
        Ok(())
    }

    fn bring_worker(&mut self, side: &Side, is_small: bool) -> Result<(), Stop> {
        let environment = side.environment();
        match self.workers.iter().position(|worker| worker.environment == environment) {
            Some(index) => self.workers[..=index].rotate_right(1),
            None => self.add_worker(environment, is_small)?,
        }
        Ok(())
    }

    /// `None` without a device.
    fn is_roomy(&self) -> Option<bool> {
        self.library.capabilities.free_device_bytes().map(|free| free >= ROOMY_DEVICE_BYTES)
    }

    fn start_spare(&mut self, environment: &BTreeMap<String, String>) -> Result<(), Stop> {
        if self.spare.as_ref().is_none_or(|spare| spare.environment != *environment) {
            self.spare.insert(Worker::start(&self.library.launcher, environment.clone(), true)?).reap_later();
        }
        Ok(())
    }

    fn add_worker(&mut self, environment: BTreeMap<String, String>, is_small: bool) -> Result<(), Stop> {
        let (library, is_roomy) = (self.library.clone(), self.is_roomy());
        let launcher = &library.launcher;
        let most_workers = if !is_small {
            1
        } else if is_roomy == Some(false) {
            2
        } else {
            MAX_WORKERS
        };
        self.workers.truncate(most_workers - 1);
        let start = || Worker::start(launcher, environment.clone(), false);
        let spare = self.spare.take_if(|spare| spare.environment == environment);
        let mut worker = spare.map_or_else(start, Ok)?;
        // Confirming and shrinking a crash use up one worker after another, each like the last.
        self.starts = if self.workers.is_empty() { self.starts + 1 } else { 0 };
        if is_small && is_roomy == Some(true) {
            worker.reap_later();
            if self.starts > 1 {
                self.start_spare(&environment)?;
            }
        }
        worker.wait_until_ready(launcher)?;
        self.workers.insert(0, worker);
        Ok(())
    }

    /// Or else this side would compile again, for seconds, what the other has just compiled.
    fn retire_those_without_shaders_for(&mut self, run: &Run) {
        let Some(compiled) = self.library.compilations().latest_for(&run.model) else { return };
        let environment = run.side.environment();
        let is_behind = |worker: &Worker| worker.environment == environment && worker.shaders_as_of < compiled;
        self.workers.retain(|worker| !is_behind(worker));
        self.spare.take_if(|spare| is_behind(spare));
    }

    fn note_compilation(&mut self, run: &Run, took: Duration) {
        if self.library.capabilities.compiles_shaders()
            && let Some(time) = self.library.compilations().note(&self.library.launcher.setup.cache, &run.model, took)
        {
            self.workers[0].shaders_as_of = time;
        }
    }

    fn run_in_order(&mut self, run: &Run, options: &RunOptions, tracing: Tracing) -> Result<Outcome, Stop> {
        self.workers.retain(|worker| worker.contexts < MAX_CONTEXTS);
        self.retire_those_without_shaders_for(run);
        let mut options = options.clone();
        for earlier in &run.prelude {
            self.run_one(earlier, &RunOptions { keep: KeptRows::Nothing, ..options }, tracing.min(Tracing::Ready))?;
            options.fresh_context = false;
        }
        self.run_one(run, &options, tracing)
    }

    fn run_one(&mut self, run: &Run, options: &RunOptions, tracing: Tracing) -> Result<Outcome, Stop> {
        let tokens = self.tokenize(run)?;
        let batching = run.batching();
        let chunks = batching.chunks_in(tokens.len());
        let mut scores = Scores::new(tokens, run, true, &self.library.launcher.setup.cache);
        if chunks == 0 {
            return Ok((scores, None));
        }
        let usual = cost::seconds(run, &self.library.launcher.setup.models.facts(&run.model)?, chunks);
        let observing = if let Tracing::On(observing) = tracing { Some(observing) } else { None };
        let usual = if observing.is_some() { usual * TRACING_SLOWDOWN } else { usual };
        let mut settings = context_settings(run);
        settings.extend((tracing != Tracing::Off).then(|| ("trace".into(), "on".into())));
        if options.fresh_context || self.workers[0].context.as_ref() != Some(&settings) {
            self.ask(&Request::Open { settings: settings.clone() }, Stage::Context, usual)?;
            self.workers[0].context = Some(settings);
            self.workers[0].contexts += 1;
        }
        let request = Request::Evaluate { batching, route: run.route.clone(), keep: options.keep.clone(), observing };
        let start = Instant::now();
        // The last tokens, with the longest cache and all the logits, cost most.
        let part =
            |tokens: u32| usual * (4.0 * f64::from(tokens) / (f64::from(batching.chunk) * chunks as f64)).min(1.0);
        let pass = self.expected(part(batching.ubatch.min(batching.largest_call())));
        let watch = self.watch(Stage::Decode, part(batching.largest_call())).with_pass(pass);
        let watch = watch.with_call_of(batching.largest_call());
        match self.ask_watching(&request, Stage::Decode, watch, Some(&mut scores.logits))? {
            Response::Scored { rows, vocabulary, decode_nanos, graph, declined, audit }
                if rows.len() == chunks * batching.scored_per_chunk() as usize =>
            {
                self.library.time_a_run(start.elapsed().as_secs_f64(), usual);
                self.decode_time += Duration::from_nanos(decode_nanos);
                self.note_compilation(run, Duration::from_nanos(decode_nanos));
                Ok((Scores { vocabulary, rows, declined, audit: audit.map(|audit| *audit), ..scores }, graph))
            }
            _ => Err(self.workers.remove(0).garbled(Stage::Decode)),
        }
    }
}

impl Engine for LibraryEngine {
    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop> {
        self.load(run)?;
        let parses_special = run.side.knobs.is(Knob::ParseSpecial, "on");
        let input = (run.text.clone(), parses_special);
        if let Some((_, tokens)) = self.workers[0].tokenized.as_ref().filter(|(last, _)| *last == input) {
            return Ok(tokens.clone());
        }
        let request = Request::Tokenize { text: run.text.to_vec(), parses_special };
        let Response::Tokens(tokens) = self.ask(&request, Stage::Tokenize, cost::tokenizing_seconds(&run.text))? else {
            return Err(self.workers.remove(0).garbled(Stage::Tokenize));
        };
        Ok(self.workers[0].tokenized.insert((input, tokens.into())).1.clone())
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
        let tracing = options.auditing.map_or(Tracing::Off, |auditing| Tracing::On(Observing::Audit(auditing)));
        Ok(self.run_in_order(run, options, tracing)?.0)
    }

    fn trace(&mut self, run: &Run, options: &RunOptions, from: u32) -> Result<Option<(Scores, Graph)>, Stop> {
        let (scores, graph) = self.run_in_order(run, options, Tracing::On(Observing::TraceFrom(from)))?;
        Ok(graph.map(|graph| (scores, graph)))
    }

    fn wanted_tensors(&mut self, side: &Side, metadata: &Header) -> Result<WantedTensors, Stop> {
        match self.ask_without_model(side, &Request::ListTensors { header: metadata.encode() })? {
            Response::Tensors(tensors) => Ok(tensors),
            _ => Err(self.workers.remove(0).garbled(Stage::Load)),
        }
    }

    fn size_name(&mut self, side: &Side, metadata: &Header) -> Result<String, Stop> {
        match self.ask_without_model(side, &Request::NameSize { header: metadata.encode() })? {
            Response::SizeName(name) => Ok(name),
            _ => Err(self.workers.remove(0).garbled(Stage::Load)),
        }
    }

    fn expect(&mut self, run: &Run) {
        let is_small = |facts: ModelFacts| facts.bytes < SMALL_MODEL_BYTES;
        if self.is_roomy() == Some(true) && self.library.launcher.setup.models.facts(&run.model).is_ok_and(is_small) {
            let environment = run.side.environment();
            if self.workers.iter().all(|worker| worker.environment != environment) {
                // The run itself will say what is wrong.
                let _ = self.start_spare(&environment);
            }
        }
    }

    fn set_timeout(&mut self, timeout: Timeout) {
        self.timeout = timeout;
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
