//! The caches in which drivers keep the shaders that they compile.
//!
//! Mesa's is shared by all processes. NVIDIA's gives each of the processes that run at once a file of its own, and shows
//! it no other unless that is named as one to read.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use etcetera::BaseStrategy;
use walkdir::WalkDir;

const NVIDIA: &str = "__GL_SHADER_DISK_CACHE";
const NAME: &str = "worker";
/// A file that holds only its header.
const EMPTY_BYTES: u64 = 64;

fn own_folder(cache: &Path) -> PathBuf {
    cache.join("shaders")
}

/// With these, a worker finds what all earlier ones have compiled. A user's own settings stand.
pub fn variables(cache: &Path) -> Vec<(String, OsString)> {
    let folder = own_folder(cache);
    let is_set = std::env::vars_os().any(|(name, _)| name.to_string_lossy().starts_with(NVIDIA));
    if is_set || std::fs::create_dir_all(&folder).is_err() {
        return Vec::new();
    }
    let files = WalkDir::new(&folder).into_iter().flatten().filter_map(|file| {
        let name = file.file_name().to_str()?.strip_suffix(".bin")?.to_owned();
        Some((file.metadata().ok()?.len(), name)).filter(|(bytes, _)| *bytes > EMPTY_BYTES)
    });
    let mut files = Vec::from_iter(files);
    files.sort_by(|one, other| other.cmp(one));
    let names = Vec::from_iter(files.into_iter().map(|(_, name)| name)).join(";");
    let values = [("PATH", folder.into()), ("APP_NAME", NAME.into()), ("READ_ONLY_APP_NAME", names.into())];
    values.into_iter().map(|(name, value)| (format!("{NVIDIA}_{name}"), value)).collect()
}

/// Tells when shaders are compiled, by what that writes.
pub struct ShaderCaches {
    /// Each with the depth at which it changes.
    folders: Vec<(PathBuf, usize)>,
    last_change: Option<SystemTime>,
}

impl ShaderCaches {
    pub fn new(cache: &Path) -> ShaderCaches {
        let named = |variable: &str| std::env::var_os(variable).map(PathBuf::from);
        let usual = etcetera::choose_base_strategy().ok().map(|folders| folders.cache_dir());
        let of_mesa = named("MESA_SHADER_CACHE_DIR").or(usual).into_iter();
        let of_mesa = of_mesa.flat_map(|it| [(it.join("mesa_shader_cache"), 1), (it.join("mesa_shader_cache_db"), 2)]);
        let of_nvidia = (named(&format!("{NVIDIA}_PATH")).unwrap_or(own_folder(cache)), 4);
        let mut caches = ShaderCaches { folders: of_mesa.chain([of_nvidia]).collect(), last_change: None };
        caches.have_grown();
        caches
    }

    /// Since it was last asked.
    pub fn have_grown(&mut self) -> bool {
        let entries = self.folders.iter().flat_map(|(folder, depth)| WalkDir::new(folder).max_depth(*depth)).flatten();
        // Indexes are written on every use, and NVIDIA's folders whenever a process starts.
        let holds_shaders = |entry: &walkdir::DirEntry| match entry.path().extension() {
            Some(extension) => {
                extension == "db" || (extension == "bin" && entry.metadata().is_ok_and(|it| it.len() > EMPTY_BYTES))
            }
            None => entry.depth() == 1 && entry.file_name().len() == 2,
        };
        let latest = entries.filter(holds_shaders).filter_map(|entry| entry.metadata().ok()?.modified().ok()).max();
        std::mem::replace(&mut self.last_change, latest) < latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_is_shown_every_file_that_holds_shaders_the_largest_first() {
        let cache = tempfile::tempdir().unwrap();
        let (mut caches, folder) = (ShaderCaches::new(cache.path()), cache.path().join("shaders/GLCache/driver/card"));
        std::fs::create_dir_all(&folder).unwrap();
        for (name, bytes) in [("worker0.bin", 100), ("worker0.toc", 96), ("worker1.bin", 32), ("worker2.bin", 900)] {
            std::fs::write(folder.join(name), vec![0; bytes]).unwrap();
        }
        let read = ("__GL_SHADER_DISK_CACHE_READ_ONLY_APP_NAME".into(), "worker2;worker0".into());
        assert!(variables(cache.path()).contains(&read));
        assert!(caches.have_grown());
    }
}
