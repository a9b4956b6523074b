//! From a run to calls of llama-perplexity, and from their output to scores.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::output::{self, Printed, Saved};
use super::process::{Ended, Process};
use super::program::{SAVE_FLAG, TEXT_FLAG, Tool};
use crate::case::{Knob, Model, Run, Scope, Side, Text, cost};
use crate::result::{KeptRows, Logits, RowScore, Scores, Stage, Stop, Tokens, little_endian};
use crate::sys::host;
use crate::sys::terminal::note;
use crate::target::watch::{Allowance, Watch};
use crate::target::{Engine, RunOptions, Vocabulary};

/// Some builds exit before their log is written out, and on a busy machine they do so more often than not.
const MAX_TRIES: u32 = 20;
/// A failure before decoding is quick to repeat, and the longest of these many logs says where it happened.
const FAILURE_TRIES: u32 = 3;
/// What may stand between a text and its padding. Which of them leaves the text's last tokens alone depends on the text.
const SEAMS: &[&str] = &["\n", "0", "a", ".", " ", "\u{1}"];
/// At least a token for every two bytes, with any pre-tokenizer.
const PADDING: &str = " 1 q";

pub struct ToolEngine {
    tool: Arc<Tool>,
    /// How much longer than `cost` says this side's runs have lately taken, at worst.
    slowness: f64,
    running_time: Duration,
}

/// What the saved log-probabilities of a run gave.
struct Rows {
    vocabulary: usize,
    scores: Vec<RowScore>,
    logits: Logits,
    /// Rows whose next token is too unlikely for its log-probability to have been saved.
    clipped: Vec<usize>,
}

enum Reading {
    Whole(Rows),
    /// The tool scores other tokens than were wanted.
    OtherTokens,
    CutShort,
}

impl ToolEngine {
    pub fn new(tool: Arc<Tool>) -> ToolEngine {
        ToolEngine { tool, slowness: 10.0, running_time: Duration::ZERO }
    }

    fn usual_seconds(&self, run: &Run, chunks: usize) -> Result<f64, Stop> {
        let facts = self.tool.setup.models.facts(&run.model)?;
        Ok(facts.bytes as f64 * 1e-9 + cost::tokenizing_seconds(&run.text) + cost::seconds(run, &facts, chunks))
    }

    fn watch(&self, usual_seconds: f64) -> Watch {
        let expected = Duration::from_secs_f64((usual_seconds * self.slowness.max(1.0)).min(1e6));
        Watch::new(expected, Allowance::usual(self.tool.capabilities.has_gpu()))
    }

    fn start(&self, run: &Run, chunks: usize, save: bool) -> Result<Process, Stop> {
        let setup = &self.tool.setup;
        let command = self.tool.perplexity(&setup.models.native_path(&run.model)?, &run.side, setup.verbose)?;
        let watch = self.watch(self.usual_seconds(run, chunks)?).with_call_of(run.batching().largest_call());
        Ok(Process::start(command, &run.text, [Some(TEXT_FLAG), save.then_some(SAVE_FLAG)], watch, setup)?)
    }

    /// The log is written by a thread of its own, so its end may be missing, and with it the stage and the cause.
    fn failure(&self, run: &Run, chunks: usize, mut ended: Ended) -> Stop {
        let says_enough = |log: &str| {
            output::refusal(log).is_some() || output::objection(log).is_some() || output::stage(log) == Stage::Decode
        };
        for _ in 1..FAILURE_TRIES {
            if says_enough(&ended.log) {
                break;
            }
            match self.start(run, chunks, true).and_then(|process| process.quiet().finish()) {
                Ok(again) if again.ending == ended.ending && again.log.len() > ended.log.len() => ended = again,
                Err(error @ Stop::Error(_)) => return error,
                _ => {}
            }
        }
        ended.failure().into()
    }

    /// `None` where only llama-perplexity can tell, and where llama-tokenize fails, which may be its own fault.
    fn ask_tokenizer(&self, run: &Run) -> Result<Option<Vec<i32>>, Stop> {
        if run.side.knobs.get(Knob::OverrideKv).is_some_and(|overrides| overrides.contains("tokenizer.")) {
            return Ok(None);
        }
        let setup = &self.tool.setup;
        let Some(command) = self.tool.tokenizer(&setup.models.native_path(&run.model)?, &run.side)? else {
            return Ok(None);
        };
        let watch = self.watch(cost::tokenizing_seconds(&run.text));
        let ended = Stop::settle(Process::start(command, &run.text, [None; 2], watch, setup)?.quiet().finish())?;
        Ok(ended.ok().filter(|ended| ended.is_success()).and_then(|ended| output::token_list(&ended.log)))
    }

