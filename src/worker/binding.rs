//! The adapter's table of functions, behind a safe interface. It is used only inside a worker.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::context::ContextTable;
use super::feed::{Entry, Llama};
use super::outbox;
use super::protocol::{LibraryPaths, Settings, WantedTensors};
use super::tensor::{RawTensor, TensorRef};
use crate::result::Device;
use crate::sys::{libraries, own_process};

/// Of architectures, or of types.
const MOST_NAMES: i32 = 1024;

#[repr(C)]
struct RawDevice {
    name: *const c_char,
    description: *const c_char,
    backend: *const c_char,
    free_bytes: usize,
    is_gpu: bool,
}

type Observer = unsafe extern "C" fn(*mut c_void, *const c_void, bool) -> bool;

/// Mirrors `FUNCTIONS` in adapter.c, in order.
#[repr(C)]
pub struct Table {
    start: unsafe extern "C" fn(bool, extern "C" fn()),
    load_backends: unsafe extern "C" fn(*const c_char),
    backend_init: unsafe extern "C" fn(),
    device_at: unsafe extern "C" fn(usize, *mut RawDevice) -> bool,
    system_info: unsafe extern "C" fn() -> *const c_char,
    max_sequences: unsafe extern "C" fn() -> usize,
    reset_model: unsafe extern "C" fn(),
    reset_context: unsafe extern "C" fn(),
    set: unsafe extern "C" fn(*const c_char, *const c_char) -> *const c_char,
    has_setting: unsafe extern "C" fn(*const c_char) -> bool,
    load_model: unsafe extern "C" fn(*const c_char) -> bool,
    vocabulary_size: unsafe extern "C" fn() -> i32,
    added_bos: unsafe extern "C" fn() -> i32,
    adds_eos: unsafe extern "C" fn() -> bool,
    tokenize: unsafe extern "C" fn(*const u8, i32, *mut i32, i32, bool) -> i32,
    piece: unsafe extern "C" fn(i32, *mut u8, i32) -> i32,
    open_context: unsafe extern "C" fn() -> bool,
    observe: unsafe extern "C" fn(Option<Observer>, *mut c_void),
    pub describe_tensor: unsafe extern "C" fn(*const c_void, *mut RawTensor),
    pub argument: unsafe extern "C" fn(*const c_void, usize) -> *const c_void,
    pub read_tensor: unsafe extern "C" fn(*const c_void, *mut u8, usize, usize),
    pub write_tensor: unsafe extern "C" fn(*const c_void, *const u8, usize, usize),
    pub compute_on_cpu: unsafe extern "C" fn(*const c_void, *const *const u8, *mut u8) -> bool,
    has_memory: unsafe extern "C" fn() -> bool,
    version: unsafe extern "C" fn() -> *const c_char,
    architecture_name: unsafe extern "C" fn(i32) -> *const c_char,
    type_name: unsafe extern "C" fn(i32) -> *const c_char,
    list_tensors: unsafe extern "C" fn(*const c_char, Option<ShowTensor>, *mut c_void) -> Lesson,
    pub(super) context: ContextTable,
}

type ShowTensor = unsafe extern "C" fn(*const c_void, *mut c_void);

/// Mirrors `enum lesson` in adapter.c, which alone makes its values.
#[repr(i32)]
#[derive(PartialEq)]
#[allow(dead_code)]
pub enum Lesson {
    CannotTeach,
    Refused,
    NotCausal,
    Taught,
}

/// The process's one llama.cpp. The parent asks for a model before anything that needs one, and likewise a context;
/// with that, every call below is sound, and a slip would cost only the worker.
pub struct Adapter {
    pub(super) table: &'static Table,
    vocabulary: usize,
    pub model: PathBuf,
    /// Saved states, by their shelves.
    pub(super) states: HashMap<usize, Vec<u8>>,
    pub(super) has_lora: bool,
    pub(super) has_embeddings: bool,
    pub decode_time: Duration,
}

