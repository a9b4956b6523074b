//! A context, and the calls that routes make on it. Each handle here lives as long as the `Context` does.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::batch::Inlet;
use super::block::Block;
use super::functions::{Functions, Handle, c_path};
use super::log::muted;
use super::parameters::Parameters;
use super::{Model, TensorRef, gave_up, watching};
use crate::case::{ContextCall, State};
use crate::model::{NOT_CAUSAL, lora_for};
use crate::sys::files::Lent;
use crate::sys::own_process;
use crate::worker::feed::{Entry, Halt, Llama};
use crate::worker::outbox;
use crate::worker::protocol::Settings;

// llama.h's constants.
const POOLING_NONE: i32 = 0;
const ANY_SEQUENCE: i32 = -1;
const ROPE_NONE: i32 = -1;
const STATE_PARTIAL: u32 = 1;
/// A build without this flag ignores it.
const STATE_ON_DEVICE: u32 = 2;

pub struct Context {
    functions: &'static Functions,
    pub(super) handle: Handle,
    /// In older forks, the context itself.
    pub(super) memory: Handle,
    inlet: Option<Inlet>,
    pub model: Rc<Model>,
    /// Saved states, by their shelves.
    states: HashMap<usize, Vec<u8>>,
    has_embeddings: bool,
    embedding_row: Vec<f32>,
    pub decode_time: Duration,
}

fn require(is_done: bool, otherwise: &str) -> Result<(), Halt> {
    if is_done { Ok(()) } else { Err(Halt::Refused(otherwise.into())) }
}

impl Context {
    pub fn open(model: &Rc<Model>, settings: &Settings) -> Result<Context, Halt> {
        let parameters = Parameters::of_context(model.api, settings).map_err(Halt::Unsupported)?;
        let context = Context::with(model, parameters.block, parameters.wants_process).ok_or_else(gave_up)?;
        // Encoders and diffusion models keep nothing from one token to the next.
        let no_cache = context.memory.is_null().then(|| format!("the model keeps no cache, so it {NOT_CAUSAL}"));
        parameters.omission.or(no_cache).map_or(Ok(context), |cause| Err(Halt::Unsupported(cause)))
    }

    pub(super) fn with(model: &Rc<Model>, parameters: Block, wants_process: bool) -> Option<Context> {
        let functions = &model.api.functions;
        let handle = unsafe { (functions.llama_init_from_model)(model.handle, parameters) };
        (!handle.is_null()).then_some(())?;
        unsafe { (functions.llama_set_abort_callback)(handle, watching::should_abort, std::ptr::null_mut()) };
        Some(Context {
            functions,
            handle,
            memory: functions.llama_get_memory.map_or(handle, |it| unsafe { it(handle) }),
            inlet: Some(unsafe { Inlet::new(functions, handle, wants_process) }),
            model: model.clone(),
            states: HashMap::new(),
            has_embeddings: false,
            embedding_row: Vec::new(),
            decode_time: Duration::ZERO,
        })
    }

    fn timed<T>(&mut self, call: impl FnOnce(&Context) -> T) -> T {
        let start = Instant::now();
        let result = call(self);
        self.decode_time += start.elapsed();
        result
    }

    fn submit(&mut self, entries: &[Entry], abort_after: Option<u32>) -> i32 {
        watching::abort_after(abort_after);
        let code = self.timed(|context| context.inlet.as_ref().map_or(-1, |inlet| inlet.submit(entries)));
        outbox::call_ended();
        code
    }

    /// Decodes, and shows `observer` each node before it is computed. If it answers `true`, it sees the node again,
    /// with `true`, afterwards. The context needs the setting `trace`.
    pub fn decode_observed(&mut self, entries: &[Entry], observer: &mut dyn FnMut(&TensorRef, bool) -> bool) -> i32 {
        let (api, handle) = (self.model.api, self.handle);
        let mut observing = Duration::ZERO;
        let mut relay = |node, is_computed: bool| unsafe {
            // The scheduler asks while an input may still be on its way from another backend.
            (!is_computed).then(|| (api.functions.llama_synchronize)(handle));
            let start = Instant::now();
            let answer = TensorRef::at(api, node).is_some_and(|node| observer(&node, is_computed));
            observing += start.elapsed();
            answer
        };
        let code = watching::observing(&mut relay, || self.decode(entries));
        self.decode_time = self.decode_time.saturating_sub(observing);
        code
    }

    /// The sequence, and its flags. A build without partial states saves all of the sequence instead.
    fn extent(&self, state: State) -> Option<(i32, u32)> {
        let has_partial = self.functions.llama_state_seq_get_size_ext.is_some();
        match state {
            State::Whole => None,
            State::Checkpoint { sequence, on_device } if has_partial => {
                Some((sequence as i32, STATE_PARTIAL | if on_device { STATE_ON_DEVICE } else { 0 }))
            }
            State::Sequence(sequence) | State::Checkpoint { sequence, .. } => Some((sequence as i32, 0)),
        }
    }

