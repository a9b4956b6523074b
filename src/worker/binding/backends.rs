//! A build's backends and devices. Every call here takes handles that ggml gave out for the life of the process.

use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use super::functions::{Functions, Handle, borrowed, c_path};
use crate::result::Device;
use crate::sys::libraries::{self, Library};

// ggml's types of device. The third is an integrated GPU, or in older builds an accelerator.
const CPU: i32 = 0;
const GPU: i32 = 1;
const INTEGRATED_OR_ACCELERATOR: i32 = 2;

/// A device, or in older forks a backend.
#[derive(Clone, Copy)]
pub struct Unit {
    /// Null in older forks.
    pub device: Handle,
    pub name: &'static str,
    pub is_cpu: bool,
    index: usize,
}

impl Functions {
    pub fn units(&self) -> Vec<Unit> {
        let device = |index| unsafe {
            let device = self.ggml_backend_dev_get?(index);
            let name = borrowed(self.ggml_backend_dev_name?(device));
            Some(Unit { device, name, is_cpu: self.ggml_backend_dev_type?(device) == CPU, index })
        };
        let backend = |index| {
            let name = unsafe { borrowed(self.ggml_backend_reg_get_name?(index)) };
            Some(Unit { device: null_mut(), name, is_cpu: name == "CPU", index })
        };
        let count = self.ggml_backend_dev_count.or(self.ggml_backend_reg_get_count).map_or(0, |it| unsafe { it() });
        (0..count).filter_map(|index| device(index).or_else(|| backend(index))).collect()
    }

    pub fn cpu(&self) -> Option<Unit> {
        self.units().into_iter().find(|unit| unit.is_cpu)
    }

    pub fn buffer_type(&self, unit: Unit) -> Option<Handle> {
        let of_backend = || Some(unsafe { self.ggml_backend_reg_get_default_buffer_type?(unit.index) });
        let of_device = self.ggml_backend_dev_buffer_type.map(|it| unsafe { it(unit.device) });
        of_device.or_else(of_backend).filter(|it| !it.is_null())
    }

    pub fn is_gpu(&self, unit: Unit) -> bool {
        match self.ggml_backend_dev_type.map(|it| unsafe { it(unit.device) }) {
            Some(INTEGRATED_OR_ACCELERATOR) => {
                self.buffer_type(unit).is_some_and(|buffers| !unsafe { (self.ggml_backend_buft_is_host)(buffers) })
            }
            Some(kind) => kind == GPU,
            None => !unit.is_cpu,
        }
    }

    pub fn has_gpu(&self) -> bool {
        self.units().into_iter().any(|unit| self.is_gpu(unit))
    }

    /// Asking for a device's free memory opens it.
    pub fn devices(&self) -> Vec<Device> {
        let describe = |unit: Unit| unsafe {
            let (mut free, mut total) = (0, 0);
            self.ggml_backend_dev_memory.inspect(|it| it(unit.device, &mut free, &mut total));
            let backend =
                || Some(borrowed(self.ggml_backend_reg_name?(self.ggml_backend_dev_backend_reg?(unit.device))));
            Device {
                name: unit.name.into(),
                description: self.ggml_backend_dev_description.map_or("", |it| borrowed(it(unit.device))).into(),
                backend: backend().unwrap_or(unit.name.trim_end_matches(char::is_numeric)).into(),
                free_bytes: free as u64,
                is_gpu: self.is_gpu(unit),
            }
        };
        self.units().into_iter().map(describe).collect()
    }

    /// One of the CPU backend's own functions.
    ///
    /// # Safety
    /// `F` is its type.
    unsafe fn cpu_function<F>(&self, name: &CStr) -> Option<F> {
        unsafe {
            let registry = self.ggml_backend_dev_backend_reg?(self.cpu()?.device);
            let address = self.ggml_backend_reg_get_proc_address?(registry, name.as_ptr());
            (!address.is_null()).then(|| std::mem::transmute_copy(&address))
        }
    }

