//! Feeds a text's chunks to a context, as llama-perplexity does or by the steps of a route.

use std::ops::Range;

use crate::case::{Batching, Call, Content, ContextCall, Route, Sequences, Span};

/// One token of a decode call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub token: i32,
    pub position: i32,
    pub sequence: i32,
    pub wants_logits: bool,
}

/// Why a route can't go on.
#[derive(Debug, PartialEq)]
pub enum Halt {
    /// llama.cpp's rules don't call for this refusal.
    Refused(String),
    /// The build or the model has no such feature.
    Unsupported(String),
}

/// The part of a llama.cpp context that routes use.
pub trait Llama {
    /// Returns what `llama_decode` does.
    fn decode(&mut self, entries: &[Entry]) -> i32;
    /// The same for a call whose results aren't wanted, which may be aborted after so many operations.
    fn attempt(&mut self, entries: &[Entry], abort_after: Option<u32>) -> i32;
    /// The logits of an entry of the last call, or in their place its embedding.
    fn logits(&mut self, entry: usize) -> Result<&[f32], Halt>;
    /// Says whether decoding can go on from there, which after a removal it may not.
    fn call(&mut self, call: &ContextCall) -> Result<bool, Halt>;
    fn can_shift(&mut self) -> bool;
    /// The positions that one sequence needs to overfill the cache, unless the model has fewer.
    fn overfilling_length(&mut self) -> u32;
    /// Whether a batch needs free cells in one run, which removals may not leave though there are enough.
    fn needs_adjacent_cells(&self) -> bool {
        false
    }
}

const NO_SLOT: i32 = 1;
const ABORTED: i32 = 2;

/// Passes on what `llama_decode` returned, if that is success or this.
fn allowing(allowed: i32, code: i32) -> Result<i32, Halt> {
    if code == 0 || code == allowed { Ok(code) } else { Err(Halt::Refused(format!("llama_decode returned {code}"))) }
}

/// Receives each scored row as often as a route takes it: its index among all the scored rows, its logits, and the token
/// that came next.
type Sink<'a> = dyn FnMut(usize, &[f32], i32) -> Result<(), Halt> + 'a;

/// Decodes every chunk. Where the vocabulary adds a `bos`, it replaces each chunk's first token. Returns what
/// llama.cpp declined to do, where a route had to get round that.
pub fn evaluate(
    llama: &mut dyn Llama,
    tokens: &[i32],
    bos: Option<i32>,
    batching: Batching,
    route: &Route,
    sink: &mut Sink,
) -> Result<Option<&'static str>, Halt> {
    let chunks = batching.chunks_in(tokens.len());
    let together = if route.is_plain() { batching.sequences as usize } else { 1 };
    let (entries, scored) = Default::default();
    let mut feeder = Feeder { llama, tokens, bos, batching, sink, entries, scored, embeddings: false };
    let can_shift = feeder.llama.can_shift();
    for first in (0..chunks).step_by(together) {
        feeder.llama.call(&ContextCall::Clear)?;
        match route.is_plain() {
            true => feeder.feed_together(first..chunks.min(first + together))?,
            false => feeder.take_steps(first, route, can_shift)?,
        }
    }
    // A long route has other things to test.
    let is_in_vain = !can_shift && route.latest_start() > 0 && !route.is_free_form();
    Ok(is_in_vain.then_some("the model's memory can't shift"))
}

struct Feeder<'a, 'b> {
    llama: &'a mut dyn Llama,
    tokens: &'a [i32],
    bos: Option<i32>,
    batching: Batching,
    sink: &'a mut Sink<'b>,
    entries: Vec<Entry>,
    /// For the call being built: the entry, chunk and position of each row to score.
    scored: Vec<(usize, usize, u32)>,
    /// Every token is an output while this is on.
    embeddings: bool,
}

impl Feeder<'_, '_> {
    fn feed_together(&mut self, chunks: Range<usize>) -> Result<(), Halt> {
        let Batching { chunk: end, batch, .. } = self.batching;
        (0..end).step_by(batch as usize).try_for_each(|from| {
            for (sequence, chunk) in (0..).zip(chunks.clone()) {
                let positions = from..end.min(from + batch);
                self.add(chunk, Span { sequence, positions, start: 0, content: Content::Text });
            }
            self.decode()
        })
    }

