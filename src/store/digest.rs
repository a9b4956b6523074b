//! SHA-256 in hex, which is the identity of texts, models and cases.

use std::fs::File;
use std::io::{BufReader, Read};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::SystemTime;

use lru::LruCache;
use sha2::{Digest, Sha256};

use crate::error::{IoContext, Result};
use crate::sys::terminal::note;

const REMEMBERED_FILES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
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
    static KNOWN: LazyLock<Mutex<LruCache<Stamp, String>>> = LazyLock::new(|| LruCache::new(REMEMBERED_FILES).into());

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
    Ok(known.get_or_insert(stamp, || digest).clone())
}
