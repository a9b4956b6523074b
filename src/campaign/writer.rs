//! Gives a draft its texts: of the right shard, and with enough tokens for the model in hand.

use std::collections::HashSet;

use rand::Rng;
use rand::seq::IndexedRandom;

use super::Search;
use super::guide::Draft;
use crate::case::{Case, Relation, Run, Text, fingerprint};
use crate::engine::Failure;
use crate::error::Result;
use crate::interrupt;
use crate::lab::Lab;
use crate::model::SENTENCEPIECE;
use crate::mutate::{self, Length, Random, SEEDS, Texts};

const SPARE_TOKENS: usize = 4;
const MAX_DOUBLINGS: u32 = 12;

pub enum Written {
    Done,
    /// The draft has its texts, but a worker failed when it was asked about them.
    Despite(Failure),
    OtherShard,
}

pub struct Writer<'a> {
    search: &'a Search,
    texts: Texts,
    bytes_per_token: f64,
    /// Pre-tokenizers that have had a run of every class, or have no patterns; `None` is that of the user's model.
    surveyed: HashSet<Option<String>>,
}

impl<'a> Writer<'a> {
    pub fn new(search: &'a Search) -> Writer<'a> {
        // The user's texts are drawn on as often as ours, however few they are.
        let users = search.texts.iter().cycle().take(search.texts.len().max(SEEDS.len())).cloned();
        let texts = Texts::new(SEEDS.iter().map(|seed| Text::from(*seed)).chain(users).collect());
        Writer { search, texts, bytes_per_token: 2.0, surveyed: HashSet::from([Some(SENTENCEPIECE.into())]) }
    }

    pub fn write(&mut self, draft: &mut Draft, lab: &mut Lab, random: &mut Random) -> Result<Written> {
        let (vocabulary, mut failure) = match lab.vocabulary(&draft.case.a)? {
            Ok(vocabulary) => (vocabulary, None),
            Err(failure) => (Default::default(), Some(failure)),
        };
        let tokens = draft.case.a.batching().tokens() as usize + SPARE_TOKENS;
        let bytes = (tokens as f64 * self.bytes_per_token) as usize;
        let Some(mut text) = self.start(draft, bytes, &vocabulary, random)? else { return Ok(Written::OtherShard) };
        if draft.length == Length::HugeText {
            text = match self.surveyed.insert(draft.case.recipe().map(|recipe| recipe.pre_tokenizer.clone())) {
                true => Texts::runs_of_every_class(&text, random),
                false => self.texts.huge(&text, &vocabulary, random),
            };
        }
        let mut run = Run { text, ..draft.case.a.clone() };
        for _ in 0..MAX_DOUBLINGS {
            match lab.tokenize(&run)? {
                Ok(made) if made.len() < tokens => {
                    let more = self.texts.compose(run.text.len().max(bytes), &vocabulary, random);
                    run.text = [&run.text[..], &more].concat().into();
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
        let cuts_the_text = matches!(draft.case.relation, Relation::Future | Relation::Neighbour);
        let ends = if cuts_the_text && failure.is_none() { lab.token_ends(&run)? } else { Vec::new() };
        mutate::add_texts(&mut draft.case, &run.text, &ends, random);
        Ok(failure.map_or(Written::Done, Written::Despite))
    }

    /// Trying more texts for one draft is the cheap way into this shard.
    fn start(&self, draft: &Draft, bytes: usize, vocabulary: &[Vec<u8>], random: &mut Random) -> Result<Option<Text>> {
        for _ in 0..self.search.shard.1.saturating_mul(4) {
            interrupt::check()?;
            let text = match (&draft.inherited, self.search.texts.choose(random)) {
                _ if draft.length == Length::HugeText => self.texts.compose(8, vocabulary, random),
                (Some(inherited), _) => self.texts.mutate(inherited, vocabulary, random),
                (_, Some(users)) if random.random_ratio(1, 4) => users.between(0, 2 * bytes).into(),
                _ => self.texts.compose(bytes, vocabulary, random),
            };
            if self.is_in_shard(&draft.case, &text) {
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
