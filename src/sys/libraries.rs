//! Shared libraries: their names, how they are found, and how they are loaded.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

use super::platform::loader;

const IS_MACOS: bool = cfg!(target_os = "macos");

pub const SEARCH_PATH_VARIABLE: &str = match (cfg!(windows), IS_MACOS) {
    (true, _) => "PATH",
    (_, true) => "DYLD_LIBRARY_PATH",
    _ => "LD_LIBRARY_PATH",
};
pub const PRELOAD_VARIABLE: &str = if IS_MACOS { "DYLD_INSERT_LIBRARIES" } else { "LD_PRELOAD" };
/// With this variable set, the loader lists what a program would load, and runs nothing.
pub const LISTING_VARIABLE: Option<&str> =
    if cfg!(target_os = "linux") { Some("LD_TRACE_LOADED_OBJECTS") } else { None };

/// What a shared library of any platform is called, without its prefix, version and ending.
pub fn stem(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    let is_version = |c: char| c == '.' || c.is_ascii_digit();
    let stem = match name.strip_suffix(".dylib") {
        Some(versioned) => versioned.trim_end_matches(is_version),
        None => name.strip_suffix(".dll").or(name.trim_end_matches(is_version).strip_suffix(".so"))?,
    };
    Some(stem.strip_prefix("lib").unwrap_or(stem))
}

pub fn is_of_llama_cpp(path: &Path) -> bool {
    stem(path).is_some_and(|stem| stem.starts_with("llama") || stem.starts_with("ggml"))
}

/// Those of llama.cpp that this process has loaded, where the system tells.
pub fn loaded() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let paths: BTreeSet<&str> = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..])).collect();
    paths.into_iter().map(PathBuf::from).filter(|path| is_of_llama_cpp(path)).collect()
}

/// A library that stays loaded for the rest of the process.
pub struct Library(&'static [libloading::Library]);

impl Library {
    /// With `is_shared`, later libraries may use its symbols, as they do those that a program is linked with.
    ///
    /// # Safety
    /// It runs the library's constructors.
    pub unsafe fn open(path: &Path, is_shared: bool) -> Result<Library, String> {
        let explained = |error: libloading::Error| match std::error::Error::source(&error) {
            Some(cause) => format!("{}: {cause}", path.display()),
            None => error.to_string(),
        };
        unsafe { loader::open(path, is_shared) }.map(|libraries| Library(libraries.leak())).map_err(explained)
    }

    /// One of its own, or of ggml's.
    pub fn symbol(&self, name: &str) -> Option<*const c_void> {
        // SAFETY: only the address is read.
        self.0.iter().find_map(|library| unsafe { library.get(name.as_bytes()) }.ok().map(|symbol| *symbol))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_known_by_its_name_on_every_platform() {
        for name in ["libllama.so", "libllama.so.0.0.9222", "libllama.1.0.0.dylib", "llama.dll", "libllama.dll"] {
            assert_eq!(stem(Path::new(name)), Some("llama"));
        }
        assert_eq!(stem(Path::new("libggml-cpu-armv8.2_1.so")), Some("ggml-cpu-armv8.2_1"));
        assert_eq!(["libllama.a", "libllama.dll.a", "llama-cli"].map(|name| stem(Path::new(name))), [None; 3]);
    }
}