    /// The names of the buffers in which the CPU backend rearranges weights.
    pub fn repacking_buffers(&self) -> Vec<&'static str> {
        type List = unsafe extern "C" fn(Handle) -> *const Handle;
        let list = unsafe { self.cpu_function::<List>(c"ggml_backend_dev_get_extra_bufts") };
        let first = list.zip(self.cpu()).map(|(list, cpu)| unsafe { list(cpu.device) }).filter(|it| !it.is_null());
        let types = first.into_iter().flat_map(|first| (0..).map(move |index| unsafe { *first.add(index) }));
        types.take_while(|it| !it.is_null()).map(|it| unsafe { borrowed((self.ggml_backend_buft_name)(it)) }).collect()
    }

    /// A CPU backend of the audit's own: one thread, and the plainest kernels where the build can be asked for those.
    pub fn reference_backend(&self) -> Option<Handle> {
        unsafe {
            let backend = Some(self.ggml_backend_dev_init?(self.cpu()?.device, null())).filter(|it| !it.is_null())?;
            let set_threads = self.cpu_function::<unsafe extern "C" fn(Handle, i32)>(c"ggml_backend_set_n_threads");
            let be_plain = self.cpu_function::<unsafe extern "C" fn(Handle, bool)>(c"ggml_backend_cpu_set_use_ref");
            set_threads.inspect(|it| it(backend, 1));
            be_plain.inspect(|it| it(backend, true));
            Some(backend)
        }
    }

    /// Only a `GGML_BACKEND_DL` build starts without a CPU device.
    pub fn load_backends(&self, folders: &[PathBuf]) {
        let Some(load) = self.ggml_backend_load_all_from_path else { return };
        for folder in folders.iter().take_while(|_| self.cpu().is_none()) {
            unsafe { load(c_path(folder).as_ptr()) }
        }
        // With no folder, ggml looks in the one that it was compiled with, and in the current one, which is a stranger.
        if let (None, Some(own), Ok(current)) = (self.cpu(), folders.first(), std::env::current_dir()) {
            let _ = std::env::set_current_dir(own).map(|()| unsafe { load(null()) });
            let _ = std::env::set_current_dir(current);
        }
    }

    /// Puts one variant of the CPU backend in the place of the best.
    pub fn load_cpu_variant(&self, name: &str, folders: &[PathBuf]) -> Option<()> {
        let (_, file) = cpu_variants(folders).into_iter().find(|(variant, _)| variant == name)?;
        unsafe {
            self.ggml_backend_unload?(self.ggml_backend_dev_backend_reg?(self.cpu()?.device));
            (!self.ggml_backend_load?(c_path(&file).as_ptr()).is_null()).then_some(())
        }
    }
}

/// The name and file of each variant of the CPU backend, whether or not this processor can run it.
fn cpu_variants(folders: &[PathBuf]) -> Vec<(String, PathBuf)> {
    let files = folders.iter().flat_map(std::fs::read_dir).flatten().flatten().map(|entry| entry.path());
    files.filter_map(|file| Some((libraries::stem(&file)?.strip_prefix("ggml-cpu-")?.to_owned(), file))).collect()
}

/// The variants that this processor can run, by their own word, from the plainest to the one that ggml would choose.
pub fn runnable_cpu_variants(folders: &[PathBuf]) -> Vec<String> {
    // SAFETY: ggml makes this same call on each of them, on any processor.
    let score = |file: &Path| unsafe {
        let score: unsafe extern "C" fn() -> i32 =
            std::mem::transmute(Library::open(file, false).ok()?.symbol("ggml_backend_score")?);
        Some(score()).filter(|score| *score > 0)
    };
    let mut variants =
        Vec::from_iter(cpu_variants(folders).into_iter().filter_map(|(name, file)| Some((score(&file)?, name))));
    variants.sort();
    variants.dedup();
    variants.into_iter().map(|(_, name)| name).collect()
}
