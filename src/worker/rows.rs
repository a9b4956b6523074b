//! Files through which rows of logits pass from a worker to the comparison.
//!
//! They have no names, so nothing is left behind even after `kill -9`, and they live in the page cache, so large ones
//! spill to disk instead of filling memory.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{IoContext, Result};

const MAX_FILE_BYTES: usize = 2 << 30;
const WRITE_BYTES: usize = 128 << 10;

/// A comparison's own two files, and two for the runs that help to judge it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    A,
    B,
    SpareA,
    SpareB,
}

/// Which rows of a run are written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeptRows {
    Nothing,
    /// All rows, or evenly spread ones where they don't all fit.
    Spread,
    /// These rows, in ascending order.
    Only(Arc<[u32]>),
}

pub fn rows_that_fit(vocabulary: usize) -> usize {
    (MAX_FILE_BYTES / (4 * vocabulary.max(1))).max(1)
}

impl KeptRows {
    /// Where in the file a row lies, counted in rows.
    pub fn place(&self, row: usize, rows: usize, vocabulary: usize) -> Option<usize> {
        let stride = rows.div_ceil(rows_that_fit(vocabulary)).max(1);
        match self {
            KeptRows::Nothing => None,
            KeptRows::Spread => row.is_multiple_of(stride).then_some(row / stride),
            KeptRows::Only(kept) => kept.binary_search(&(row as u32)).ok(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct RowFiles {
    files: Arc<[File]>,
    folder: PathBuf,
}

impl RowFiles {
    pub fn new(folder: &Path) -> Result<RowFiles> {
        let files = (0..4).map(|_| tempfile::tempfile_in(folder)).collect::<io::Result<_>>();
        Ok(RowFiles { files: files.cannot("make a scratch file in", folder)?, folder: folder.to_owned() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn file(&self, slot: Slot) -> &File {
        &self.files[slot as usize]
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        self.files.iter().map(File::as_raw_fd).collect()
    }

    pub fn read(&self, slot: Slot, place: usize, row: &mut [f32]) -> Result<()> {
        let offset = (place * size_of_val(row)) as u64;
        // SAFETY: any bytes are valid f32s, and the length is that of the slice.
        let bytes = unsafe { std::slice::from_raw_parts_mut(row.as_mut_ptr().cast(), size_of_val(row)) };
        self.file(slot).read_exact_at(bytes, offset).cannot("read logits back from", &self.folder)
    }
}

pub fn as_bytes(row: &[f32]) -> &[u8] {
    // SAFETY: f32 has no padding, and the length is that of the slice.
    unsafe { std::slice::from_raw_parts(row.as_ptr().cast(), size_of_val(row)) }
}

/// Joins neighbouring small rows into one write.
pub struct RowWriter<'a> {
    file: &'a File,
    offset: usize,
    pending: Vec<u8>,
}

impl<'a> RowWriter<'a> {
    pub fn new(file: &'a File) -> Self {
        RowWriter { file, offset: 0, pending: Vec::new() }
    }

    pub fn write(&mut self, place: usize, row: &[f32]) -> io::Result<()> {
        let (bytes, offset) = (as_bytes(row), place * size_of_val(row));
        if bytes.len() >= WRITE_BYTES {
            return self.file.write_all_at(bytes, offset as u64);
        }
        if offset != self.offset + self.pending.len() || self.pending.len() >= WRITE_BYTES {
            self.flush()?;
            self.offset = offset;
        }
        self.pending.extend_from_slice(bytes);
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.pending, self.offset as u64)?;
        self.pending.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_whatever_order_they_were_written_in() {
        let files = RowFiles::new(&std::env::temp_dir()).unwrap();
        let mut writer = RowWriter::new(files.file(Slot::B));
        [2, 3, 0, 1].into_iter().for_each(|place| writer.write(place, &[place as f32; 3]).unwrap());
        writer.flush().unwrap();
        for place in 0..4 {
            let mut row = [0.0; 3];
            files.read(Slot::B, place, &mut row).unwrap();
            assert_eq!(row, [place as f32; 3]);
        }
    }

    #[test]
    fn a_huge_run_stays_within_the_bound() {
        let (rows, vocabulary) = (20 * 4095, 150_000);
        let last = (0..rows).filter_map(|row| KeptRows::Spread.place(row, rows, vocabulary)).max().unwrap();
        assert!((MAX_FILE_BYTES / 2..=MAX_FILE_BYTES).contains(&((last + 1) * vocabulary * 4)));
    }
}
