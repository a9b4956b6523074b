//! The results of runs that are expected to give the same bits every time. A shrink asks for many of them again.

use lru::LruCache;

use super::{Harness, Kept, Mode, Which};
use crate::case::{Case, Run, Text, fingerprint};
use crate::error::Result;
use crate::result::{Comparison, Failure, KeptRows, Scores, Stop};
use crate::target::RunOptions;

const MAX_RUNS: usize = 1024;
const MAX_LOGITS: usize = 16 << 20;

#[derive(Clone)]
pub struct Memo {
    runs: LruCache<u64, Scores>,
}

impl Default for Memo {
    fn default() -> Memo {
        Memo { runs: LruCache::unbounded() }
    }
}

impl Memo {
    /// Texts that begin with the same tokens make the same run, as far as it decodes.
    fn key(which: Which, run: &Run, tokens: &[i32], keep: &KeptRows) -> u64 {
        let batching = run.batching();
        let decoded = &tokens[..batching.chunks_in(tokens.len()) * batching.chunk as usize];
        fingerprint(&(which as u8, Run { text: Text::from(""), ..run.clone() }, decoded, keep))
    }

    fn get(&mut self, key: u64) -> Option<Scores> {
        self.runs.get(&key).cloned()
    }

    fn put(&mut self, key: u64, scores: &Scores) {
        let logits = |scores: &Scores| scores.rows.len() * scores.vocabulary;
        if logits(scores) <= MAX_LOGITS {
            self.runs.put(key, scores.clone());
        }
        while self.runs.len() > MAX_RUNS || self.runs.iter().map(|(_, kept)| logits(kept)).sum::<usize>() > MAX_LOGITS {
            self.runs.pop_lru();
        }
    }
}

impl Harness {
    /// For a fault that shows every time: a run that was made since [`Self::forget_runs`] is not made again.
    pub fn compare_steady(&mut self, case: &Case, mode: Mode) -> Result<Comparison> {
        self.uses_memo = true;
        let comparison = self.compare(case, mode);
        self.uses_memo = false;
        comparison
    }

    pub fn forget_runs(&mut self) -> Memo {
        std::mem::take(&mut self.memo)
    }

    /// `memo` is from a harness on the same builds.
    pub fn remember(&mut self, memo: Memo) {
        self.memo = memo;
    }

    pub(super) fn run_keeping(
        &mut self,
        which: Which,
        run: &Run,
        options: RunOptions,
    ) -> Result<Result<Kept, Failure>> {
        // The tool engine can't tokenize without a run.
        let may_recall = self.uses_memo
            && self.builds[which as usize].capabilities().exact_logits
            && run.prelude.is_empty()
            && options.auditing.is_none();
        if !may_recall {
            return self.run_anew(which, run, options);
        }
        let tokens = match Stop::settle(self.engine_for(which, run).and_then(|engine| engine.tokenize(run)))? {
            Ok(tokens) => tokens,
            Err(failure) => return Ok(Err(failure)),
        };
        let key = Memo::key(which, run, &tokens, &options.keep);
        match self.memo.get(key) {
            Some(scores) => Ok(Ok(Kept { scores: Scores { tokens, ..scores }, keep: options.keep })),
            None => Ok(self.run_anew(which, run, options)?.inspect(|kept| self.memo.put(key, &kept.scores))),
        }
    }
}
