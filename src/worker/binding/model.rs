//! A loaded model, and its vocabulary.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use super::Api;
use super::functions::Handle;
use super::parameters::Parameters;
use crate::sys::own_process;

pub struct Model {
    pub(super) api: &'static Api,
    pub(super) handle: Handle,
    /// In older forks, the model itself.
    vocabulary: Handle,
    pub(super) lora: Cell<Option<Handle>>,
    pub path: PathBuf,
    _parameters: Option<Parameters>,
}

impl Model {
    pub(super) fn of(api: &'static Api, handle: Handle, path: &Path, parameters: Option<Parameters>) -> Option<Model> {
        (!handle.is_null()).then_some(())?;
        let vocabulary = api.functions.llama_model_get_vocab.map_or(handle, |it| unsafe { it(handle) });
        Some(Model { api, handle, vocabulary, lora: None.into(), path: path.to_owned(), _parameters: parameters })
    }

    pub(super) fn is(&self, question: Option<unsafe extern "C" fn(Handle) -> bool>) -> bool {
        question.is_some_and(|it| unsafe { it(self.handle) })
    }

    pub fn vocabulary_size(&self) -> usize {
        unsafe { (self.api.functions.llama_vocab_n_tokens)(self.vocabulary) as usize }
    }

    pub fn added_bos(&self) -> Option<i32> {
        let functions = &self.api.functions;
        let is_added = unsafe { (functions.llama_vocab_get_add_bos)(self.vocabulary) } == 1;
        Some(unsafe { (functions.llama_vocab_bos)(self.vocabulary) }).filter(|token| is_added && *token >= 0)
    }

    pub fn adds_eos(&self) -> bool {
        unsafe { (self.api.functions.llama_vocab_get_add_eos)(self.vocabulary) == 1 }
    }

    pub fn tokenize(&self, text: &[u8], parses_special: bool) -> Vec<i32> {
        // A fork that has both takes a model in the second.
        let tokenize = self.api.functions.llama_vocab_tokenize.unwrap_or(self.api.functions.llama_tokenize);
        fill(text.len() + 4, |tokens, room| unsafe {
            tokenize(self.vocabulary, text.as_ptr(), text.len() as i32, tokens, room, true, parses_special)
        })
    }

    pub fn piece(&self, token: usize) -> Vec<u8> {
        let piece = self.api.functions.llama_token_to_piece_vocab.unwrap_or(self.api.functions.llama_token_to_piece);
        fill(32, |text, room| unsafe { piece(self.vocabulary, token as i32, text, room, 0, false) })
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let functions = &self.api.functions;
        own_process::poisoning(|| unsafe {
            self.lora.get().zip(functions.llama_adapter_lora_free).inspect(|(lora, free)| free(*lora));
            (functions.llama_model_free)(self.handle)
        });
    }
}

/// Calls a function that returns how much it wrote, or minus the room that it needs.
fn fill<T: Copy + Default>(room: usize, call: impl Fn(*mut T, i32) -> i32) -> Vec<T> {
    let mut items = vec![T::default(); room];
    let mut count = call(items.as_mut_ptr(), room as i32);
    if count < 0 {
        items.resize(count.unsigned_abs() as usize, T::default());
        count = call(items.as_mut_ptr(), items.len() as i32);
    }
    items.truncate(count.max(0) as usize);
    items
}
