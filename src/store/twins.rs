//! Copies of the twins that findings carry, in a bounded part of the cache.

use std::fs::{self, File, FileTimes};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::{atomic, digest};
use crate::error::Result;
use crate::target::Setup;

const MAX_IDLE_BYTES: u64 = 1 << 30;
/// A twin that was asked for this recently may still be in the hands of a shrinker.
const IN_USE: Duration = Duration::from_secs(3600);

/// `content` must have the hash `sha256`, and is read only if the cache lacks it.
pub fn cached(setup: &Setup, sha256: &str, content: impl Read) -> Result<PathBuf> {
    let folder = setup.cache.join("unpacked");
    let path = folder.join(format!("twin-{sha256}.gguf"));
    if digest::of_file(&path).is_ok_and(|cached| cached.eq_ignore_ascii_case(sha256)) {
        let _ = File::open(&path).and_then(|file| file.set_times(FileTimes::new().set_accessed(SystemTime::now())));
        return Ok(path);
    }
    atomic::prepare(&folder)?;
    evict(&folder);
    atomic::write_file(&path, content).map(|()| path)
}

fn evict(folder: &Path) {
    let idle = |entry: fs::DirEntry| {
        let status = entry.metadata().ok()?;
        let idle = status.accessed().ok()?.elapsed().ok().filter(|idle| *idle > IN_USE)?;
        Some((idle, status.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(idle).collect();
    files.sort();
    let mut total = 0;
    for (_, bytes, path) in files {
        total += bytes;
        if total > MAX_IDLE_BYTES {
            let _ = fs::remove_file(path);
        }
    }
}
