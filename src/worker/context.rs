//! The calls that routes make on the adapter's context.

use std::ffi::c_char;
use std::time::Instant;

use super::binding::{Adapter, c_string};
use super::feed::{Entry, Halt, Llama};
use super::outbox;
use crate::case::{ContextCall, State};
use crate::sys::files;

/// Mirrors `CONTEXT_FUNCTIONS` in adapter.c, in order.
#[repr(C)]
pub struct ContextTable {
    clear: unsafe extern "C" fn(),
    decode: unsafe extern "C" fn(*const Entry, i32, bool, u32) -> i32,
    logits: unsafe extern "C" fn(i32) -> *const f32,
    remove_range: unsafe extern "C" fn(i32, i32, i32) -> bool,
    holds_window: unsafe extern "C" fn(i32, i32) -> bool,
    keep: unsafe extern "C" fn(i32),
    copy: unsafe extern "C" fn(i32, i32),
    can_shift: unsafe extern "C" fn() -> bool,
    shift: unsafe extern "C" fn(i32, i32, i32),
    state_size: unsafe extern "C" fn(i32, Extent) -> usize,
    save: unsafe extern "C" fn(i32, Extent, *mut u8, usize) -> usize,
    restore: unsafe extern "C" fn(i32, Extent, *const u8, usize) -> usize,
    overfilling_length: unsafe extern "C" fn() -> u32,
    set_embeddings: unsafe extern "C" fn(bool),
    embedding_row: unsafe extern "C" fn(i32) -> *const f32,
    load_lora: unsafe extern "C" fn(*const c_char, *const c_char) -> bool,
    set_lora: unsafe extern "C" fn(bool) -> bool,
}

/// Mirrors `enum extent` in adapter.c.
#[repr(i32)]
#[derive(Clone, Copy)]
enum Extent {
    Whole,
    Sequence,
    Partial,
    PartialOnDevice,
}

fn extent(state: State) -> (i32, Extent) {
    match state {
        State::Whole => (-1, Extent::Whole),
        State::Sequence(sequence) => (sequence as i32, Extent::Sequence),
        State::Checkpoint { sequence, on_device } => {
            (sequence as i32, if on_device { Extent::PartialOnDevice } else { Extent::Partial })
        }
    }
}

fn require(is_done: bool, otherwise: &str) -> Result<(), Halt> {
    if is_done { Ok(()) } else { Err(Halt::Refused(otherwise.into())) }
}

impl Adapter {
    fn timed<T>(&mut self, call: impl FnOnce(&ContextTable) -> T) -> T {
        let start = Instant::now();
        let result = call(&self.table.context);
        self.decode_time += start.elapsed();
        result
    }

    fn submit(&mut self, entries: &[Entry], may_fail: bool, abort_after: u32) -> i32 {
        let code = self
            .timed(|table| unsafe { (table.decode)(entries.as_ptr(), entries.len() as i32, may_fail, abort_after) });
        outbox::call_ended();
        code
    }

    fn save(&mut self, state: State) -> Result<(), Halt> {
        let (table, (sequence, extent)) = (&self.table.context, extent(state));
        let mut bytes = vec![0; unsafe { (table.state_size)(sequence, extent) }];
        let written = unsafe { (table.save)(sequence, extent, bytes.as_mut_ptr(), bytes.len()) };
        self.states.insert(state.shelf(), bytes);
        require(written > 0, "llama.cpp didn't save the state")
    }

    fn restore(&mut self, state: State) -> Result<(), Halt> {
        let (bytes, (sequence, extent)) = (self.states.entry(state.shelf()).or_default(), extent(state));
        let read = unsafe { (self.table.context.restore)(sequence, extent, bytes.as_ptr(), bytes.len()) };
        require(read > 0, "llama.cpp didn't restore the state that it saved")
    }

    fn set_lora(&mut self, on: bool) -> Result<(), Halt> {
        if !self.has_lora {
            let file = tempfile::tempfile().map_err(|error| Halt::Unsupported(error.to_string()))?;
            let [model, lora] =
                [&self.model, &files::path_of(&file)].map(|it| c_string(it.as_os_str().as_encoded_bytes()));
            if !unsafe { (self.table.context.load_lora)(model.as_ptr(), lora.as_ptr()) } {
                return Err(Halt::Unsupported("the model takes no LoRA adapter of ours".into()));
            }
            self.has_lora = true;
        }
        require(unsafe { (self.table.context.set_lora)(on) }, "llama.cpp didn't set the adapter that it loaded")
    }
}

impl Llama for Adapter {
    fn decode(&mut self, entries: &[Entry]) -> i32 {
        self.submit(entries, false, 0)
    }

    fn attempt(&mut self, entries: &[Entry], abort_after: Option<u32>) -> i32 {
        self.submit(entries, true, abort_after.unwrap_or(0))
    }

    fn logits(&mut self, entry: usize) -> Result<&[f32], Halt> {
        // On a device, this call is where the wait for a decode happens.
        let read = if self.has_embeddings { self.table.context.embedding_row } else { self.table.context.logits };
        let row = self.timed(|_| unsafe { read(entry as i32) });
        if row.is_null() && self.has_embeddings {
            return Err(Halt::Unsupported("the model gives no embedding for each token".into()));
        }
        require(!row.is_null(), "llama_get_logits_ith returned NULL")?;
        // SAFETY: a row holds one float a token, and lives until the next call on the context.
        Ok(unsafe { std::slice::from_raw_parts(row, self.vocabulary_size()) })
    }

    fn call(&mut self, call: &ContextCall) -> Result<bool, Halt> {
        let table = &self.table.context;
        let remove = |sequence: u32, from, to| unsafe { (table.remove_range)(sequence as i32, from, to) };
        let holds_window = |sequence: u32, end: u32| unsafe { (table.holds_window)(sequence as i32, end as i32) };
        match *call {
            ContextCall::Remove { sequence, from } => {
                return Ok(remove(sequence, from as i32, -1) && holds_window(sequence, from));
            }
            ContextCall::Cut { sequence, ref range, end } => {
                let (from, to) = (range.start as i32, range.end as i32);
                let is_removed = remove(sequence, from, to);
                is_removed.then(|| unsafe { (table.shift)(sequence as i32, to, from - to) });
                return Ok(is_removed && holds_window(sequence, end - range.len() as u32));
            }
            ContextCall::Drop { sequence } => {
                require(remove(sequence, -1, -1), "llama.cpp didn't remove a whole sequence")?
            }
            ContextCall::Keep { sequence } => unsafe { (table.keep)(sequence as i32) },
            ContextCall::Copy { from, to } => unsafe { (table.copy)(from as i32, to as i32) },
            ContextCall::Save(state) => self.save(state)?,
            ContextCall::Restore(state) => self.restore(state)?,
            ContextCall::Clear => unsafe { (table.clear)() },
            ContextCall::Shift { sequence, by } => unsafe { (table.shift)(sequence as i32, -1, by) },
            ContextCall::Embeddings(on) => {
                self.has_embeddings = on;
                unsafe { (table.set_embeddings)(on) }
            }
            ContextCall::Adapter(on) => self.set_lora(on)?,
        }
        Ok(true)
    }

    fn can_shift(&mut self) -> bool {
        unsafe { (self.table.context.can_shift)() }
    }

    fn overfilling_length(&mut self) -> u32 {
        unsafe { (self.table.context.overfilling_length)() }
    }
}
