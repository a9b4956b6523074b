//! One side's runs on a build behind a runner. A run whose connection is lost is made again, and never judged.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::connection::{Connection, Trouble, garbled};
use super::protocol::{Request, Response, SentModel, SentRun, Task};
use super::{Remote, received};
use crate::case::{Model, Run, Side};
use crate::error::IoContext;
use crate::model::Header;
use crate::result::{Graph, Logits, Scores, Stop, Tokens};
use crate::sys::interrupt;
use crate::target::watch::TICK;
use crate::target::{Engine, RunOptions, Timeout, Vocabulary, WantedTensors};

/// Ticks to wait before each try.
const PAUSES: [u32; 5] = [0, 0, 5, 20, 50];
const PIECE_BYTES: u64 = 1 << 20;

pub struct RemoteEngine {
    remote: Arc<Remote>,
    connection: Option<Connection>,
    /// The model files that the other end is known to have.
    delivered: BTreeSet<u128>,
    /// Whether the other end has workers that must not be used again.
    restarts: bool,
    timeout: Timeout,
    decode_time: Duration,
}

impl RemoteEngine {
    pub fn new(remote: Arc<Remote>) -> RemoteEngine {
        let (connection, delivered, decode_time) = Default::default();
        RemoteEngine { remote, connection, delivered, restarts: true, timeout: Timeout::Full, decode_time }
    }

    fn sent(&self, run: &Run) -> Result<SentRun, Stop> {
        let model = match &run.model {
            Model::Generated(recipe) => SentModel::Recipe(serde_json::json!(recipe).to_string()),
            Model::File(path) | Model::Twin(path) => SentModel::File { hash: self.remote.hash_of(path)? },
        };
        let prelude = run.prelude.iter().map(|earlier| self.sent(earlier)).collect::<Result<_, _>>()?;
        Ok(SentRun {
            model,
            side: (&run.side).into(),
            text: run.text.to_vec().into(),
            route: run.route.clone(),
            prelude,
        })
    }

    fn deliver(&mut self, connection: &mut Connection, model: &Path) -> Result<(), Trouble> {
        let hash = self.remote.hash_of(model)?;
        if !self.delivered.contains(&hash)
            && !matches!(connection.ask(&Request::HasModel { hash }, None)?, Response::HasModel(true))
        {
            let parts = received::parts_of(model)?;
            connection.tell(&Request::BeginModel { hash, parts: parts.len() as u32 })?;
            for (part, path) in (0..).zip(&parts) {
                let (mut file, mut bytes) = (File::open(path).cannot("read", path)?, Vec::new());
                while file.by_ref().take(PIECE_BYTES).read_to_end(&mut bytes).cannot("read", path)? > 0 {
                    connection.tell(&Request::Piece { part, bytes: std::mem::take(&mut bytes).into() })?;
                }
            }
            connection.ask(&Request::EndModel, None)?;
        }
        self.delivered.insert(hash);
        Ok(())
    }

    fn attempt(&mut self, task: &Task, run: Option<&Run>, logits: &mut Logits) -> Result<Response, Trouble> {
        let mut connection = self.connection.take().map_or_else(|| self.remote.connection(), Ok)?;
        for run in run.iter().flat_map(|run| run.in_order()) {
            if let Model::File(path) | Model::Twin(path) = &run.model {
                self.deliver(&mut connection, path)?;
            }
        }
        let request = Request::Work { task: task.clone().into(), restarts: self.restarts, timeout: self.timeout };
        let answer = connection.ask(&request, Some(logits));
        // After anything else, the rest of an answer may still be on its way.
        let is_usable = matches!(answer, Ok(_) | Err(Trouble::Stop(Stop::Failed(_))));
        (self.connection, self.restarts) = (is_usable.then_some(connection), !is_usable);
        answer
    }