    /// With chunks of one token, the saved file starts with the whole text. A text of one token is too short for that,
    /// and counts as empty.
    fn ask_perplexity_for_tokens(&self, run: &Run) -> Result<Vec<i32>, Stop> {
        let threads = if matches!(run.model, Model::File(_)) { host::default_threads() } else { 1 };
        let knobs = run.side.knobs.in_scope(Scope::Model).with(Knob::Chunk, 1).with(Knob::Batch, 1);
        let mut knobs = knobs.with(Knob::Threads, threads);
        knobs.overlay(&run.side.knobs.in_scope(Scope::Process));
        let run = Run { side: Side { knobs, ..run.side.clone() }, ..run.clone() };
        // A short list stays in the tool's buffer until every chunk is decoded.
        let chunks = run.text.len().min(2048);
        let mut process = self.start(&run, chunks, true)?.quiet();
        let mut stream = BufReader::new(&mut process);
        let opened = stream.fill_buf().is_ok_and(|start| !start.is_empty());
        if let Ok(saved) = Saved::read(&mut stream) {
            return Ok(saved.tokens);
        }
        let ended = process.finish()?;
        if opened && ended.is_success() { Ok(Vec::new()) } else { Err(self.failure(&run, chunks, ended)) }
    }

    fn read_rows(&self, process: &mut Process, wanted: &Scores, options: &RunOptions) -> Result<Reading, Stop> {
        let (batching, mut stream) = (wanted.batching, BufReader::with_capacity(64 << 10, process));
        let Ok(saved) = Saved::read(&mut stream) else { return Ok(Reading::CutShort) };
        let chunks = batching.chunks_in(wanted.tokens.len());
        if saved.chunk != batching.chunk as usize || saved.tokens != wanted.tokens[..chunks * saved.chunk] {
            return Ok(Reading::OtherTokens);
        }
        let (vocabulary, count) = (saved.vocabulary, chunks * batching.scored_per_chunk() as usize);
        let logits = Logits::new(&self.tool.setup.cache);
        let mut rows = Rows { vocabulary, scores: Vec::with_capacity(count), logits, clipped: Vec::new() };
        let (mut bytes, mut row) = (vec![0; saved.row_bytes()], vec![0.0; vocabulary]);
        let next_tokens = saved.tokens.chunks(saved.chunk).flat_map(|chunk| &chunk[saved.chunk / 2 + 1..]);
        for (index, &next) in next_tokens.enumerate() {
            if stream.read_exact(&mut bytes).is_err() {
                return Ok(Reading::CutShort);
            }
            let floor = output::decode_row(&bytes, &mut row);
            // These are log-probabilities already, and normalizing them again would count what clipping has added.
            let saved_next = row.get(next as usize).copied().unwrap_or(f32::NAN);
            rows.scores.push(RowScore { nll: -f64::from(saved_next), ..RowScore::of(&row, &bytes, next) });
            rows.clipped.extend((saved_next == floor).then_some(index));
            if options.keep.includes(index, count, vocabulary) {
                rows.logits.insert(index, &little_endian(&row))?;
            }
        }
        Ok(Reading::Whole(rows))
    }

    /// Fills in `scores` from the saved log-probabilities, unless `run`'s text has other tokens.
    fn score_by_rows(&self, run: &Run, scores: &mut Scores, options: &RunOptions) -> Result<bool, Stop> {
        let chunks = scores.batching.chunks_in(scores.tokens.len());
        for _ in 0..MAX_TRIES {
            let mut process = self.start(run, chunks, true)?;
            let (rows, ended) = match self.read_rows(&mut process, scores, options)? {
                Reading::OtherTokens => return Ok(false),
                Reading::CutShort => return Err(self.failure(run, chunks, process.finish()?)),
                Reading::Whole(rows) => (rows, process.finish()?),
            };
            if !ended.is_success() {
                return Err(ended.failure().into());
            }
            (scores.vocabulary, scores.rows, scores.logits) = (rows.vocabulary, rows.scores, rows.logits);
            let printed = Printed::parse(&ended.log).chunk_nlls();
            let per_chunk = scores.batching.scored_per_chunk() as usize;
            if rows.clipped.last().is_none_or(|row| row / per_chunk < printed.len()) {
                restore_clipped(&mut scores.rows, &rows.clipped, &printed, per_chunk);
                break;
            }
        }
        Ok(true)
    }

