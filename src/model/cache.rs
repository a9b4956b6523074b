//! A bounded folder of generated models, shared by threads and processes.

use std::fs::{self, File, FileTimes};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use super::{ModelError, Recipe};

/// A model that was asked for this recently may be about to be loaded.
const IN_USE: Duration = Duration::from_secs(60);
/// How stale a file's time of use may get, which spares most hits a write.
const USE_PRECISION: Duration = Duration::from_secs(2);
/// Models in use are evicted only when the folder is this many times over its bounds.
const HARD_FACTOR: u64 = 4;
/// The folder is listed each time that this fraction of a bound has been written.
const SWEEP_FRACTION: u64 = 8;
const PREFIX: &str = "generated-";

#[derive(Clone, Copy, Debug, Default)]
struct Load {
    bytes: u64,
    files: u64,
}

#[derive(Debug)]
pub struct ModelCache {
    folder: PathBuf,
    bound: Load,
    /// `None` until the first sweep.
    written_since_sweep: Mutex<Option<Load>>,
}

impl ModelCache {
    pub fn new(folder: PathBuf) -> Self {
        Self::bounded(folder, 128 << 20, 512)
    }

    pub fn bounded(folder: PathBuf, bytes: u64, files: u64) -> Self {
        Self { folder, bound: Load { bytes, files }, written_since_sweep: Mutex::new(None) }
    }

    /// The recipe's file, which is generated unless it is there and whole.
    pub fn path(&self, recipe: &Recipe) -> Result<PathBuf, ModelError> {
        let header = recipe.header()?;
        let weights = recipe.weights_of(&header);
        let name = format!("{PREFIX}{}-v{}-{:032x}.gguf", recipe.family, recipe.version, weights.fingerprint());
        let path = self.folder.join(name);
        if mark_used(&path, header.bytes).is_err() {
            let bytes = weights.to_gguf()?;
            self.make_room(header.bytes);
            self.write(&path, &bytes).map_err(|cause| ModelError::Write { path: self.folder.clone(), cause })?;
        }
        Ok(path)
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::Builder::new().prefix(PREFIX).suffix(".part").tempfile_in(&self.folder)?;
        file.write_all(bytes)?;
        file.persist(path)?;
        Ok(())
    }

    fn make_room(&self, bytes: u64) {
        let mut written = self.written_since_sweep.lock().unwrap_or_else(PoisonError::into_inner);
        let total = written.map(|load| Load { bytes: load.bytes + bytes, files: load.files + 1 });
        *written = total.filter(|load| {
            load.bytes < self.bound.bytes / SWEEP_FRACTION && load.files < self.bound.files / SWEEP_FRACTION
        });
        if written.is_none() {
            self.sweep(Load { bytes, files: 1 });
            *written = Some(Load::default());
        }
    }

    /// Evicts the least recently used. Other processes do the same, so a file that has gone is no error.
    fn sweep(&self, mut load: Load) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let ours = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX));
        let mut files: Vec<_> = ours
            .filter_map(|entry| entry.metadata().ok().map(|status| (idle(&status), status.len(), entry.path())))
            .collect();
        files.sort_unstable();
        for (idle, bytes, path) in files {
            let factor = if idle < IN_USE { HARD_FACTOR } else { 1 };
            let kept = Load { bytes: load.bytes + bytes, files: load.files + 1 };
            let being_written = idle < IN_USE && path.extension().is_some_and(|extension| extension == "part");
            if being_written
                || kept.bytes / factor <= self.bound.bytes && kept.files.div_ceil(factor) <= self.bound.files
            {
                load = kept;
            } else {
                fs::remove_file(path).ok();
            }
        }
    }
}

fn idle(status: &fs::Metadata) -> Duration {
    status.accessed().or_else(|_| status.modified()).ok().and_then(|used| used.elapsed().ok()).unwrap_or_default()
}

/// Fails unless the file is whole. Use is recorded as the time of access, so that the file looks unchanged.
fn mark_used(path: &Path, bytes: u64) -> io::Result<()> {
    let status = fs::metadata(path)?;
    if status.len() != bytes {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if idle(&status) > USE_PRECISION {
        File::open(path)?.set_times(FileTimes::new().set_accessed(SystemTime::now())).ok();
    }
    Ok(())
}
