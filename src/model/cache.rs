//! A bounded folder of generated models, and of copies in the other byte order, shared by threads and processes.

use std::fs::{self, File, FileTimes};
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use super::{ByteOrder, Header, ModelError, Recipe};

/// A model that was asked for this recently may be about to be loaded.
const IN_USE: Duration = Duration::from_secs(60);
const AWAITED: Duration = Duration::from_secs(5);
/// How stale a file's time of use may get, which spares most hits a write.
const USE_PRECISION: Duration = Duration::from_secs(2);
/// Models in use are evicted only when the folder is this many times over its bounds.
const HARD_FACTOR: u64 = 4;
/// The folder is listed each time that this fraction of a bound has been written.
const SWEEP_FRACTION: u64 = 8;
const PREFIX: &str = "generated-";
const CONVERTED: &str = "converted-";
const COPY_KEPT: Duration = Duration::from_secs(7 * 24 * 3600);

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
        self.path_in(recipe, ByteOrder::Little)
    }

    pub fn path_in(&self, recipe: &Recipe, order: ByteOrder) -> Result<PathBuf, ModelError> {
        let header = recipe.header()?;
        let (weights, mark) = (recipe.weights_of(&header), if order == ByteOrder::Big { "-be" } else { "" });
        let name = format!("{PREFIX}{}-v{}-{:032x}{mark}.gguf", recipe.family, recipe.version, weights.fingerprint());
        let path = self.folder.join(name);
        if mark_used(&path, header.bytes).is_err() {
            let bytes = order.of_gguf(weights.to_gguf()?).map_err(ModelError::ByteOrder)?;
            self.make_room(header.bytes);
            self.write(&path, |file| file.write_all(&bytes))?;
        }
        Ok(path)
    }

    /// The model itself if it has this order, and otherwise a converted copy of each of its parts.
    pub fn copy_in(&self, model: &Path, order: ByteOrder) -> Result<PathBuf, ModelError> {
        if ByteOrder::of_file(model)? == order {
            return Ok(model.to_owned());
        }
        let blame = |cause| ModelError::Read { path: model.to_owned(), cause };
        let others = Header::read_part(model).and_then(|header| header.other_parts(model)).map_err(blame)?;
        let changed = fs::metadata(model).and_then(|status| status.modified()).ok();
        let identity = xxhash_rust::xxh3::xxh3_64(format!("{model:?} {changed:?}").as_bytes());
        // The parts of a split model find each other by the ends of their names.
        let copy_of = |part: &Path| {
            self.folder.join(format!("{CONVERTED}{identity:016x}-{}", part.file_name().unwrap_or_default().display()))
        };
        for part in others.iter().map(PathBuf::as_path).chain([model]) {
            let source = File::open(part).map_err(|cause| blame(cause.into()))?;
            if mark_used(&copy_of(part), source.metadata().map_or(0, |status| status.len())).is_err() {
                self.forget_old_copies();
                self.write(&copy_of(part), |file| order.convert(BufReader::new(source), file))?;
            }
        }
        Ok(copy_of(model))
    }

    /// A copy may be far larger than the folder's bound, so it goes by its age alone.
    fn forget_old_copies(&self) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let copies = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(CONVERTED));
        for old in copies.filter(|entry| entry.metadata().is_ok_and(|status| idle(&status) > COPY_KEPT)) {
            fs::remove_file(old.path()).ok();
        }
    }

    fn write(&self, path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), ModelError> {
        let write = || {
            fs::create_dir_all(&self.folder)?;
            let mut file = tempfile::Builder::new().prefix(PREFIX).suffix(".part").tempfile_in(&self.folder)?;
            fill(&mut file)?;
            // Windows won't replace a file that a worker has mapped, and that one is as good.
            file.persist(path).map(drop).or_else(|error| if path.is_file() { Ok(()) } else { Err(error.error) })
        };
        write().map_err(|cause| match cause.kind() {
            io::ErrorKind::Unsupported => ModelError::ByteOrder(cause),
            _ => ModelError::Write { path: self.folder.clone(), cause },
        })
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
            // Many jobs with large models can pass the hard bound before a worker has opened the newest.
            let is_awaited = idle < AWAITED && kept.files.div_ceil(factor) <= self.bound.files;
            if being_written
                || is_awaited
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
