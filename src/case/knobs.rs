//! Values for the knobs, and the batching that llama-perplexity derives from them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::knob_table::{Kind, Knob, Scope};

/// Canonical values of the knobs that are set. Any other knob has llama-perplexity's default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<Knob, String>")]
pub struct Knobs(BTreeMap<Knob, String>);

/// How a text is cut up and fed, after llama-perplexity's and llama.cpp's clamping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batching {
    pub chunk: u32,
    pub sequences: u32,
    pub batch: u32,
    pub ubatch: u32,
    /// `None` scores every whole chunk of the text.
    pub chunks: Option<u32>,
}

impl Batching {
    pub fn first_scored(&self) -> u32 {
        self.chunk / 2
    }

    /// The last position has no next token to be scored on.
    pub fn scored_per_chunk(&self) -> u32 {
        self.chunk - 1 - self.first_scored()
    }

    pub fn chunks_in(&self, tokens: usize) -> usize {
        (tokens / self.chunk as usize).min(self.chunks.map_or(usize::MAX, |chunks| chunks as usize))
    }

    /// Tokens decoded, counting one chunk where `--chunks` isn't set.
    pub fn tokens(&self) -> u64 {
        u64::from(self.chunk) * u64::from(self.chunks.unwrap_or(1))
    }

    /// Sequences that really hold a chunk.
    pub fn busy_sequences(&self) -> u32 {
        self.sequences.min(self.chunks.unwrap_or(u32::MAX))
    }

    /// The most tokens that one decode call gets.
    pub fn largest_call(&self) -> u32 {
        self.batch.min(self.chunk * self.busy_sequences())
    }
}

impl Knobs {
    /// The value that was set, or else the default.
    pub fn get(&self, knob: Knob) -> Option<&str> {
        self.0.get(&knob).map(String::as_str).or(knob.spec().default)
    }

    pub fn is_set(&self, knob: Knob) -> bool {
        self.0.contains_key(&knob)
    }

    pub fn is(&self, knob: Knob, value: &str) -> bool {
        self.get(knob) == Some(value)
    }

    pub fn count(&self, knob: Knob) -> Option<u32> {
        self.get(knob)?.parse().ok()
    }

    /// The count, unless it is only the default.
    pub fn own_count(&self, knob: Knob) -> Option<u32> {
        self.count(knob).filter(|_| self.is_set(knob))
    }

    /// The value must be canonical; see [`Knob::canonical`] for one from outside.
    pub fn set(&mut self, knob: Knob, value: impl ToString) {
        self.0.insert(knob, value.to_string());
    }

    /// Sets a value, but leaves a default unset, so that builds which lack the knob can run the case too.
    pub fn put(&mut self, knob: Knob, value: Option<&str>) {
        match value {
            Some(value) if Some(value) != knob.spec().default => self.set(knob, value),
            _ => self.unset(knob),
        }
    }

    pub fn unset(&mut self, knob: Knob) {
        self.0.remove(&knob);
    }

    pub fn with(mut self, knob: Knob, value: impl ToString) -> Knobs {
        self.set(knob, value);
        self
    }

    /// The knobs that are set, in the table's order.
    pub fn iter(&self) -> impl Iterator<Item = (Knob, &str)> {
        self.0.iter().map(|(knob, value)| (*knob, value.as_str()))
    }

    pub fn in_scope(&self, scope: Scope) -> Knobs {
        Knobs(self.iter().filter(|(knob, _)| knob.spec().scope == scope).map(|(k, v)| (k, v.to_owned())).collect())
    }

    pub fn overlay(&mut self, other: &Knobs) {
        self.0.extend(other.0.clone());
    }

    pub fn differences(&self, other: &Knobs) -> Vec<Knob> {
        Knob::ALL.iter().copied().filter(|&knob| self.get(knob) != other.get(knob)).collect()
    }

    pub fn threads(&self) -> u32 {
        self.count(Knob::Threads).unwrap_or(1)
    }

    pub fn batch_threads(&self) -> u32 {
        self.count(Knob::BatchThreads).unwrap_or(self.threads())
    }

    pub fn batching(&self) -> Batching {
        let count = |knob| self.count(knob).unwrap_or(1);
        let chunk = count(Knob::Chunk);
        let sequences = (count(Knob::Batch) / chunk).max(1);
        let batch = count(Knob::Batch).min(sequences * chunk);
        Batching { chunk, sequences, batch, ubatch: count(Knob::Ubatch).min(batch), chunks: self.count(Knob::Chunks) }
    }

    /// The shell words that set one knob: `VAR=value`, or a flag with its value.
    pub fn words(knob: Knob, value: &str) -> Vec<String> {
        match knob.spec().kind {
            Kind::Switch { .. } => vec![format!("{}={value}", knob.spelling())],
            Kind::Toggle { .. } if value == "on" => vec![knob.spelling().into()],
            Kind::Toggle { off } => off.iter().take(1).map(|flag| flag.to_string()).collect(),
            _ => vec![knob.spelling().into(), value.into()],
        }
    }
}

impl TryFrom<BTreeMap<Knob, String>> for Knobs {
    type Error = String;

    fn try_from(values: BTreeMap<Knob, String>) -> Result<Knobs, String> {
        values.into_iter().map(|(knob, value)| Ok((knob, knob.canonical(&value)?))).collect::<Result<_, _>>().map(Knobs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_give_four_sequences() {
        let expected = Batching { chunk: 512, sequences: 4, batch: 2048, ubatch: 512, chunks: None };
        assert_eq!(Knobs::default().batching(), expected);
    }

    #[test]
    fn a_batch_is_rounded_down_to_whole_chunks_and_bounds_the_ubatch() {
        let batching = Knobs::default().with(Knob::Chunk, 100).with(Knob::Batch, 250).batching();
        assert_eq!((batching.sequences, batching.batch, batching.ubatch), (2, 200, 200));
    }

    #[test]
    fn stored_values_are_checked() {
        for hostile in [r#"{"threads":"100000"}"#, r#"{"LD_PRELOAD":"x"}"#, r#"{"GGML_CUDA_DEVICES":"/x.so"}"#] {
            assert!(serde_json::from_str::<Knobs>(hostile).is_err(), "{hostile}");
        }
    }
}