    /// Saving log-probabilities changes the last digits that the tool prints, so this run saves none. Says whether the
    /// output came whole.
    fn score_by_digits(&self, run: &Run, scores: &mut Scores) -> Result<bool, Stop> {
        let chunks = scores.batching.chunks_in(scores.tokens.len());
        for _ in 0..MAX_TRIES {
            let ended = self.start(run, chunks, false)?.finish()?;
            if !ended.is_success() || output::refusal(&ended.log).is_some() {
                return Err(self.failure(run, chunks, ended));
            }
            let printed = Printed::parse(&ended.log);
            if printed.complete && printed.running.len() == chunks {
                let row = |nll: f64| RowScore { hash: nll.to_bits(), nll, top_token: 0, finite: !nll.is_nan() };
                let per_chunk = scores.batching.scored_per_chunk() as usize;
                scores.rows = printed.chunk_nlls().into_iter().flat_map(|nll| vec![row(nll); per_chunk]).collect();
                scores.printed = Some((printed.line(), printed.estimate));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The tool wants two chunks of text even to score one, so a shorter text is padded past its scored tokens.
    fn score(&mut self, run: &Run, scores: &mut Scores, options: &RunOptions) -> Result<(), Stop> {
        let chunk = scores.batching.chunk as usize;
        let is_short = scores.tokens.len() < 2 * chunk;
        for seam in if is_short { SEAMS } else { &SEAMS[..1] } {
            let mut run = run.clone();
            if is_short {
                let padding = PADDING.repeat(chunk / 2 + 4);
                run.text = Text::from([&run.text[..], seam.as_bytes(), padding.as_bytes()].concat());
                run.side.knobs.set(Knob::Chunks, 1);
            }
            if options.keep == KeptRows::Nothing {
                if is_short && !self.tokenize(&run)?.starts_with(&scores.tokens[..chunk]) {
                    continue;
                }
                if self.score_by_digits(&run, scores)? {
                    return Ok(());
                }
            }
            if self.score_by_rows(&run, scores, options)? {
                if options.keep == KeptRows::Nothing {
                    note!("llama-perplexity never printed all its results, so these come from its 16-bit file");
                }
                return Ok(());
            }
        }
        Err(Stop::unsupported(
            Stage::Load,
            match is_short {
                true => "llama-perplexity needs two chunks of text, and any padding changes this text's last tokens",
                false => "llama-perplexity and the llama-tokenize beside it disagree on the tokens; rebuild both",
            },
        ))
    }
}

/// Shares out among a chunk's clipped rows what its printed perplexity shows to be missing.
fn restore_clipped(rows: &mut [RowScore], clipped: &[usize], chunk_nlls: &[f64], per_chunk: usize) {
    for together in clipped.chunk_by(|a, b| a / per_chunk == b / per_chunk) {
        let chunk = together[0] / per_chunk;
        let saved: f64 = rows[chunk * per_chunk..][..per_chunk].iter().map(|row| row.nll).sum();
        let missing = (chunk_nlls[chunk] * per_chunk as f64 - saved).max(0.0);
        together.iter().for_each(|&row| rows[row].nll += missing / together.len() as f64);
    }
}

impl Engine for ToolEngine {
    fn tokenize(&mut self, run: &Run) -> Result<Tokens, Stop> {
        if let Some(tokens) = self.tool.tokens.get(run) {
            return Ok(tokens);
        }
        let tokens = self.ask_tokenizer(run)?.map_or_else(|| self.ask_perplexity_for_tokens(run), Ok)?;
        Ok(self.tool.tokens.insert(run, tokens.into()))
    }

    fn vocabulary(&mut self, _: &Run) -> Result<Vocabulary, Stop> {
        Ok(Vocabulary::default())
    }

    fn run(&mut self, run: &Run, options: &RunOptions) -> Result<Scores, Stop> {
        if !run.route.is_plain() || !run.prelude.is_empty() {
            return Err(Stop::unsupported(
                Stage::Load,
                "llama-perplexity can't take a route or a prelude; that needs the library engine",
            ));
        }
        let (tokens, batching) = (self.tokenize(run)?, run.batching());
        // A text of one token may have passed for empty, which must not look like a difference between tokenizers.
        if tokens.is_empty() {
            return Err(Stop::unsupported(
                Stage::Load,
                format!("the text has next to no tokens, and a chunk needs {}", batching.chunk),
            ));
        }
        let chunks = batching.chunks_in(tokens.len());
        let mut scores = Scores::new(tokens, run, false, &self.tool.setup.cache);
        if chunks > 0 {
            let start = Instant::now();
            self.score(run, &mut scores, options)?;
            let ratio = start.elapsed().as_secs_f64() / self.usual_seconds(run, chunks)?.max(0.2);
            self.slowness = (self.slowness * 0.99).max(ratio);
            self.running_time += start.elapsed();
        }
        Ok(scores)
    }

    /// Every run has a fresh process already.
    fn restart(&mut self) {}

    /// The tool's whole time, since its decoding can't be timed from outside.
    fn decode_time(&self) -> Duration {
        self.running_time
    }
}