    fn save(&mut self, state: State) -> Result<(), Halt> {
        let (functions, handle, mut bytes) = (self.functions, self.handle, Vec::new());
        let written = match self.extent(state) {
            None => unsafe {
                bytes.resize((functions.llama_state_get_size)(handle), 0);
                (functions.llama_state_get_data)(handle, bytes.as_mut_ptr(), bytes.len())
            },
            Some((sequence, flags)) => unsafe {
                let partial = functions.llama_state_seq_get_size_ext.zip(functions.llama_state_seq_get_data_ext);
                let plain = (functions.llama_state_seq_get_size, functions.llama_state_seq_get_data);
                let (size, get) = partial.filter(|_| flags != 0).unwrap_or(plain);
                bytes.resize(size(handle, sequence, flags), 0);
                get(handle, bytes.as_mut_ptr(), bytes.len(), sequence, flags)
            },
        };
        self.states.insert(state.shelf(), bytes);
        require(written > 0, "llama.cpp didn't save the state")
    }

    fn restore(&mut self, state: State) -> Result<(), Halt> {
        let (functions, extent) = (self.functions, self.extent(state));
        let bytes = self.states.entry(state.shelf()).or_default();
        let read = match extent {
            None => unsafe { (functions.llama_state_set_data)(self.handle, bytes.as_ptr(), bytes.len()) },
            Some((sequence, flags)) => {
                let partial = functions.llama_state_seq_set_data_ext.filter(|_| flags != 0);
                let set = partial.unwrap_or(functions.llama_state_seq_set_data);
                unsafe { set(self.handle, bytes.as_ptr(), bytes.len(), sequence, flags) }
            }
        };
        require(read > 0, "llama.cpp didn't restore the state that it saved")
    }

    /// A build may decline either call.
    fn reload_empty(&self, sequence: i32) {
        let (functions, handle) = (self.functions, self.handle);
        let mut bytes = vec![0; unsafe { (functions.llama_state_seq_get_size)(handle, sequence, 0) }];
        if unsafe { (functions.llama_state_seq_get_data)(handle, bytes.as_mut_ptr(), bytes.len(), sequence, 0) } > 0 {
            unsafe { (functions.llama_state_seq_set_data)(handle, bytes.as_ptr(), bytes.len(), sequence, 0) };
        }
    }

    fn lora(&self) -> Option<Handle> {
        if self.model.lora.get().is_none() {
            let file = Lent::new(&lora_for(&self.model.path)?).ok()?;
            let lora =
                unsafe { (self.functions.llama_adapter_lora_init)(self.model.handle, c_path(&file.path()).as_ptr()) };
            self.model.lora.set(Some(lora).filter(|lora| !lora.is_null()));
        }
        self.model.lora.get()
    }

    fn set_lora(&mut self, on: bool) -> Result<(), Halt> {
        let (functions, handle) = (self.functions, self.handle);
        let set = |lora: Handle| unsafe {
            if let Some(set_all) = functions.llama_set_adapters_lora {
                return Some(set_all(handle, &lora, on.into(), &1.0));
            }
            functions.llama_clear_adapter_lora?(handle);
            Some(if on { functions.llama_set_adapter_lora?(handle, lora, 1.0) } else { 0 })
        };
        let code =
            self.lora().and_then(set).ok_or(Halt::Unsupported("the model takes no LoRA adapter of ours".into()))?;
        require(code == 0, "llama.cpp didn't set the adapter that it loaded")
    }

    /// A window cache may have recycled cells that decoding from `end` on needs.
    fn holds_window(&self, sequence: u32, end: u32) -> bool {
        let window = self.functions.llama_model_n_swa.map_or(0, |it| unsafe { it(self.model.handle) });
        let oldest =
            self.functions.llama_memory_seq_pos_min.map_or(0, |it| unsafe { it(self.memory, sequence as i32) });
        window <= 0 || (0..=(end as i32 - window).max(0)).contains(&oldest)
    }

    /// An embedding in the shape of a row of logits, so that the two are compared alike. repro.c does the same.
    fn embedding(&mut self, entry: usize) -> Result<&[f32], Halt> {
        let functions = self.functions;
        let is_pooled = unsafe { (functions.llama_pooling_type)(self.handle) } != POOLING_NONE;
        let read = |context: &Context| unsafe { (functions.llama_get_embeddings_ith)(context.handle, entry as i32) };
        let values = (!is_pooled).then(|| self.timed(read)).filter(|values| !values.is_null());
        let values = values.ok_or(Halt::Unsupported("the model gives no embedding for each token".into()))?;
        let width =
            unsafe { functions.llama_model_n_embd_out.unwrap_or(functions.llama_model_n_embd)(self.model.handle) };
        let (values, length) =
            (unsafe { std::slice::from_raw_parts(values, width as usize) }, self.model.vocabulary_size());
        let largest = values.iter().fold(1f32, |largest, value| largest.max(value.abs()));
        let overlaps = (1 + values.len() / length) as f32;
        self.embedding_row = vec![0.0; length];
        for index in 0..length.max(values.len()) {
            self.embedding_row[index % length] += 4.0 * values[index % values.len()] / largest / overlaps;
        }
        Ok(&self.embedding_row)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        own_process::poisoning(|| {
            self.inlet = None;
            unsafe { (self.functions.llama_free)(self.handle) }
        });
    }
}