    /// `wanted` takes the answer apart, if it is of the right kind.
    fn work<T>(
        &mut self,
        task: Task,
        run: Option<&Run>,
        wanted: impl Fn(Response, Logits) -> Option<T>,
    ) -> Result<T, Stop> {
        let mut lost = garbled();
        for pause in PAUSES {
            (0..pause).take_while(|_| !interrupt::requested()).for_each(|_| std::thread::sleep(TICK));
            interrupt::check()?;
            let mut logits = Logits::new(&self.remote.setup.cache);
            match self.attempt(&task, run, &mut logits).and_then(|answer| wanted(answer, logits).ok_or_else(garbled)) {
                Ok(answer) => return Ok(answer),
                Err(Trouble::Stop(stop)) => return Err(stop),
                Err(trouble) => (lost, self.connection, self.delivered) = (trouble, None, BTreeSet::new()),
            }
        }
        Err(self.remote.runner.error(lost).into())
    }

    fn score(
        &mut self,
        run: &Run,
        options: &RunOptions,
        trace_from: Option<u32>,
    ) -> Result<Option<(Scores, Option<Graph>)>, Stop> {
        let task = Task::Run { run: self.sent(run)?, options: options.clone(), trace_from };
        let answer = self.work(task, Some(run), |answer, logits| match answer {
            Response::Scored(scored) if scored.is_some() || trace_from.is_some() => Some(scored.zip(Some(logits))),
            _ => None,
        })?;
        Ok(answer.map(|(it, logits)| {
            self.decode_time += it.decode_time;
            let scores = Scores {
                tokens: it.tokens.into(),
                batching: run.batching(),
                vocabulary: it.vocabulary,
                rows: it.rows,
                names: it.names,
                logits,
                declined: it.declined,
                audit: it.audit,
                exact: it.exact,
                printed: it.printed,
            };
            (scores, it.graph)
        }))
    }
}

impl Engine for RemoteEngine {
    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop> {
        let wanted = |answer, _| if let Response::Tokens(tokens) = answer { Some(tokens.into()) } else { None };
        self.work(Task::Tokenize(self.sent(run)?), Some(run), wanted)
    }

    fn vocabulary(&mut self, run: &Run) -> Result<Vocabulary, Stop> {
        let wanted = |answer, _| if let Response::Vocabulary(pieces) = answer { Some(pieces.into()) } else { None };
        self.work(Task::Vocabulary(self.sent(run)?), Some(run), wanted)
    }

    fn run(&mut self, run: &Run, options: &RunOptions) -> Result<Scores, Stop> {
        let scored = self.score(run, options, None)?;
        Ok(scored.ok_or_else(|| self.remote.runner.error(garbled()))?.0)
    }

    fn trace(&mut self, run: &Run, options: &RunOptions, from: u32) -> Result<Option<(Scores, Graph)>, Stop> {
        Ok(self.score(run, options, Some(from))?.and_then(|(scores, graph)| Some((scores, graph?))))
    }

    fn wanted_tensors(&mut self, side: &Side, metadata: &Header) -> Result<WantedTensors, Stop> {
        let wanted = |answer, _| if let Response::Tensors(tensors) = answer { Some(tensors) } else { None };
        self.work(Task::WantedTensors { side: side.into(), header: metadata.encode().into() }, None, wanted)
    }

    fn size_name(&mut self, side: &Side, metadata: &Header) -> Result<String, Stop> {
        let wanted = |answer, _| if let Response::SizeName(name) = answer { Some(name) } else { None };
        self.work(Task::SizeName { side: side.into(), header: metadata.encode().into() }, None, wanted)
    }

    fn set_timeout(&mut self, timeout: Timeout) {
        self.timeout = timeout;
    }

    /// The other side may be on the same machine, and need the memory.
    fn restart(&mut self) {
        let was_used = !std::mem::replace(&mut self.restarts, true);
        let request = Request::Work { task: Task::Nothing.into(), restarts: true, timeout: self.timeout };
        self.connection.take_if(|connection| was_used && connection.ask(&request, None).is_err());
    }

    fn decode_time(&self) -> Duration {
        self.decode_time
    }
}

impl Drop for RemoteEngine {
    fn drop(&mut self) {
        self.restart();
        self.connection.take().into_iter().for_each(|connection| self.remote.give_back(connection));
    }
}
