//! finding.zip: as much of a finding as GitHub lets one attach.

use std::fs::File;
use std::io::{self, Cursor};
use std::path::Path;

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::sys::files;

pub const ZIP_FILE: &str = "finding.zip";
pub const MAX_ZIP_BYTES: usize = 25_000_000;
/// A twin's vocabulary compresses, but its random weights hardly do.
const BEST_MODEL_RATIO: u64 = 4;

/// Packs the named files of a folder, most wanted first, and returns the zip and the names that didn't fit.
pub fn pack<'a>(folder: &Path, names: &[&'a str], limit: usize) -> io::Result<(Vec<u8>, Vec<&'a str>)> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let (mut room, mut left_out) = (limit, Vec::new());
    for name in names {
        // A zip of one file is a little larger than that file's share of the whole.
        match pack_one(folder, name, room)?.filter(|alone| alone.len() <= room) {
            Some(alone) => {
                room -= alone.len();
                zip.merge_archive(ZipArchive::new(Cursor::new(alone))?)?;
            }
            None => left_out.push(*name),
        }
    }
    Ok((zip.finish()?.into_inner(), left_out))
}

fn pack_one(folder: &Path, name: &str, room: usize) -> io::Result<Option<Vec<u8>>> {
    let mut file = File::open(folder.join(name))?;
    let status = file.metadata()?;
    let mode = if files::is_executable(&status) { 0o755 } else { 0o644 };
    let options = SimpleFileOptions::default().unix_permissions(mode);
    let options = match name.ends_with(".gguf") {
        true if status.len() > room as u64 * BEST_MODEL_RATIO => return Ok(None),
        true if status.len() < room as u64 / 2 => options.compression_method(CompressionMethod::Stored),
        _ => options.compression_method(CompressionMethod::Deflated),
    };
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(name, options)?;
    io::copy(&mut file, &mut zip)?;
    Ok(Some(zip.finish()?.into_inner()))
}

#[cfg(test)]
mod tests {
    use rand::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn what_does_not_fit_is_left_out_and_later_files_still_go_in() {
        let folder = tempfile::tempdir().unwrap();
        let mut noise = vec![0; 6000];
        rand_chacha::ChaCha8Rng::seed_from_u64(1).fill_bytes(&mut noise);
        let files = [("a.txt", &noise[..]), ("b.gguf", &noise[..]), ("c.txt", &[b'c'; 50_000][..])];
        files.iter().for_each(|(name, content)| std::fs::write(folder.path().join(name), content).unwrap());
        let (zip, left_out) = pack(folder.path(), &files.map(|(name, _)| name), 10_000).unwrap();
        assert!(zip.len() <= 10_000);
        assert_eq!(left_out, ["b.gguf"]);
        assert_eq!(ZipArchive::new(Cursor::new(zip)).unwrap().file_names().collect::<Vec<_>>(), ["a.txt", "c.txt"]);
    }
}
