//! A target without llama.cpp, for tests of the logic above it. A script says which runs are faulty, each byte is a
//! token, and a run takes no time but moves the clock by what it would cost.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::{Build, Capabilities, Engine, MAX_WORKERS, RunOptions, Setup, Target, Timeout, Vocabulary};
use crate::case::{Knob, Run, cost};
use crate::model::ModelFacts;
use crate::result::{
    Audit, BuildInfo, Checked, Device, Failure, FailureKind, Graph, Node, NodeId, RowScore, Scores, Stage, Stop,
    Tokens, little_endian,
};
use crate::sys::interrupt;

const VOCABULARY: usize = 8;
const TICK: Duration = Duration::from_millis(100);
const PROCESS_START: Duration = Duration::from_millis(20);
const SLOW_DECODE: Duration = Duration::from_secs(12);
const DEVICE_PROCESS_START: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub enum Fault {
    /// The operation gives wrong values.
    Wrong(&'static str),
    /// Wrong values, within the noise of quantized weights.
    Faint,
    /// These operations, with commas between, are wrong by this much in one logit, and an audit sees it.
    Kernel(&'static str, f32),
    /// The last bits differ.
    Rounding,
    /// With this line in the log.
    Abort(Stage, &'static str),
    Refuse(Stage, &'static str),
    Hang,
    /// It ends only under the longest time limit.
    Slow,
}

/// What a script decides by.
pub struct Request<'a> {
    pub run: &'a Run,
    /// Runs that the same process has made before.
    pub earlier_runs: usize,
}

type Script = dyn Fn(&Request) -> Option<Fault> + Send + Sync;

pub struct Fake {
    name: String,
    script: Box<Script>,
    capabilities: Capabilities,
    /// Of its device over a core.
    speedup: Option<f64>,
    setup: Arc<Setup>,
}

impl Fake {
    /// A build that has every knob of the CPU backend. Builds with equal names are the same build.
    pub fn build(
        name: &str,
        setup: &Arc<Setup>,
        script: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static,
    ) -> Arc<Build> {
        Fake::with_device(name, setup, None, script)
    }

    /// With a speedup it has a CUDA device too, and that backend's knobs.
    pub fn with_device(
        name: &str,
        setup: &Arc<Setup>,
        speedup: Option<f64>,
        script: impl Fn(&Request) -> Option<Fault> + Send + Sync + 'static,
    ) -> Arc<Build> {
        let (name_of_device, backend) = ("CUDA0".into(), "CUDA".into());
        let device =
            Device { name: name_of_device, description: String::new(), backend, free_bytes: 1 << 36, is_gpu: true };
        let devices = Vec::from_iter(speedup.map(|_| device));
        let flags = Knob::ALL.iter().copied().filter(|knob| !knob.is_switch());
        let variables = Knob::ALL.iter().map(|knob| knob.spelling().to_owned()).collect();
        let capabilities = Capabilities {
            knobs: flags.chain(super::switches::knobs(&devices, &variables)).collect(),
            variables,
            other_flags: None,
            devices,
            is_older_fork: false,
            cpu_variants: vec!["x64".into(), "haswell".into()],
            max_sequences: 256,
            exact_logits: true,
            routes: true,
            tracing: true,
            architectures: Vec::new(),
            teaches: false,
            types: crate::model::WeightType::ALL.to_vec(),
        };
        let fake = Fake { name: name.into(), script: Box::new(script), capabilities, speedup, setup: setup.clone() };
        Arc::new(Build::new(name, fake, [Some(name.into()), None], setup))
    }
}

impl Target for Fake {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn describe(&self) -> BuildInfo {
        BuildInfo { name: self.name.clone(), engine: "fake".into(), sha256: self.name.clone(), ..BuildInfo::default() }
    }

    fn engine(self: Arc<Self>) -> Box<dyn Engine> {
        Box::new(FakeEngine {
            fake: self,
            earlier_runs: 0,
            workers: VecDeque::new(),
            timeout: Timeout::Full,
            decode_time: Duration::ZERO,
        })
    }
}

struct FakeEngine {
    fake: Arc<Fake>,
    earlier_runs: usize,
    /// The environment of each on a device, the most recently used last.
    workers: VecDeque<BTreeMap<String, String>>,
    timeout: Timeout,
    decode_time: Duration,
}

impl FakeEngine {
    fn spend(&self, time: Duration) -> Result<(), Stop> {
        for _ in 0..time.div_duration_f64(TICK) as u64 {
            self.fake.setup.clock.advance(TICK);
            interrupt::check()?;
        }
        self.fake.setup.clock.advance(Duration::from_nanos((time.as_nanos() % TICK.as_nanos()) as u64));
        Ok(())
    }

    /// The run's fault, unless that ends it at one of these stages.
    fn fault(&mut self, run: &Run, stages: &[Stage]) -> Result<Option<Fault>, Stop> {
        let fault = (self.fake.script)(&Request { run, earlier_runs: self.earlier_runs });
        let failure = match fault {
            Some(Fault::Abort(stage, line)) if stages.contains(&stage) => {
                let failure = Failure::new(FailureKind::Crash, stage, "killed by SIGABRT".into(), vec![line.into()]);
                Failure { signal: Some(6), ..failure }
            }
            Some(Fault::Refuse(stage, line)) if stages.contains(&stage) => {
                Failure::new(FailureKind::Refused, stage, "llama.cpp gave up".into(), vec![line.into()])
            }
            Some(Fault::Slow) if self.timeout == Timeout::Full && stages.contains(&Stage::Decode) => {
                self.decode_time += SLOW_DECODE;
                return self.spend(SLOW_DECODE).map(|()| None);
            }
            Some(Fault::Hang | Fault::Slow) if stages.contains(&Stage::Decode) => {
                let seconds = if self.timeout == Timeout::Short { 1 } else { 10 };
                self.spend(Duration::from_secs(seconds))?;
                let message = format!("still running after {seconds} s of its own time");
                Failure::new(FailureKind::Hang, Stage::Decode, message, Vec::new())
            }
            fault => return Ok(fault),
        };
        self.restart();
        Err(failure.into())
    }

    fn score(&mut self, run: &Run, options: &RunOptions) -> Result<(Scores, Option<Fault>), Stop> {
        self.spend(if self.earlier_runs == 0 { PROCESS_START } else { Duration::ZERO })?;
        if self.fake.speedup.is_some() {
            let environment = run.side.environment();
            self.spend(if self.workers.contains(&environment) { Duration::ZERO } else { DEVICE_PROCESS_START })?;
            self.workers.retain(|other| *other != environment);
            self.workers.push_back(environment);
            self.workers.drain(..self.workers.len().saturating_sub(MAX_WORKERS));
        }
        self.earlier_runs += run.prelude.len();
        let fault = self.fault(run, &[Stage::Load, Stage::Tokenize, Stage::Context, Stage::Decode])?;
        self.earlier_runs += 1;
        let mut scores = Scores::new(tokens_of(run), run, true, &self.fake.setup.cache);
        let error = match fault {
            Some(Fault::Wrong(_)) => 9.0,
            Some(Fault::Faint) => 0.7,
            Some(Fault::Kernel(_, error)) => error,
            Some(Fault::Rounding) => 1e-6,
            _ => 0.0,
        };
        for (row, name) in scores.names.iter().enumerate() {
            let mut logits = name.to_le_bytes().map(|byte| f32::from(byte) / 128.0);
            logits[0] += error;
            scores.rows.push(RowScore::of(&logits, &little_endian(&logits), 0));
            if options.keep.includes(row, scores.names.len(), VOCABULARY) {
                scores.logits.insert(row, &little_endian(&logits))?;
            }
        }
        let facts = self.fake.setup.models.facts(&run.model)?;
        scores.audit = options.auditing.map(|_| audit(run, &facts, fault.as_ref()));
        let chunks = scores.batching.chunks_in(scores.tokens.len());
        let time = Duration::from_secs_f64(match self.fake.speedup {
            Some(speedup) => cost::seconds_with_device(run, &facts, chunks, speedup),
            None => cost::seconds(run, &facts, chunks),
        });
        self.decode_time += time;
        self.spend(time).map(|()| (Scores { vocabulary: VOCABULARY, ..scores }, fault))
    }
}

fn audit(run: &Run, facts: &ModelFacts, fault: Option<&Fault>) -> Audit {
    let attention = if run.side.knobs.is(Knob::FlashAttention, "off") { "SOFT_MAX" } else { "FLASH_ATTN_EXT" };
    let operations =
        [Some("MUL_MAT"), facts.has_attention.then_some(attention), (facts.experts > 0).then_some("MUL_MAT_ID")];
    let mut audit = Audit::default();
    for op in operations.into_iter().flatten() {
        let error = if matches!(fault, Some(Fault::Kernel(faulty, _)) if faulty.split(',').any(|it| it == op)) {
            100.0
        } else {
            0.0
        };
        let (element_type, operands) = (facts.weights.clone(), facts.weights.clone());
        let node = Checked { op: op.into(), element_type, operands, error, limit: 1.0, ..Checked::default() };
        audit.add(op, &facts.weights, error, || node);
    }
    audit
}

fn tokens_of(run: &Run) -> Tokens {
    run.text.iter().map(|byte| i32::from(*byte)).collect()
}

impl Engine for FakeEngine {
    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop> {
        self.fault(run, &[Stage::Load, Stage::Tokenize]).map(|_| tokens_of(run))
    }

    fn vocabulary(&mut self, run: &Run) -> Result<Vocabulary, Stop> {
        self.fault(run, &[Stage::Load]).map(|_| (0..=u8::MAX).map(|byte| vec![byte]).collect())
    }

    fn run(&mut self, run: &Run, options: &RunOptions) -> Result<Scores, Stop> {
        Ok(self.score(run, options)?.0)
    }

    /// The graph is a chain, which is wrong from the faulty operation on.
    fn trace(&mut self, run: &Run, options: &RunOptions, _: u32) -> Result<Option<(Scores, Graph)>, Stop> {
        let (scores, fault) = self.score(run, options)?;
        let (mut graph, mut sign) = (Graph::default(), 1.0);
        for (order, operation) in
            ["GET_ROWS", "ROPE", "FLASH_ATTN_EXT", "MUL_MAT_ID", "MUL_MAT"].into_iter().enumerate()
        {
            sign = if matches!(fault, Some(Fault::Wrong(faulty)) if faulty == operation) { -1.0 } else { sign };
            let inputs = order.checked_sub(1).map(|input| (0, input as NodeId)).into_iter().collect();
            let mut node =
                Node { operation: operation.into(), backend: "CPU".into(), order, inputs, ..Node::default() };
            node.sketch.add_row([sign].into_iter());
            graph.nodes.insert(order as NodeId, node);
            graph.outputs = [order as NodeId].into();
        }
        Ok(Some((scores, graph)))
    }

    fn set_timeout(&mut self, timeout: Timeout) {
        self.timeout = timeout;
    }

    fn restart(&mut self) {
        self.earlier_runs = 0;
        self.workers.clear();
    }

    fn decode_time(&self) -> Duration {
        self.decode_time
    }
}
