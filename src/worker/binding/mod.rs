//! The binding to any libllama, without its headers. It is used only inside a worker, and docs/builds.md has the method.

mod backends;
mod batch;
mod block;
mod context;
mod functions;
mod layout;
mod lists;
mod log;
mod model;
mod parameters;
mod probe;
mod tensor;
mod tensor_layout;
mod watching;
mod witnesses;

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

pub use context::Context;
use functions::{Functions, GgufParameters, Handle, borrowed, c_path};
pub use layout::{ESSENTIAL, Layout};
pub use model::Model;
use parameters::Parameters;
pub use tensor::{OUTPUT, TensorRef};
use tensor_layout::TensorLayout;

use super::feed::Halt;
use super::protocol::{Description, LibraryPaths, Settings, WantedTensors};
use crate::case::Knob;
use crate::model::NOT_CAUSAL;
use crate::sys::libraries::Library;

const MOST_ARCHITECTURES: i32 = 1024;
/// For a build that doesn't tell, as the oldest that do have it.
const USUAL_MAX_SEQUENCES: usize = 64;

/// The process's one llama.cpp.
pub struct Api {
    functions: Functions,
    layout: Layout,
    tensors: Option<TensorLayout>,
    backend_folders: Vec<PathBuf>,
    reference_backend: OnceCell<Option<Handle>>,
}

fn gave_up() -> Halt {
    Halt::Refused("llama.cpp gave up".into())
}

impl Api {
    /// Without a library, it is the built-in one.
    pub fn start(library: Option<LibraryPaths>, layout: Layout, is_verbose: bool) -> Result<&'static Api, String> {
        // SAFETY: the user named this build to be run.
        let functions = unsafe {
            match library.as_ref().map(|paths| Library::open(&paths.llama, true)).transpose()? {
                Some(library) => Functions::find(&|name| library.symbol(name))?,
                None => Functions::find(&functions::builtin)?,
            }
        };
        if functions.llama_decode.is_none() && !batch::has_process(&functions) {
            return Err("it has no function llama_decode".into());
        }
        if cfg!(unix) && functions.is_older_fork() {
            // SAFETY: no other thread has started. An older ggml runs gdb on an abort, for seconds, if it finds one.
            unsafe { std::env::set_var("PATH", "/nonexistent") };
        }
        let backend_folders = library.map(|paths| paths.backend_folders).unwrap_or_default();
        log::log().is_verbose = is_verbose;
        unsafe { (functions.llama_log_set)(log::on_line, std::ptr::null_mut()) };
        functions.load_backends(&backend_folders);
        if let Ok(name) = std::env::var(Knob::CpuVariant.spelling()) {
            let loaded = functions.load_cpu_variant(&name, &backend_folders);
            loaded.ok_or_else(|| format!("it has no CPU variant {name} that runs on this processor"))?;
        }
        unsafe { (functions.llama_backend_init)() };
        let (tensors, reference_backend) = (TensorLayout::find(&functions), OnceCell::new());
        Ok(Box::leak(Box::new(Api { functions, layout, tensors, backend_folders, reference_backend })))
    }

    pub fn open_devices(&self) {
        self.functions.devices();
    }

    pub fn describe(&self) -> Description {
        let functions = &self.functions;
        let text = |function: Option<unsafe extern "C" fn() -> _>| function.map(|it| unsafe { borrowed(it()) });
        let version = [
            text(functions.llama_version).map(|it| format!("llama.cpp {it}")),
            text(functions.ggml_version).map(|it| format!("ggml {it}")),
            text(functions.ggml_commit).filter(|it| *it != "unknown").map(|it| format!("commit {it}")),
        ];
        let names =
            (0..MOST_ARCHITECTURES).map_while(|index| Some(unsafe { borrowed(functions.llm_arch_name?(index)) }));
        Description {
            devices: functions.devices(),
            cpu_variants: backends::runnable_cpu_variants(&self.backend_folders),
            // The list ends with a word for the unknown one.
            architectures: names.take_while(|name| !name.contains("unknown")).map(String::from).collect(),
            teaches: functions.llama_model_init_from_user.is_some(),
            shows_tensors: self.tensors.is_some(),
            has_both_batch_calls: functions.llama_decode.is_some() && batch::has_process(functions),
            is_older_fork: functions.is_older_fork(),
            max_sequences: functions.llama_max_parallel_sequences.map_or(USUAL_MAX_SEQUENCES, |it| unsafe { it() })
                as u32,
            system: text(Some(functions.llama_print_system_info)).unwrap_or_default().into(),
            version: Vec::from_iter(version.into_iter().flatten()).join(", "),
        }
    }

    pub fn load(&'static self, path: &Path, settings: &Settings) -> Result<Model, Halt> {
        let parameters = Parameters::of_model(self, settings).map_err(Halt::Unsupported)?;
        let handle = unsafe { (self.functions.llama_model_load_from_file)(c_path(path).as_ptr(), parameters.block) };
        let omission = parameters.omission.clone();
        let model = Model::of(self, handle, path, Some(parameters)).ok_or_else(gave_up)?;
        omission.map_or(Ok(model), |cause| Err(Halt::Unsupported(cause)))
    }

    /// Such as `8B`, for the metadata in this file. The loader logs it before it misses the first tensor.
    pub fn name_size(&'static self, metadata: &Path) -> Result<String, Halt> {
        let ((), logged) = log::captured(|| drop(self.load(metadata, &vec![("device".into(), "none".into())])));
        let name = logged.lines().find_map(|line| line.split_once("model type")?.1.split_once('='));
        name.map(|(_, name)| name.trim().to_owned()).ok_or_else(gave_up)
    }

    /// The tensors that the loader wants for the metadata in this file.
    pub fn list_tensors(&'static self, metadata: &Path) -> Result<WantedTensors, Halt> {
        type State = (&'static Api, WantedTensors);
        unsafe extern "C" fn show(tensor: Handle, state: Handle) {
            let (api, tensors) = unsafe { &mut *state.cast::<State>() };
            let tensor = unsafe { TensorRef::at(api, tensor) };
            tensors.extend(tensor.map(|it| (it.name.to_owned(), it.shape.map(|length| length as u64))));
        }
        let (functions, mut state) = (&self.functions, (self, WantedTensors::new()));
        let parameters =
            Parameters::of_model(self, &vec![("device".into(), "none".into())]).map_err(Halt::Unsupported)?;
        let init = functions.llama_model_init_from_user.ok_or_else(gave_up)?;
        // SAFETY: llama.cpp calls back on this thread, and only during `init`. The keys outlive their model.
        unsafe {
            let header = GgufParameters { no_alloc: true, tensors: std::ptr::null_mut() };
            let keys = (functions.gguf_init_from_file)(c_path(metadata).as_ptr(), header);
            (!keys.is_null()).then_some(()).ok_or_else(gave_up)?;
            let handle = init(keys, show, (&raw mut state).cast::<State>().cast(), parameters.block);
            let is_causal = Model::of(self, handle, metadata, Some(parameters)).map(|model| {
                !model.is(functions.llama_model_has_encoder) && !model.is(functions.llama_model_is_diffusion)
            });
            (functions.gguf_free)(keys);
            match is_causal.ok_or_else(gave_up)? {
                true => Ok(state.1),
                false => Err(Halt::Unsupported(format!("the model {NOT_CAUSAL}"))),
            }
        }
    }
}
