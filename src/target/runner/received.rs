//! The model files that have come through a runner, in the cache of the machine behind it, by their hashes.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;
use xxhash_rust::xxh3::Xxh3Default;

use crate::error::{IoContext, Result, bad_input};
use crate::model::{Header, ModelError};

/// Written at each use, so that its age tells how long a model has lain idle.
const USED: &str = "used";
const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);

/// All files of a model, in order.
pub fn parts_of(model: &Path) -> Result<Vec<PathBuf>> {
    let others = Header::read(model)?.other_parts(model);
    let others = others.map_err(|cause| ModelError::Read { path: model.to_owned(), cause })?;
    Ok([model.to_owned()].into_iter().chain(others).collect())
}

pub fn hash_of(parts: &[PathBuf]) -> Result<u128> {
    let mut hash = Xxh3Default::new();
    for path in parts {
        File::open(path).and_then(|mut file| io::copy(&mut file, &mut hash)).cannot("read", path)?;
    }
    Ok(hash.digest128())
}

pub struct Shelf(PathBuf);

/// A model whose pieces are still coming.
pub struct Arriving {
    folder: TempDir,
    hash: u128,
    parts: u32,
}

impl Shelf {
    pub fn in_cache(cache: &Path) -> Shelf {
        Shelf(cache.join("received"))
    }

    fn folder(&self, hash: u128) -> PathBuf {
        self.0.join(format!("{hash:032x}"))
    }

    /// Its first part.
    pub fn find(&self, hash: u128) -> Option<PathBuf> {
        let files = fs::read_dir(self.folder(hash)).ok()?.flatten().map(|entry| entry.path());
        let first = files.filter(|path| !path.ends_with(USED)).min()?;
        let _ = fs::write(self.folder(hash).join(USED), "");
        Some(first)
    }

    pub fn begin(&self, hash: u128, parts: u32) -> Result<Arriving> {
        for folder in fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let used = folder.join(USED).metadata().or_else(|_| folder.metadata()).and_then(|it| it.modified());
            if used.is_ok_and(|at| at.elapsed().is_ok_and(|idle| idle > KEPT)) {
                let _ = fs::remove_dir_all(folder);
            }
        }
        let folder = fs::create_dir_all(&self.0).and_then(|()| tempfile::tempdir_in(&self.0));
        Ok(Arriving { folder: folder.cannot("write a model to", &self.0)?, hash, parts })
    }

    pub fn keep(&self, model: Arriving) -> Result<()> {
        if hash_of(&Vec::from_iter((0..model.parts).map(|part| model.path(part))))? != model.hash {
            bad_input!("the model changed while it was sent; start again");
        }
        // Another connection may have brought the same one.
        let moved = fs::rename(model.folder.path(), self.folder(model.hash));
        moved.or_else(|error| self.find(model.hash).map(drop).ok_or(error)).cannot("write a model to", &self.0)
    }
}

impl Arriving {
    /// The parts of a split model find each other by the ends of their names.
    fn path(&self, part: u32) -> PathBuf {
        self.folder.path().join(format!("model-{:05}-of-{:05}.gguf", part + 1, self.parts))
    }

    pub fn add(&self, part: u32, bytes: &[u8]) -> Result<()> {
        let file = OpenOptions::new().append(true).create(true).open(self.path(part));
        file.and_then(|mut file| file.write_all(bytes)).cannot("write a model to", self.folder.path())
    }
}
