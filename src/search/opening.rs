//! The first cases of a search from a pasted command: the command as written, against the plainest run.

use super::Search;
use super::candidate::Candidate;
use crate::case::{Case, Draw, Expect, Knob, Knobs, Model, Pattern, Relation, Run, Text, cost, rules};
use crate::compare::Harness;
use crate::error::Result;
use crate::explain::reference;
use crate::generate::{self, Length, SEEDS};
use crate::result::Failure;

const SHORT_TOKENS: u32 = 48;
/// Decoded one by one at the end of a short text, as a program does when it generates.
const GENERATED_TOKENS: u32 = 8;
/// Of a log of requests, the last ones.
const MOST_TEXTS: usize = 4;
/// The share of the time left that one such case may take.
const TIME_SHARE: f64 = 0.3;
/// No tokenizer packs more bytes into a token of the seeds.
const BYTES_PER_TOKEN: usize = 8;

/// A pasted command, beyond the knobs of side A.
#[derive(Clone, Debug, Default)]
pub struct Pasted {
    /// Its `-b`, which is an upper bound.
    pub batch: u32,
    pub slots: u32,
    /// Whether the slots have one cache, unless a flag says otherwise.
    pub shares_cache: bool,
    /// Other values that it lists for a knob.
    pub alternatives: Vec<(Knob, String)>,
    /// The user's own, without those of a corpus.
    pub texts: Vec<Text>,
}

#[derive(Clone, Default)]
pub struct Opening {
    /// A user's text is run whole.
    text: Option<Text>,
    chunk: u32,
    sequences: u32,
    generates: bool,
    alternative: Option<(Knob, String)>,
}

pub enum Opened {
    /// With the failure of a worker that was asked about its text, and with what had to be cut.
    Case {
        candidate: Box<Candidate>,
        failure: Option<Failure>,
        cut: Option<String>,
    },
    Impossible(String),
}

impl Opening {
    pub fn all(search: &Search) -> Vec<Opening> {
        let Some(pasted) = &search.pasted else { return Vec::new() };
        let short = Opening { chunk: SHORT_TOKENS, sequences: 1, ..Opening::default() };
        let mut all = vec![short.clone()];
        all.extend(search.space.testbed.routes.then(|| Opening { generates: true, ..short.clone() }));
        all.extend((pasted.slots > 1).then(|| Opening { sequences: pasted.slots, ..short.clone() }));
        let texts = &pasted.texts[pasted.texts.len().saturating_sub(MOST_TEXTS)..];
        all.extend(texts.iter().map(|text| Opening { text: Some(text.clone()), chunk: u32::MAX, ..short.clone() }));
        let ubatch = search.space.side(0, &Knobs::default()).knobs.count(Knob::Ubatch).unwrap_or(0);
        // Only the second half of a chunk is scored, and that should reach into a second ubatch.
        all.push(Opening { chunk: ubatch + SHORT_TOKENS, ..short.clone() });
        all.extend(pasted.alternatives.iter().map(|(knob, value)| {
            let size = value.parse().ok().filter(|_| knob.spec().draw == Draw::Batching);
            Opening {
                alternative: Some((*knob, value.clone())),
                chunk: size.unwrap_or(0) + SHORT_TOKENS,
                ..short.clone()
            }
        }));
        all
    }

    pub fn open(&self, search: &Search, model: Model, harness: &mut Harness, seconds_left: f64) -> Result<Opened> {
        let (space, facts) = (&search.space, harness.facts(&model)?);
        let shares_cache = self.sequences > 1 && search.pasted.as_ref().is_some_and(|pasted| pasted.shares_cache);
        let mut defaults = Knobs::default();
        defaults.put(Knob::UnifiedCache, shares_cache.then_some("on"));
        let mut side = space.side(0, &defaults);
        self.alternative.iter().for_each(|(knob, value)| side.knobs.set(*knob, value));
        let batch = side.knobs.own_count(Knob::Batch).unwrap_or(search.pasted.as_ref().map_or(u32::MAX, |it| it.batch));
        let seeds = || {
            let (seeds, bytes) = (SEEDS.concat(), self.chunk as usize * self.sequences as usize * BYTES_PER_TOKEN);
            Text::from(seeds.repeat(1 + bytes / seeds.len()).as_str()).between(0, bytes).into()
        };
        let mut run = Run::new(model, side, self.text.clone().unwrap_or_else(seeds));
        let tokens = harness.tokenize(&run)?.map(|tokens| tokens.len() as u32 / self.sequences);
        let wanted = self.chunk.min(*tokens.as_ref().unwrap_or(&SHORT_TOKENS));
        let mut chunk = wanted.min(space.longest_chunk() / self.sequences);
        if self.sequences > 1 {
            chunk = chunk.min(batch / self.sequences);
        }
        let plain = loop {
            let sized = [
                (Knob::Chunk, chunk),
                (Knob::Batch, batch.min(chunk * self.sequences)),
                (Knob::Chunks, self.sequences),
            ];
            let sized = sized.into_iter().fold(Knobs::default(), |knobs, (knob, value)| knobs.with(knob, value.max(1)));
            run.side.knobs.overlay(&sized.with(Knob::Chunk, chunk.max(3)));
            run.side.knobs.overlay(&space.pins_of(&[Knob::Chunk, Knob::Batch, Knob::Chunks]));
            let mut plain = reference(&run, run.batching().chunk.min(Knobs::default().batching().ubatch));
            if !generate::is_small(&facts) {
                plain.side.knobs.set(Knob::Threads, space.testbed.cores);
            }
            if chunk <= SHORT_TOKENS
                || cost::seconds(&plain, &facts, self.sequences as usize) <= seconds_left * TIME_SHARE
            {
                break plain;
            }
            chunk = (chunk / 2).max(SHORT_TOKENS);
        };
        let batching = run.batching();
        if self.generates && batching.sequences == 1 && batching.chunk > 2 * GENERATED_TOKENS {
            run.route = Pattern::Stepwise { at: batching.chunk - 1 - GENERATED_TOKENS }.into();
        }
        let too_short = (wanted < batching.chunk).then(|| format!("a text has only {wanted} tokens"));
        if let Some(cause) = too_short.or(rules::refusal(&run, &facts, space.testbed.max_sequences)) {
            return Ok(Opened::Impossible(format!("the command can't run as written: {cause}")));
        }
        let cut = (self.text.is_some() && batching.chunk < wanted).then(|| {
            format!("only {} of a text's {wanted} tokens ran as written; raise --time or --max-tokens", batching.chunk)
        });
        let case = Case { a: run, b: plain, relation: Relation::Given, expect: Expect::Close };
        let candidate = Candidate::new(case, &facts, Length::of_chunk(batching.chunk)).into();
        Ok(Opened::Case { candidate, failure: tokens.err(), cut })
    }
}
