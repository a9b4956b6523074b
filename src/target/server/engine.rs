//! From a history of requests to a fresh server's answers, and from those to scores.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use super::process::Running;
use crate::case::{Completion, History, Request, Run, Side, cost};
use crate::model::Header;
use crate::result::{Graph, RowScore, Scores, Stage, Stop, Tokens, little_endian};
use crate::target::watch::{Allowance, Watch};
use crate::target::{Engine, RunOptions, Timeout, Vocabulary, WantedTensors};

/// The server's probabilities are in F32, and below this they lose their digits and then become zero.
const LEAST_LOG_PROBABILITY: f32 = -80.0;
/// How much longer than `cost` says a server may take, beyond a watch's own allowance.
const SLOWNESS: f64 = 3.0;

/// An engine that passes histories of requests to a server, and leaves all else to another.
pub struct WithServer {
    engine: Box<dyn Engine>,
    server: Arc<Server>,
    has_gpu: bool,
    serving_time: Duration,
}

#[derive(Deserialize)]
struct Answer {
    index: usize,
    #[serde(default)]
    completion_probabilities: Vec<Generated>,
}

#[derive(Deserialize)]
struct Generated {
    id: i32,
    top_logprobs: Vec<Candidate>,
}

#[derive(Deserialize)]
struct Candidate {
    id: usize,
    /// JSON has no NaN.
    logprob: Option<f32>,
}

/// The tokens that every prompt of the request is made to go on with.
fn forced<'a>(completion: &Completion, chunk: &'a [i32]) -> &'a [i32] {
    &chunk[completion.prompts[0].end() as usize..][..completion.predict as usize]
}

fn body(completion: &Completion, chunk: &[i32], probabilities: usize, streams: bool) -> Value {
    let prompts = Vec::from_iter(completion.prompts.iter().map(|prompt| prompt.tokens(chunk)));
    let grammar =
        forced(completion, chunk).iter().fold("root ::=".to_owned(), |rule, token| format!("{rule} <[{token}]>"));
    json!({
        "prompt": if let [prompt] = &prompts[..] { json!(prompt) } else { json!(prompts) },
        "n_predict": completion.predict,
        "n_cmpl": completion.completions,
        "n_cache_reuse": completion.reuse,
        "id_slot": completion.slot.map_or(-1, i64::from),
        "n_probs": probabilities,
        "stream": streams,
        "grammar": grammar,
        "temperature": 0,
        "response_fields": ["index", "completion_probabilities"],
    })
}

impl WithServer {
    pub fn new(engine: Box<dyn Engine>, server: Arc<Server>, has_gpu: bool) -> WithServer {
        WithServer { engine, server, has_gpu, serving_time: Duration::ZERO }
    }

