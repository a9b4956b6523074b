//! The order in which tokenizers get their turns at a text that is made for them.

use rand::seq::SliceRandom;

use crate::generate::Random;
use crate::model::{OTHER_KINDS, OTHER_PRE_TOKENIZERS, PRE_TOKENIZERS, SENTENCEPIECE, rare_tokenizers};

/// A rare one's first text is short, so several of those go between two of the others.
const RARE_BETWEEN: usize = 4;

/// The next comes last.
pub struct TokenizerTurns(Vec<&'static str>);

impl TokenizerTurns {
    /// `start`, from 0 to below 1, is where in the lists this job begins.
    pub fn new(start: f64) -> TokenizerTurns {
        let from_start = |mut names: Vec<&'static str>| {
            let first = (start * names.len() as f64) as usize;
            names.rotate_left(first);
            names
        };
        // The first round is a survey of patterns, and SentencePiece has none.
        let usual = from_start(PRE_TOKENIZERS.iter().copied().filter(|name| *name != SENTENCEPIECE).collect());
        // A kind has far more code of its own than a pre-tokenizer does.
        let mut rare = [OTHER_KINDS, OTHER_PRE_TOKENIZERS].into_iter().flat_map(|names| from_start(names.to_vec()));
        let mut turns = Vec::new();
        for name in usual.into_iter().rev() {
            turns.push(name);
            turns.extend(rare.by_ref().take(RARE_BETWEEN));
        }
        TokenizerTurns(turns.into_iter().chain(rare).rev().collect())
    }

    /// Without `in_turn`, any comes next.
    pub fn next(&mut self, in_turn: bool, random: &mut Random) -> &'static str {
        if self.0.is_empty() || !in_turn {
            // The usual ones get half of the later turns.
            self.0 = rare_tokenizers().collect();
            self.0.shuffle(random);
            self.0.truncate(PRE_TOKENIZERS.len());
            self.0.extend(PRE_TOKENIZERS);
            self.0.shuffle(random);
        }
        self.0.pop().unwrap_or(SENTENCEPIECE)
    }
}
