//! From logits to perplexities, in the arithmetic that gives llama-perplexity's digits.

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Logits;
use crate::case::{Batching, Run, row_names};

/// The name of a row that is compared with none.
pub(super) const UNNAMED: u64 = 0;

/// The tokens of a whole text.
pub type Tokens = Arc<[i32]>;

/// What is kept of one scored position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RowScore {
    pub hash: u64,
    /// Negative log-likelihood of the next token.
    pub nll: f64,
    pub top_token: u32,
    /// A logit of minus infinity only bans a token, and counts as finite.
    pub finite: bool,
}

impl RowScore {
    /// `bytes` are the logits as the engine saw them.
    pub fn of(logits: &[f32], bytes: &[u8], next: i32) -> RowScore {
        let top = largest(logits);
        // The subtraction and the exponential are in f32 and the sum in f64; any other mix changes the last digits.
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - top).exp())).sum();
        let target = logits.get(next as usize).map_or(f32::NAN, |logit| logit - top);
        RowScore {
            hash: xxhash_rust::xxh3::xxh3_64(bytes),
            nll: -(f64::from(target) - sum.ln()),
            top_token: logits.iter().position(|logit| *logit == top).unwrap_or(0) as u32,
            finite: sum.is_finite(),
        }
    }

    /// For a row that was taken before. It is equal to another run's only if every take is.
    pub fn after(self, earlier: RowScore) -> RowScore {
        let both = xxhash_rust::xxh3::xxh3_64_with_seed(&self.hash.to_le_bytes(), earlier.hash);
        let hash = if self.hash == earlier.hash { self.hash } else { both };
        RowScore { hash, finite: self.finite && earlier.finite, ..self }
    }
}

/// In lanes, so that it vectorises.
fn largest(values: &[f32]) -> f32 {
    let (blocks, rest) = values.as_chunks::<16>();
    let mut lanes = [f32::NEG_INFINITY; 16];
    for block in blocks {
        for (lane, value) in lanes.iter_mut().zip(block) {
            *lane = if *value > *lane { *value } else { *lane };
        }
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

/// The result of one run.
#[derive(Clone, Debug)]
pub struct Scores {
    pub tokens: Tokens,
    pub batching: Batching,
    /// Logits in a row.
    pub vocabulary: usize,
    /// Chunk after chunk, in position order.
    pub rows: Vec<RowScore>,
    /// For each row, a name for the tokens that it should have seen.
    pub names: Vec<u64>,
    pub logits: Logits,
    /// A step of the route that the build declined.
    pub declined: Option<String>,
    /// Of a run that was audited.
    pub audit: Option<super::Audit>,
    /// False where the engine saw rounded log-probabilities, and not the logits.
    pub exact: bool,
    /// The stock tool's own two lines, where the rows are only worked out from those.
    pub printed: Option<(String, Option<String>)>,
}

/// A chunk's own perplexity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Chunk {
    /// `None` for NaN and infinity, which JSON lacks; `bits` tells which.
    pub perplexity: Option<f64>,
    /// The f64 in hex.
    pub bits: String,
}

impl Chunk {
    pub(crate) fn new(perplexity: f64) -> Chunk {
        Chunk { perplexity: Some(perplexity).filter(|p| p.is_finite()), bits: format!("{:016x}", perplexity.to_bits()) }
    }
}

/// What one side gave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// Tokens in the whole text.
    pub tokens: usize,
    pub chunks: Vec<Chunk>,
}

impl Scores {
    /// Without rows as yet. Logits that don't fit in memory go to `scratch`.
    pub fn new(tokens: Tokens, run: &Run, exact: bool, scratch: &Path) -> Scores {
        let (batching, logits) = (run.batching(), Logits::new(scratch));
        let names = row_names(&tokens, batching, run.route.text_mode());
        Scores {
            tokens,
            batching,
            vocabulary: 0,
            rows: Vec::new(),
            names,
            logits,
            exact,
            declined: None,
            audit: None,
            printed: None,
        }
    }

    /// For one chunk, whose earlier rows were not asked for. Those get no name, and leave its perplexity as it is.
    pub fn set_last_rows(&mut self, last: Vec<RowScore>) {
        let nll = last.iter().map(|row| row.nll).sum::<f64>() / last.len() as f64;
        let earlier = self.names.len() - last.len();
        self.names[..earlier].fill(UNNAMED);
        self.rows = [vec![RowScore { nll, finite: true, ..RowScore::default() }; earlier], last].concat();
    }

    fn chunks(&self) -> impl Iterator<Item = &[RowScore]> {
        self.rows.chunks(self.batching.scored_per_chunk() as usize)
    }

    /// The chunk, from 0, and the position in it of a row.
    pub fn locate(&self, row: usize) -> (u32, u32) {
        let per_chunk = self.batching.scored_per_chunk() as usize;
        ((row / per_chunk) as u32, self.batching.first_scored() + (row % per_chunk) as u32)
    }

    pub fn summary(&self) -> Summary {
        let own =
            |rows: &[RowScore]| Chunk::new((rows.iter().map(|row| row.nll).sum::<f64>() / rows.len() as f64).exp());
        Summary { tokens: self.tokens.len(), chunks: self.chunks().map(own).collect() }
    }

    /// The stock tool's `[1]…,[2]…,` line, and its final estimate where it would print one.
    pub fn stock_lines(&self) -> (String, Option<String>) {
        if let Some(printed) = &self.printed {
            return printed.clone();
        }
        let (mut sum, mut squares, mut count) = (0.0, 0.0, 0.0);
        let mut running = String::new();
        for (number, rows) in (1..).zip(self.chunks()) {
            sum += rows.iter().map(|row| row.nll).sum::<f64>();
            squares += rows.iter().map(|row| row.nll * row.nll).sum::<f64>();
            count += rows.len() as f64;
            let _ = write!(running, "[{number}]{:.4},", (sum / count).exp());
        }
        let mean = sum / count;
        let variance = squares / count - mean * mean;
        let error = mean.exp() * (variance / (count - 1.0)).sqrt();
        let estimate = (variance > 0.0).then(|| format!("Final estimate: PPL = {:.4} +/- {error:.5}", mean.exp()));
        (running.to_lowercase(), estimate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_logits_cost_the_log_of_the_vocabulary() {
        assert_eq!(RowScore::of(&[3.0; 40], b"", 7).nll, 40f64.ln());
    }

    #[test]
    fn nan_and_infinity_are_noticed_and_a_banned_token_is_not() {
        let finite = |odd: f32| RowScore::of(&[1.0, odd, 2.0], b"", 0).finite;
        assert_eq!([finite(f32::NAN), finite(f32::INFINITY), finite(f32::NEG_INFINITY)], [false, false, true]);
    }
}
