//! Shared libraries: their names, how they are found, and how they are loaded.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

const IS_MACOS: bool = cfg!(target_os = "macos");

pub const LLAMA_NAMES: &[&str] = &["libllama.so", "libllama.dylib", "libllama.so.0", "libllama.0.dylib"];
pub const SEARCH_PATH_VARIABLE: &str = if IS_MACOS { "DYLD_LIBRARY_PATH" } else { "LD_LIBRARY_PATH" };
pub const PRELOAD_VARIABLE: &str = if IS_MACOS { "DYLD_INSERT_LIBRARIES" } else { "LD_PRELOAD" };
/// With this variable set, the loader lists what a program would load, and runs nothing.
pub const LISTING_VARIABLE: Option<&str> =
    if cfg!(target_os = "linux") { Some("LD_TRACE_LOADED_OBJECTS") } else { None };
/// Compile a library that finds its symbols in those that were loaded before it.
pub const PLUG_IN_FLAGS: &[&str] =
    if IS_MACOS { &["-shared", "-fPIC", "-undefined", "dynamic_lookup"] } else { &["-shared", "-fPIC"] };

pub fn is_of_llama_cpp(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    (name.starts_with("libllama") || name.starts_with("libggml")) && (name.contains(".so") || name.ends_with(".dylib"))
}

/// Those of llama.cpp that this process has loaded, where the system tells.
pub fn loaded() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths: BTreeSet<&str> = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..])).collect();
    paths.into_iter().map(PathBuf::from).filter(|path| is_of_llama_cpp(path)).collect()
}

/// Loads `host` and then `plug_in` for the rest of the process, and returns the address of a symbol of the latter.
///
/// # Safety
/// Both libraries run their constructors.
pub unsafe fn load_plug_in<T>(host: &Path, plug_in: &Path, symbol: &str) -> Result<*const T, libloading::Error> {
    unsafe {
        Library::open(Some(host), RTLD_NOW | RTLD_GLOBAL)?.into_raw();
        let library = Library::open(Some(plug_in), RTLD_NOW)?;
        let address = *library.get::<*const T>(symbol.as_bytes())?;
        library.into_raw();
        Ok(address)
    }
}