pub(super) fn c_string(bytes: &[u8]) -> CString {
    CString::new(bytes).unwrap_or_default()
}

/// # Safety
/// `text` is null or ends with a NUL.
unsafe fn owned(text: *const c_char) -> Option<String> {
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned())
}

#[cfg(feature = "builtin")]
fn builtin_table() -> Result<&'static Table, String> {
    // Only the adapter calls llama.cpp, and a crate that nothing names isn't linked.
    use llama_cpp_sys_2 as _;
    unsafe extern "C" {
        safe static pplfuzz_adapter: Table;
    }
    Ok(&pplfuzz_adapter)
}

#[cfg(not(feature = "builtin"))]
fn builtin_table() -> Result<&'static Table, String> {
    Err("there is no built-in llama.cpp".into())
}

/// The adapter is linked against nothing, and finds its symbols in the libllama that was opened before it.
fn library_table(paths: &LibraryPaths) -> Result<&'static Table, libloading::Error> {
    // SAFETY: the user named this build to be run, and the adapter was compiled from the source that `Table` mirrors.
    unsafe { Ok(&*libraries::load_plug_in(&paths.llama, &paths.adapter, "pplfuzz_adapter")?) }
}

impl Adapter {
    pub fn start(library: Option<&LibraryPaths>, verbose: bool) -> Result<Adapter, String> {
        let table = library.map_or_else(builtin_table, |paths| library_table(paths).map_err(|e| e.to_string()))?;
        unsafe {
            (table.start)(verbose, outbox::operation_ended);
            for folder in library.iter().flat_map(|paths| &paths.backend_folders) {
                (table.load_backends)(c_string(folder.as_os_str().as_encoded_bytes()).as_ptr());
            }
            (table.backend_init)();
        }
        let (model, states, decode_time) = Default::default();
        Ok(Adapter { table, vocabulary: 0, model, states, has_lora: false, has_embeddings: false, decode_time })
    }

    /// Asking for a device's free memory opens it.
    pub fn devices(&self) -> Vec<Device> {
        let device_at = |index| unsafe {
            let mut raw: RawDevice = std::mem::zeroed();
            (self.table.device_at)(index, &mut raw).then(|| Device {
                name: owned(raw.name).unwrap_or_default(),
                description: owned(raw.description).unwrap_or_default(),
                backend: owned(raw.backend).unwrap_or_default(),
                free_bytes: raw.free_bytes as u64,
                is_gpu: raw.is_gpu,
            })
        };
        (0..).map_while(device_at).collect()
    }

    pub fn system_info(&self) -> String {
        unsafe { owned((self.table.system_info)()) }.unwrap_or_default()
    }

    /// As far as the library tells it.
    pub fn version(&self) -> String {
        unsafe { owned((self.table.version)()) }.unwrap_or_default().replace(", commit unknown", "")
    }

    /// The list ends with a word for the unknown one.
    pub fn architectures(&self) -> Vec<String> {
        let names = (0..MOST_NAMES).map_while(|index| unsafe { owned((self.table.architecture_name)(index)) });
        names.take_while(|name| !name.contains("unknown")).collect()
    }

    pub fn types(&self) -> Vec<String> {
        (0..MOST_NAMES).filter_map(|index| unsafe { owned((self.table.type_name)(index)) }).collect()
    }

    pub fn teaches(&self) -> bool {
        unsafe { (self.table.list_tensors)(std::ptr::null(), None, std::ptr::null_mut()) != Lesson::CannotTeach }
    }

