//! What one build has taught, kept in the cache. A file that can't be read or written only costs the time to ask again.

use std::fs;
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::case::fingerprint;
use crate::error::Result;

/// Each takes up to ten megabytes.
const KEPT_BUILDS: usize = 32;

pub struct Shelf(PathBuf);

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|status| status.modified()).ok()
}

impl Shelf {
    pub fn open(cache: &Path, build: &impl Hash) -> Shelf {
        let all = cache.join("architectures");
        // Another pplfuzz may learn otherwise, and has another built-in llama.cpp.
        let own = std::env::current_exe().ok().and_then(|program| modified(&program));
        let folder = all.join(format!("{:016x}", fingerprint(&(build, own))));
        if !folder.is_dir() {
            let mut others =
                Vec::from_iter(fs::read_dir(&all).into_iter().flatten().flatten().map(|entry| entry.path()));
            others.sort_by_key(|path| std::cmp::Reverse(modified(path)));
            others.iter().skip(KEPT_BUILDS).for_each(|path| _ = fs::remove_dir_all(path));
        }
        Shelf(folder)
    }

    pub fn get_or_make<T: Serialize + DeserializeOwned>(
        &self,
        name: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let path = self.0.join(format!("{name}.json"));
        if let Some(known) = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return Ok(known);
        }
        let made = make()?;
        // A half-written file is no JSON, so it is never taken for an answer.
        let _ = fs::create_dir_all(&self.0).and_then(|()| fs::write(&path, serde_json::to_vec(&made)?));
        Ok(made)
    }
}
