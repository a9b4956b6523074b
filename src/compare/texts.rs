//! A run's text as side A's build sees it.

use super::{Harness, Which};
use crate::case::Run;
use crate::error::Result;
use crate::result::{Failure, Stop, Tokens};
use crate::target::Vocabulary;

impl Harness {
    pub fn tokenize(&mut self, run: &Run) -> Result<Result<Tokens, Failure>> {
        Stop::settle(self.engine_for(Which::A, run).and_then(|engine| engine.tokenize(run)))
    }

    pub fn vocabulary(&mut self, run: &Run) -> Result<Result<Vocabulary, Failure>> {
        Stop::settle(self.engine_for(Which::A, run).and_then(|engine| engine.vocabulary(run)))
    }

    /// The offset in the text at which each token ends; empty where tokenizing fails. Where the pieces don't add up to
    /// the text, as when a tokenizer normalises it or the engine can't see them, the offsets are estimates.
    pub fn token_ends(&mut self, run: &Run) -> Result<Vec<usize>> {
        let Ok(tokens) = self.tokenize(run)? else { return Ok(Vec::new()) };
        let vocabulary = self.vocabulary(run)?.unwrap_or_default();
        let lengths = tokens.iter().map(|token| vocabulary.get(*token as usize).map_or(1, Vec::len));
        let add = |end: &mut usize, length: usize| {
            *end += length;
            Some(*end)
        };
        let ends: Vec<usize> = lengths.scan(0, add).collect();
        let (total, length) = (ends.last().copied().unwrap_or(0), run.text.len());
        // SentencePiece puts a space before the text.
        let fit = |end: usize| if total == length + 1 { end.saturating_sub(1) } else { end * length / total.max(1) };
        Ok(ends.into_iter().map(fit).collect())
    }

    /// The text of each token that the run decodes; empty where the engine can't tell.
    pub fn pieces(&mut self, run: &Run) -> Result<Vec<String>> {
        let Ok(tokens) = self.tokenize(run)? else { return Ok(Vec::new()) };
        let vocabulary = self.vocabulary(run)?.unwrap_or_default();
        let pieces =
            tokens.iter().take(run.batching().tokens() as usize).map_while(|token| vocabulary.get(*token as usize));
        Ok(pieces.map(|piece| String::from_utf8_lossy(piece).into_owned()).collect())
    }
}