    /// The tensors that the loader wants for the metadata in this file.
    pub fn list_tensors(&mut self, metadata: &Path) -> (Lesson, WantedTensors) {
        type State<'a> = (&'a Table, WantedTensors);
        unsafe extern "C" fn show(tensor: *const c_void, state: *mut c_void) {
            let (table, tensors) = unsafe { &mut *state.cast::<State>() };
            let tensor = unsafe { TensorRef::at(table, tensor) };
            tensors.extend(tensor.map(|it| (it.name.to_owned(), it.shape.map(|length| length as u64))));
        }
        let (mut state, path): (State, _) =
            ((self.table, Default::default()), c_string(metadata.as_os_str().as_encoded_bytes()));
        // SAFETY: llama.cpp calls back on this thread, and only during this call.
        (unsafe { (self.table.list_tensors)(path.as_ptr(), Some(show), (&raw mut state).cast()) }, state.1)
    }

    pub fn has_memory(&self) -> bool {
        unsafe { (self.table.has_memory)() }
    }

    pub fn max_sequences(&self) -> u32 {
        unsafe { (self.table.max_sequences)() as u32 }
    }

    pub fn has_setting(&mut self, key: &str) -> bool {
        unsafe { (self.table.has_setting)(c_string(key.as_bytes()).as_ptr()) }
    }

    /// Frees the model and the context, and applies settings for the next model.
    pub fn prepare_model(&mut self, settings: &Settings) -> Result<(), String> {
        own_process::poisoning(|| unsafe { (self.table.reset_model)() });
        self.apply(settings)
    }

    /// Frees the context, and applies settings for the next one.
    pub fn prepare_context(&mut self, settings: &Settings) -> Result<(), String> {
        own_process::poisoning(|| unsafe { (self.table.reset_context)() });
        self.apply(settings)
    }

    fn apply(&mut self, settings: &Settings) -> Result<(), String> {
        settings.iter().try_for_each(|(key, value)| {
            let (key, value) = (c_string(key.as_bytes()), c_string(value.as_bytes()));
            unsafe { owned((self.table.set)(key.as_ptr(), value.as_ptr())) }.map_or(Ok(()), Err)
        })
    }

    pub fn load_model(&mut self, path: &Path) -> bool {
        let loaded = unsafe { (self.table.load_model)(c_string(path.as_os_str().as_encoded_bytes()).as_ptr()) };
        self.vocabulary = if loaded { unsafe { (self.table.vocabulary_size)() as usize } } else { 0 };
        (self.model, self.has_lora) = (path.to_owned(), false);
        loaded
    }

    pub fn open_context(&mut self) -> bool {
        self.states.clear();
        unsafe { (self.table.open_context)() }
    }

    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary
    }

    pub fn added_bos(&self) -> Option<i32> {
        Some(unsafe { (self.table.added_bos)() }).filter(|token| *token >= 0)
    }

    pub fn adds_eos(&self) -> bool {
        unsafe { (self.table.adds_eos)() }
    }

    pub fn tokenize(&self, text: &[u8], parses_special: bool) -> Vec<i32> {
        fill(text.len() + 4, |tokens, room| unsafe {
            (self.table.tokenize)(text.as_ptr(), text.len() as i32, tokens, room, parses_special)
        })
    }

    pub fn piece(&self, token: usize) -> Vec<u8> {
        fill(32, |text, room| unsafe { (self.table.piece)(token as i32, text, room) })
    }

    /// Decodes, and shows `observer` each node before it is computed. If it answers `true`, it sees the node again,
    /// with `true`, afterwards. The context needs the setting `trace`.
    pub fn decode_observed(&mut self, entries: &[Entry], observer: &mut dyn FnMut(&TensorRef, bool) -> bool) -> i32 {
        type State<'a> = (&'a Table, &'a mut dyn FnMut(&TensorRef, bool) -> bool);
        unsafe extern "C" fn relay(state: *mut c_void, tensor: *const c_void, is_computed: bool) -> bool {
            let (table, observer) = unsafe { &mut *state.cast::<State>() };
            unsafe { TensorRef::at(table, tensor) }.is_some_and(|tensor| observer(&tensor, is_computed))
        }
        let mut state: State = (self.table, observer);
        // SAFETY: llama.cpp calls back on this thread and only during the decode, which `state` outlives.
        unsafe { (self.table.observe)(Some(relay), (&raw mut state).cast()) };
        let result = self.decode(entries);
        unsafe { (self.table.observe)(None, std::ptr::null_mut()) };
        result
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
