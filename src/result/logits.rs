//! The rows of logits that a run gave, as far as they are kept.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use crate::error::{IoContext, Result};

const MAX_BYTES: usize = 2 << 30;
/// More than this goes to a file without a name, which not even `kill -9` leaves behind.
const MAX_BYTES_IN_MEMORY: usize = 8 << 20;

/// Which rows of a run are kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum KeptRows {
    Nothing,
    /// All rows, or evenly spread ones where they don't all fit.
    Spread,
    /// These rows, in ascending order.
    Only(Arc<[u32]>),
}

pub fn rows_that_fit(vocabulary: usize) -> usize {
    (MAX_BYTES / (4 * vocabulary.max(1))).max(1)
}

impl KeptRows {
    pub fn includes(&self, row: usize, rows: usize, vocabulary: usize) -> bool {
        match self {
            KeptRows::Nothing => false,
            KeptRows::Spread => row.is_multiple_of(rows.div_ceil(rows_that_fit(vocabulary)).max(1)),
            KeptRows::Only(kept) => kept.binary_search(&(row as u32)).is_ok(),
        }
    }
}

/// The bytes by which a row is hashed and sent, which are the same on every machine.
pub fn little_endian(row: &[f32]) -> Cow<'_, [u8]> {
    match cfg!(target_endian = "little") {
        true => Cow::Borrowed(bytemuck::cast_slice(row)),
        false => row.iter().flat_map(|logit| logit.to_le_bytes()).collect(),
    }
}

/// Clones share the bytes, which are only ever added to.
#[derive(Clone, Debug)]
pub struct Logits {
    bytes: Arc<Mutex<SpooledTempFile>>,
    /// A route may take a row several times.
    offsets: HashMap<usize, Vec<u64>>,
    scratch: PathBuf,
}

impl Logits {
    pub fn new(scratch: &Path) -> Logits {
        let bytes = Arc::new(tempfile::spooled_tempfile_in(MAX_BYTES_IN_MEMORY, scratch).into());
        Logits { bytes, offsets: HashMap::new(), scratch: scratch.to_owned() }
    }

    fn bytes(&self) -> MutexGuard<'_, SpooledTempFile> {
        self.bytes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `logits` come from [`little_endian`].
    pub fn insert(&mut self, row: usize, logits: &[u8]) -> Result<()> {
        let mut bytes = self.bytes();
        let written = bytes.seek(SeekFrom::End(0)).and_then(|offset| bytes.write_all(logits).map(|()| offset));
        drop(bytes);
        self.offsets.entry(row).or_default().push(written.cannot("write logits to", &self.scratch)?);
        Ok(())
    }

    /// None, if the row wasn't kept.
    pub fn takes(&self, row: usize) -> usize {
        self.offsets.get(&row).map_or(0, Vec::len)
    }

    /// Reads that take of the row, or else its last. Says whether the row was kept.
    pub fn read(&self, row: usize, take: usize, logits: &mut [f32]) -> Result<bool> {
        let Some(&offset) = self.offsets.get(&row).and_then(|all| all.get(take).or(all.last())) else {
            return Ok(false);
        };
        let mut bytes = self.bytes();
        let read = bytes.seek(SeekFrom::Start(offset)).and_then(|_| bytes.read_exact(bytemuck::cast_slice_mut(logits)));
        read.cannot("read logits back from", &self.scratch)?;
        logits.iter_mut().for_each(|logit| *logit = f32::from_le_bytes(logit.to_ne_bytes()));
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_from_memory_and_from_disk_whatever_order_they_came_in() {
        for vocabulary in [3, MAX_BYTES_IN_MEMORY / 8] {
            let (mut logits, mut read) = (Logits::new(&std::env::temp_dir()), vec![0.0; vocabulary]);
            let row = |row: usize| vec![row as f32; vocabulary];
            [2, 3, 0, 1].into_iter().for_each(|index| logits.insert(index, &little_endian(&row(index))).unwrap());
            assert!((0..4).all(|index| logits.read(index, 0, &mut read).unwrap() && read == row(index)));
            assert!(!logits.read(4, 0, &mut read).unwrap());
        }
    }

    #[test]
    fn a_huge_run_stays_within_the_bound() {
        let (rows, vocabulary) = (20 * 4095, 150_000);
        let kept = (0..rows).filter(|row| KeptRows::Spread.includes(*row, rows, vocabulary)).count();
        assert!((MAX_BYTES / 2..=MAX_BYTES).contains(&(kept * vocabulary * 4)));
    }
}
