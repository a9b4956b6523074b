//! Remembers the tokens of recent texts, since learning them costs a process.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::case::{Knob, Run, fingerprint};
use crate::result::Tokens;

const MAX_TEXTS: usize = 4096;
const MAX_TOKENS: usize = 4 << 20;

/// Shared by all the engines of one build.
#[derive(Default)]
pub struct TokenCache(Mutex<HashMap<u64, Tokens>>);

fn key(run: &Run) -> u64 {
    let side = &run.side;
    fingerprint(&(&run.model, &run.text, side.knobs.get(Knob::OverrideKv), &side.variables, &side.unknown))
}

impl TokenCache {
    fn known(&self) -> MutexGuard<'_, HashMap<u64, Tokens>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, run: &Run) -> Option<Tokens> {
        self.known().get(&key(run)).cloned()
    }

    pub fn insert(&self, run: &Run, tokens: Tokens) -> Tokens {
        let mut known = self.known();
        if known.len() >= MAX_TEXTS || known.values().map(|tokens| tokens.len()).sum::<usize>() > MAX_TOKENS {
            known.clear();
        }
        known.insert(key(run), tokens.clone());
        tokens
    }
}
