//! SHA-256 in hex, which is the identity of texts, models and cases.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use crate::error::{IoContext, Result};
use crate::sys::terminal::note;

const REMEMBERED_FILES: usize = 4096;
const QUICK_BYTES: u64 = 64 << 20;
const SLOW_BYTES: u64 = 2 << 30;

pub fn of_bytes(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn of_stream(content: impl Read) -> std::io::Result<String> {
    let mut hash = Sha256::new();
    std::io::copy(&mut BufReader::with_capacity(1 << 18, content), &mut hash)?;
    Ok(hex::encode(hash.finalize()))
}

/// A user's model can take minutes to read, so a file is hashed once for as long as it looks unchanged.
pub fn of_file(path: &Path) -> Result<String> {
    type Stamp = (PathBuf, u64, Option<SystemTime>);
    static KNOWN: Mutex<BTreeMap<Stamp, String>> = Mutex::new(BTreeMap::new());

    let file = File::open(path).cannot("read", path)?;
    let status = file.metadata().cannot("read", path)?;
    let stamp = (path.to_owned(), status.len(), status.modified().ok());
    // Held throughout, so that two jobs don't both read the same large file.
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(digest) = known.get(&stamp) {
        return Ok(digest.clone());
    }
    if status.len() > SLOW_BYTES {
        note!("hashing {} ({} GiB)", path.display(), status.len() >> 30);
    }
    let digest = of_stream(file.take(status.len())).cannot("read", path)?;
    if known.len() >= REMEMBERED_FILES {
        known.retain(|(_, bytes, _), _| *bytes > QUICK_BYTES);
    }
    Ok(known.entry(stamp).or_insert(digest).clone())
}