    fn serve(&mut self, run: &Run, history: &History, scores: &mut Scores, options: &RunOptions) -> Result<(), Stop> {
        let (server, batching, tokens) = (&self.server, run.batching(), scores.tokens.clone());
        if let Some(knob) = server.lacking(run)? {
            return Err(Stop::unsupported(Stage::Load, format!("llama-server lacks {}", knob.spelling())));
        }
        let (facts, chunk) = (server.setup.models.facts(&run.model)?, &tokens[..batching.chunk as usize]);
        let usual = facts.bytes as f64 * 1e-9 + cost::seconds(run, &facts, 1);
        let watch = || Watch::new(Duration::from_secs_f64((usual * SLOWNESS).min(1e6)), Allowance::usual(self.has_gpu));
        let mut running = Running::start(|| server.command(run, history), watch, &server.setup)?;
        let (vocabulary, count) = (facts.vocabulary as usize, batching.scored_per_chunk() as usize);
        let mut rows: Vec<Option<RowScore>> = vec![None; count];
        for request in &history.requests {
            let mut on_slot = |slot: u32, action: &str| {
                running.post(
                    &format!("/slots/{slot}?action={action}"),
                    &json!({"filename": "slot.bin"}),
                    false,
                    watch(),
                )
            };
            let (completion, is_cancelled) = match request {
                Request::Complete(completion) => (completion, false),
                Request::Cancel(completion) => (completion, true),
                // The server may decline any of these, and must then go on as if it had not been asked.
                Request::Save { slot } | Request::Restore { slot } | Request::Erase { slot } => {
                    on_slot(*slot, request.action())?;
                    continue;
                }
            };
            let positions = completion.rows(batching);
            let is_scored = !is_cancelled && positions.iter().any(Option::is_some);
            let body = body(completion, chunk, if is_scored { vocabulary } else { 0 }, is_cancelled);
            let reply = running.post("/completion", &body, is_cancelled, watch())?;
            if reply.status != 200 {
                return Err(Stop::unsupported(
                    Stage::Decode,
                    format!("llama-server declines a request: {}", reply.complaint()),
                ));
            }
            if !is_scored {
                continue;
            }
            let generated = generated(&reply.body).filter(|generated| {
                let wanted = forced(completion, chunk).iter().cycle().take(positions.len());
                generated.iter().map(|it| &it.id).eq(wanted)
                    && generated.iter().all(|it| it.top_logprobs.len() == vocabulary)
            });
            let no_rows = || {
                Stop::unsupported(Stage::Decode, "llama-server doesn't give each forced token with all probabilities")
            };
            for (generated, position) in generated.ok_or_else(no_rows)?.into_iter().zip(positions) {
                let Some(row) = position.map(|position| (position - batching.first_scored()) as usize) else {
                    continue;
                };
                let mut values = vec![f32::NAN; vocabulary];
                for Candidate { id, logprob } in generated.top_logprobs.into_iter().filter(|it| it.id < vocabulary) {
                    values[id] = logprob.map_or(f32::NAN, |value| value.max(LEAST_LOG_PROBABILITY));
                }
                let bytes = little_endian(&values);
                let score = RowScore::of(&values, &bytes, chunk[batching.first_scored() as usize + row + 1]);
                rows[row] = Some(rows[row].map_or(score, |earlier| score.after(earlier)));
                if options.keep.includes(row, count, vocabulary) {
                    scores.logits.insert(row, &bytes)?;
                }
            }
        }
        scores.vocabulary = vocabulary;
        scores.set_last_rows(rows.into_iter().flatten().collect());
        Ok(())
    }
}

/// Every answer's tokens, in the order of the prompts.
fn generated(reply: &[u8]) -> Option<Vec<Generated>> {
    let mut answers: Vec<Answer> = match reply.first()? {
        b'[' => serde_json::from_slice(reply).ok()?,
        _ => vec![serde_json::from_slice(reply).ok()?],
    };
    answers.sort_by_key(|answer| answer.index);
    Some(answers.into_iter().flat_map(|answer| answer.completion_probabilities).collect())
}

impl Engine for WithServer {
    fn run(&mut self, run: &Run, options: &RunOptions) -> Result<Scores, Stop> {
        let Some(history) = &run.route.history else { return self.engine.run(run, options) };
        let mut scores = Scores::new(self.engine.tokenize(run)?, run, true, &self.server.setup.cache);
        if run.batching().chunks_in(scores.tokens.len()) > 0 {
            // The worker that tokenized it holds a copy of the model.
            if self.server.setup.models.facts(&run.model)?.bytes > 1 << 30 {
                self.engine.restart();
            }
            let start = Instant::now();
            self.serve(run, history, &mut scores, options)?;
            self.serving_time += start.elapsed();
        }
        Ok(scores)
    }

    fn trace(&mut self, run: &Run, options: &RunOptions, from: u32) -> Result<Option<(Scores, Graph)>, Stop> {
        if run.route.history.is_some() { Ok(None) } else { self.engine.trace(run, options, from) }
    }

    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop> {
        self.engine.tokenize(run)
    }

    fn vocabulary(&mut self, run: &Run) -> Result<Vocabulary, Stop> {
        self.engine.vocabulary(run)
    }

    fn wanted_tensors(&mut self, side: &Side, metadata: &Header) -> Result<WantedTensors, Stop> {
        self.engine.wanted_tensors(side, metadata)
    }

    fn size_name(&mut self, side: &Side, metadata: &Header) -> Result<String, Stop> {
        self.engine.size_name(side, metadata)
    }

    fn expect(&mut self, run: &Run) {
        self.engine.expect(run);
    }

    fn set_timeout(&mut self, timeout: Timeout) {
        self.engine.set_timeout(timeout);
    }

    /// Every history has a fresh server already.
    fn restart(&mut self) {
        self.engine.restart();
    }

    /// With a server's whole time, since its decoding can't be timed from outside.
    fn decode_time(&self) -> Duration {
        self.engine.decode_time() + self.serving_time
    }
}
