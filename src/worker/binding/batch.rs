//! Hands tokens to llama.cpp, through `llama_decode` or through the calls that replace it.

use std::ptr::null_mut;

use super::functions::{Functions, Handle};
use crate::worker::feed::Entry;

const INVALID_BATCH: i32 = -1;
const PROCESS_TYPE_DECODE: i32 = 1;

/// `llama_batch`, with zeros for any fields that a fork has after these.
#[repr(C)]
pub struct Batch {
    n_tokens: i32,
    token: *const i32,
    embd: *const f32,
    pos: *const i32,
    n_seq_id: *const i32,
    seq_id: *const *const i32,
    logits: *const bool,
    later: [usize; 8],
}

pub fn has_process(functions: &Functions) -> bool {
    functions.llama_process.is_some() && functions.llama_batch_ext_add_token.is_some()
}

/// The way in to one context.
pub struct Inlet {
    functions: &'static Functions,
    context: Handle,
    /// A `llama_batch_ext`, where the newer calls are used.
    extended: Handle,
}

impl Inlet {
    /// # Safety
    /// The context outlives it.
    pub unsafe fn new(functions: &'static Functions, context: Handle, wants_process: bool) -> Inlet {
        let init = functions.llama_batch_ext_init.filter(|_| wants_process || functions.llama_decode.is_none());
        Inlet { functions, context, extended: init.map_or(null_mut(), |init| unsafe { init(context) }) }
    }

    /// Returns what `llama_decode` does.
    pub fn submit(&self, entries: &[Entry]) -> i32 {
        if self.extended.is_null() { self.decode(entries) } else { self.process(entries) }.unwrap_or(INVALID_BATCH)
    }

    fn decode(&self, entries: &[Entry]) -> Option<i32> {
        let column = |of: fn(&Entry) -> i32| Vec::from_iter(entries.iter().map(of));
        let (tokens, positions, counts) = (column(|it| it.token), column(|it| it.position), column(|_| 1));
        let sequences = Vec::from_iter(entries.iter().map(|it| &raw const it.sequence).chain([std::ptr::null()]));
        let outputs = Vec::from_iter(entries.iter().map(|it| it.wants_logits));
        let batch = Batch {
            n_tokens: entries.len() as i32,
            token: tokens.as_ptr(),
            embd: std::ptr::null(),
            pos: positions.as_ptr(),
            n_seq_id: counts.as_ptr(),
            seq_id: sequences.as_ptr(),
            logits: outputs.as_ptr(),
            later: Default::default(),
        };
        // SAFETY: every array has an item for each token, and outlives the call.
        Some(unsafe { self.functions.llama_decode?(self.context, batch) })
    }

    fn process(&self, entries: &[Entry]) -> Option<i32> {
        let (functions, batch) = (self.functions, self.extended);
        // SAFETY: the batch is this context's, and a text token has one position.
        unsafe {
            functions.llama_batch_ext_clear?(batch);
            for entry in entries {
                let index = functions.llama_batch_ext_add_token?(batch, entry.sequence, entry.token);
                let is_set = functions.llama_batch_ext_set_pos?(batch, index, &entry.position)
                    && functions.llama_batch_ext_set_output_logits?(batch, index, entry.wants_logits);
                is_set.then_some(())?;
            }
            Some(functions.llama_process?(self.context, PROCESS_TYPE_DECODE, batch))
        }
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        if let Some(free) = self.functions.llama_batch_ext_free.filter(|_| !self.extended.is_null()) {
            // SAFETY: it was made by `new`, and isn't used again.
            unsafe { free(self.extended) }
        }
    }
}
