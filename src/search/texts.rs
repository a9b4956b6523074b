//! Gives a candidate its texts: of the right shard, and with enough tokens for the model in hand.

use std::collections::HashSet;

use rand::Rng;
use rand::seq::IndexedRandom;

use super::Search;
use super::candidate::Candidate;
use crate::case::{Case, Relation, Run, Text, fingerprint};
use crate::compare::Harness;
use crate::error::Result;
use crate::generate::{self, Length, Random, SEEDS, Texts};
use crate::model::{SENTENCEPIECE, rare_tokenizers};
use crate::result::Failure;
use crate::sys::interrupt;

const SPARE_TOKENS: usize = 4;
const MAX_DOUBLINGS: u32 = 12;

pub enum Written {
    Done,
    /// The candidate has its texts, but a worker failed when it was asked about them.
    Despite(Failure),
    OtherShard,
}

pub struct TextWriter<'a> {
    search: &'a Search,
    texts: Texts,
    bytes_per_token: f64,
    /// Pre-tokenizers that have had a run of every class, or have no patterns; `None` is that of the user's model.
    surveyed: HashSet<Option<String>>,
}

impl<'a> TextWriter<'a> {
    pub fn new(search: &'a Search) -> TextWriter<'a> {
        // The user's texts are drawn on as often as ours, however few they are.
        let users = search.texts.iter().cycle().take(search.texts.len().max(SEEDS.len())).cloned();
        let texts = Texts::new(SEEDS.iter().map(|seed| Text::from(*seed)).chain(users).collect());
        TextWriter { search, texts, bytes_per_token: 2.0, surveyed: HashSet::from([Some(SENTENCEPIECE.into())]) }
    }

    pub fn write(&mut self, candidate: &mut Candidate, harness: &mut Harness, random: &mut Random) -> Result<Written> {
        let (vocabulary, mut failure) = match harness.vocabulary(&candidate.case.a)? {
            Ok(vocabulary) => (vocabulary, None),
            Err(failure) => (Default::default(), Some(failure)),
        };
        let tokens = candidate.case.a.batching().tokens() as usize + SPARE_TOKENS;
        let bytes = (tokens as f64 * self.bytes_per_token) as usize;
        let Some(mut text) = self.start(candidate, bytes, &vocabulary, random)? else { return Ok(Written::OtherShard) };
        if candidate.length == Length::HugeText {
            let tokenizer = candidate.case.recipe().map(|recipe| recipe.pre_tokenizer.clone());
            let is_rare = rare_tokenizers().any(|name| tokenizer.as_deref() == Some(name));
            text = match self.surveyed.insert(tokenizer) {
                true if is_rare => self.texts.of_every_kind(&text, &vocabulary, random),
                true => Texts::runs_of_every_class(&text, random),
                false => self.texts.huge(&text, &vocabulary, random),
            };
        }
        // A server holds back a token that ends inside a character, and a grammar can't force an empty one.
        let is_served = candidate.case.b.route.history.is_some();
        let usable = |text: Text| if is_served { text.in_ascii() } else { text };
        let mut run = Run { text: usable(text), ..candidate.case.a.clone() };
        for _ in 0..MAX_DOUBLINGS {
            match harness.tokenize(&run)? {
                Ok(made) if made.len() < tokens => {
                    let more = self.texts.compose(run.text.len().max(bytes), &vocabulary, random);
                    run.text = usable([&run.text[..], &more].concat().into());
                    continue;
                }
                Ok(made) => {
                    let seen = (run.text.len() as f64 / made.len() as f64).min(8.0);
                    self.bytes_per_token += (seen * 1.3 - self.bytes_per_token) * 0.1;
                }
                Err(in_tokenizer) => failure = Some(in_tokenizer),
            }
            break;
        }
        let cuts_the_text = matches!(candidate.case.relation, Relation::Future | Relation::Neighbour);
        let ends = if cuts_the_text && failure.is_none() { harness.token_ends(&run)? } else { Vec::new() };
        generate::add_texts(&mut candidate.case, &run.text, &ends, random);
        Ok(failure.map_or(Written::Done, Written::Despite))
    }

    /// Trying more texts for one candidate is the cheap way into this shard.
    fn start(
        &self,
        candidate: &Candidate,
        bytes: usize,
        vocabulary: &[Vec<u8>],
        random: &mut Random,
    ) -> Result<Option<Text>> {
        for _ in 0..self.search.shard.1.saturating_mul(4) {
            interrupt::check()?;
            let text = match (&candidate.inherited, self.search.texts.choose(random)) {
                _ if candidate.length == Length::HugeText => self.texts.compose(8, vocabulary, random),
                (Some(inherited), _) => self.texts.mutate(inherited, vocabulary, random),
                (_, Some(users)) if random.random_ratio(1, 4) => users.between(0, 2 * bytes).into(),
                _ => self.texts.compose(bytes, vocabulary, random),
            };
            if self.is_in_shard(&candidate.case, &text) {
                return Ok(Some(text));
            }
        }
        Ok(None)
    }

    /// Decided by parts of a case that are the same on every machine and that lengthening its text leaves alone.
    pub fn is_in_shard(&self, case: &Case, text: &Text) -> bool {
        let (shard, shards) = self.search.shard;
        let start = &text[..text.len().min(3)];
        let parts = (case.recipe(), &case.a.side.knobs, &case.b.side.knobs, &case.b.route, start);
        shards == 1 || fingerprint(&parts) % shards == shard
    }
}
