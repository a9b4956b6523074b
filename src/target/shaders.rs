//! The caches in which drivers keep the shaders that they compile.
//!
//! Mesa's is shared by all processes. NVIDIA's gives each of the processes that run at once a file of its own, and shows
//! it no other unless that is named as one to read. It reads those once, so a process never sees what others compile later.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use etcetera::BaseStrategy;
use walkdir::WalkDir;

use crate::case::Model;

const NVIDIA: &str = "__GL_SHADER_DISK_CACHE";
const NAME: &str = "worker";
/// A file that holds only its header.
const EMPTY_BYTES: u64 = 64;
/// Shaders that take less are compiled again sooner than a worker starts.
const LONG_COMPILATION: Duration = Duration::from_millis(1500);
/// More than all jobs have in hand.
const REMEMBERED_MODELS: usize = 64;

fn own_folder(cache: &Path) -> PathBuf {
    cache.join("shaders")
}

/// The sizes and names of NVIDIA's files that hold shaders.
fn own_files(cache: &Path) -> impl Iterator<Item = (u64, String)> {
    WalkDir::new(own_folder(cache)).into_iter().flatten().filter_map(|file| {
        let name = file.file_name().to_str()?.strip_suffix(".bin")?.to_owned();
        Some((file.metadata().ok()?.len(), name)).filter(|(bytes, _)| *bytes > EMPTY_BYTES)
    })
}

/// With these, a worker finds what all earlier ones have compiled. A user's own settings stand.
pub fn variables(cache: &Path) -> Vec<(String, OsString)> {
    let folder = own_folder(cache);
    let is_set = std::env::vars_os().any(|(name, _)| name.to_string_lossy().starts_with(NVIDIA));
    if is_set || std::fs::create_dir_all(&folder).is_err() {
        return Vec::new();
    }
    let mut files = Vec::from_iter(own_files(cache));
    files.sort_by(|one, other| other.cmp(one));
    let names = Vec::from_iter(files.into_iter().map(|(_, name)| name)).join(";");
    let values = [("PATH", folder.into()), ("APP_NAME", NAME.into()), ("READ_ONLY_APP_NAME", names.into())];
    values.into_iter().map(|(name, value)| (format!("{NVIDIA}_{name}"), value)).collect()
}

/// When shaders were last compiled at length for each model, into files that only later workers can read.
#[derive(Default)]
pub struct Compilations {
    latest: VecDeque<(Model, Instant)>,
    stored_bytes: u64,
}

impl Compilations {
    /// Takes in a run that has just ended, and gives the time if it compiled.
    pub fn note(&mut self, cache: &Path, model: &Model, took: Duration) -> Option<Instant> {
        if took < LONG_COMPILATION {
            return None;
        }
        let stored = own_files(cache).map(|(bytes, _)| bytes).sum();
        let now = (std::mem::replace(&mut self.stored_bytes, stored) < stored).then(Instant::now)?;
        self.latest.retain(|(other, _)| other != model);
        self.latest.push_front((model.clone(), now));
        self.latest.truncate(REMEMBERED_MODELS);
        Some(now)
    }

    pub fn latest_for(&self, model: &Model) -> Option<Instant> {
        self.latest.iter().find(|(other, _)| other == model).map(|(_, time)| *time)
    }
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

    #[test]
    fn only_a_long_run_during_which_shaders_were_stored_is_a_compilation() {
        let (cache, mut compilations) = (tempfile::tempdir().unwrap(), Compilations::default());
        let [one, other] = ["one", "other"].map(|name| Model::File(name.into()));
        assert_eq!(compilations.note(cache.path(), &one, LONG_COMPILATION), None);
        std::fs::create_dir(own_folder(cache.path())).unwrap();
        std::fs::write(own_folder(cache.path()).join("worker0.bin"), [0; 900]).unwrap();
        assert_eq!(compilations.note(cache.path(), &one, LONG_COMPILATION / 2), None);
        let time = compilations.note(cache.path(), &one, LONG_COMPILATION).unwrap();
        assert_eq!(compilations.note(cache.path(), &other, LONG_COMPILATION), None);
        assert_eq!([&one, &other].map(|model| compilations.latest_for(model)), [Some(time), None]);
    }
}