    fn take_steps(&mut self, chunk: usize, route: &Route, can_shift: bool) -> Result<(), Halt> {
        let mut sequences = Sequences::new(self.batching, can_shift);
        for step in &route.steps {
            let illegal = || Halt::Unsupported(format!("the step \"{step}\" is illegal here"));
            let calls = sequences.apply(step).ok_or_else(illegal)?;
            self.make_calls(chunk, calls, &sequences)?;
        }
        self.make_calls(chunk, sequences.close(), &sequences)
    }

    /// `sequences` is what the context should hold afterwards.
    fn make_calls(&mut self, chunk: usize, calls: Vec<Call>, sequences: &Sequences) -> Result<(), Halt> {
        for call in calls {
            match call {
                Call::Decode(spans) => {
                    spans.into_iter().for_each(|span| self.add(chunk, span));
                    self.decode()?;
                }
                Call::Abort { span, after } => drop(allowing(ABORTED, self.attempt(chunk, [span], Some(after)))?),
                Call::Overfill { sequence, beside } => self.overfill(chunk, sequence, beside)?,
                Call::Context(call) => {
                    if let ContextCall::Embeddings(on) = call {
                        self.embeddings = on;
                    }
                    // The refusal is put to the test all the same, so this counts as run.
                    if let (false, Some(sequence)) = (self.llama.call(&call)?, call.sequence_at_risk()) {
                        self.make_calls(chunk, sequences.refill(sequence), sequences)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Halves a call that finds no slot, as llama-server does.
    fn overfill(&mut self, chunk: usize, sequence: u32, beside: Vec<Span>) -> Result<(), Halt> {
        let draft = |positions| Span { sequence, positions, start: 0, content: Content::Draft };
        let (mut at, mut size, most) = (0, self.batching.batch, self.llama.overfilling_length());
        while size > 0 && at + size <= most {
            match allowing(NO_SLOT, self.attempt(chunk, [draft(at..at + size)], None))? {
                0 => at += size,
                _ => size /= 2,
            }
        }
        let all = beside.into_iter().chain([draft(at..at + 1)]);
        match size == 0 && allowing(NO_SLOT, self.attempt(chunk, all, None))? == 0 {
            true => Err(Halt::Refused("llama_decode took a token for which it had just found no slot".into())),
            false => Ok(()),
        }
    }

    fn attempt(&mut self, chunk: usize, drafts: impl IntoIterator<Item = Span>, abort_after: Option<u32>) -> i32 {
        drafts.into_iter().for_each(|span| self.add(chunk, span));
        self.llama.attempt(&std::mem::take(&mut self.entries), abort_after)
    }

    fn token(&self, chunk: usize, position: u32) -> i32 {
        let own = self.tokens[chunk * self.batching.chunk as usize + position as usize];
        self.bos.filter(|_| position == 0).unwrap_or(own)
    }

    fn add(&mut self, chunk: usize, Span { sequence, positions, start, content }: Span) {
        let Batching { chunk: length, .. } = self.batching;
        for position in positions {
            // The stock tool asks for the last position's logits too, and the shape of a batch changes its bits.
            let is_taken = content == Content::Text && position >= self.batching.first_scored();
            if is_taken && position < length - 1 {
                self.scored.push((self.entries.len(), chunk, position));
            }
            let source = if content == Content::Draft { length - 1 - position % length } else { position };
            self.entries.push(Entry {
                token: self.token(chunk, source),
                position: (start + position) as i32,
                sequence: sequence as i32,
                wants_logits: is_taken || self.embeddings,
            });
        }
    }

    fn decode(&mut self) -> Result<(), Halt> {
        match self.llama.decode(&self.entries) {
            NO_SLOT if self.llama.needs_adjacent_cells() => {
                return Err(Halt::Unsupported("the cache has too few adjacent free cells".into()));
            }
            code => allowing(0, code)?,
        };
        for &(entry, chunk, position) in &self.scored {
            let Batching { chunk: length, .. } = self.batching;
            let row = chunk * self.batching.scored_per_chunk() as usize + (position - length / 2) as usize;
            let next = self.token(chunk, position + 1);
            (self.sink)(row, self.llama.logits(entry)?, next)?;
        }
        self.entries.clear();
        self.scored.clear();
        Ok(())
    }
}

#[cfg(test)]
#[path = "feed_tests.rs"]
mod tests;