impl Llama for Context {
    fn decode(&mut self, entries: &[Entry]) -> i32 {
        self.submit(entries, None)
    }

    fn attempt(&mut self, entries: &[Entry], abort_after: Option<u32>) -> i32 {
        let code = muted(|| self.submit(entries, abort_after));
        // Again, to log what is invalid.
        if code == -1 { self.submit(entries, abort_after) } else { code }
    }

    fn logits(&mut self, entry: usize) -> Result<&[f32], Halt> {
        if self.has_embeddings {
            return self.embedding(entry);
        }
        // On a device, this call is where the wait for a decode happens.
        let row = self.timed(|it| unsafe { (it.functions.llama_get_logits_ith)(it.handle, entry as i32) });
        require(!row.is_null(), "llama_get_logits_ith returned NULL")?;
        // SAFETY: a row holds one float a token, and lives until the next call on the context.
        Ok(unsafe { std::slice::from_raw_parts(row, self.model.vocabulary_size()) })
    }

    fn call(&mut self, call: &ContextCall) -> Result<bool, Halt> {
        let (functions, memory) = (self.functions, self.memory);
        let remove =
            |sequence: u32, from, to| unsafe { (functions.llama_memory_seq_rm)(memory, sequence as i32, from, to) };
        let shift = |sequence: u32, from, by| unsafe {
            (functions.llama_memory_seq_add)(memory, sequence as i32, from, -1, by)
        };
        match *call {
            ContextCall::Remove { sequence, from } => {
                // An older fork reports success, and leaves it to the caller to know that a recurrent state stays.
                let stays = from > 0 && self.model.is(functions.llama_model_has_recurrent);
                return Ok(remove(sequence, from as i32, -1) && !stays && self.holds_window(sequence, from));
            }
            ContextCall::Cut { sequence, ref range, end } => {
                let (from, to) = (range.start as i32, range.end as i32);
                let is_removed = remove(sequence, from, to);
                is_removed.then(|| shift(sequence, to, from - to));
                return Ok(is_removed && self.holds_window(sequence, end - range.len() as u32));
            }
            ContextCall::Drop { sequence } => {
                require(remove(sequence, -1, -1), "llama.cpp didn't remove a whole sequence")?
            }
            ContextCall::Keep { sequence } => unsafe { (functions.llama_memory_seq_keep)(memory, sequence as i32) },
            ContextCall::Copy { from, to } => unsafe {
                (functions.llama_memory_seq_cp)(memory, from as i32, to as i32, -1, -1)
            },
            ContextCall::Save(state) => self.save(state)?,
            ContextCall::Restore(state) => self.restore(state)?,
            ContextCall::Clear => unsafe { (functions.llama_memory_clear)(memory, true) },
            ContextCall::Forget => unsafe { (functions.llama_memory_clear)(memory, false) },
            ContextCall::RemoveFromAll { from } => {
                muted(|| unsafe { (functions.llama_memory_seq_rm)(memory, ANY_SEQUENCE, from as i32, -1) });
            }
            ContextCall::ReloadEmpty { sequence } => muted(|| self.reload_empty(sequence as i32)),
            ContextCall::InvalidBatches => {
                let stranger =
                    Entry { token: self.model.vocabulary_size() as i32, position: 0, sequence: 0, wants_logits: false };
                let is_refused = |entries: &[Entry]| muted(|| self.submit(entries, None)) < 0;
                require([&[][..], &[stranger]].into_iter().all(is_refused), "llama_decode took an invalid batch")?;
            }
            ContextCall::Shift { sequence, by } => shift(sequence, -1, by),
            ContextCall::Embeddings(on) => {
                self.has_embeddings = on;
                unsafe { (functions.llama_set_embeddings)(self.handle, on) }
            }
            ContextCall::Adapter(on) => self.set_lora(on)?,
        }
        Ok(true)
    }

    /// Learned absolute positions are part of the cached values, so no shift can be exact there. A fork that doesn't
    /// say whether it can shift is not asked to.
    fn can_shift(&mut self) -> bool {
        let (functions, model) = (self.functions, &self.model);
        let has_rope = unsafe { (functions.llama_model_rope_type)(model.handle) } != ROPE_NONE;
        functions.llama_memory_can_shift.is_some_and(|it| unsafe { it(self.memory) })
            && (has_rope || model.is(functions.llama_model_is_recurrent))
    }

    fn needs_adjacent_cells(&self) -> bool {
        self.functions.is_older_fork()
    }

    /// A table of learned positions ends where training did.
    fn overfilling_length(&mut self) -> u32 {
        let Functions { llama_n_ctx, llama_n_batch, llama_model_n_ctx_train, .. } = self.functions;
        let beyond = unsafe { llama_n_ctx(self.handle) as u32 + llama_n_batch(self.handle) as u32 };
        beyond.min(unsafe { llama_model_n_ctx_train(self.model.handle) } as u32)
    }
}
