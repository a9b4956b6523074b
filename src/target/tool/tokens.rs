//! Remembers the tokens of recent texts, since learning them costs a process.

use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;

use crate::case::{Knob, Run, fingerprint};
use crate::result::Tokens;

const MAX_TEXTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_TOKENS: usize = 4 << 20;

/// Shared by all the engines of one build.
pub struct TokenCache(Mutex<LruCache<u64, Tokens>>);

fn key(run: &Run) -> u64 {
    let side = &run.side;
    fingerprint(&(&run.model, &run.text, side.knobs.get(Knob::OverrideKv), &side.variables, &side.unknown))
}

impl TokenCache {
    pub fn new() -> TokenCache {
        TokenCache(LruCache::new(MAX_TEXTS).into())
    }

    fn known(&self) -> MutexGuard<'_, LruCache<u64, Tokens>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, run: &Run) -> Option<Tokens> {
        self.known().get(&key(run)).cloned()
    }

    pub fn insert(&self, run: &Run, tokens: Tokens) -> Tokens {
        let mut known = self.known();
        while known.iter().map(|(_, tokens)| tokens.len()).sum::<usize>() > MAX_TOKENS {
            known.pop_lru();
        }
        known.put(key(run), tokens.clone());
        tokens
    }
}
