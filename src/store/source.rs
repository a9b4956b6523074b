//! The files of one entry, from a folder or a zip. A zip is read in place, and never unpacked under its own names.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::path::{Path, PathBuf};

use zip::ZipArchive;

use super::atomic::parent_of;
use super::record::{CASE_FILE, FINDING_FILE, MAX_JSON_BYTES};
use crate::error::{Error, IoContext, Result, bad_input};
use crate::sys::files::{self, Links};

const MAX_ZIP_BYTES: u64 = 256 << 20;
const MAX_ZIP_FILES: usize = 2048;
const MAX_UNPACKED_BYTES: u64 = 1 << 30;
/// Of one entry's record and texts, which are held in memory.
const MAX_READ_BYTES: u64 = 512 << 20;

pub struct Source {
    /// The folder, or the zip.
    path: PathBuf,
    zip: Option<Zip>,
    bytes_left: u64,
}

struct Zip {
    archive: ZipArchive<File>,
    /// The folder in it that holds the record: empty, or ending in a slash.
    top: String,
}

impl Source {
    /// Returns the record's name and bytes too. A record that is named itself may have any name.
    pub fn open(path: &Path) -> Result<(Source, PathBuf, Vec<u8>)> {
        let source = |path: &Path, zip| Source { path: path.to_owned(), zip, bytes_left: MAX_READ_BYTES };
        let (mut source, name) = if path.is_dir() {
            let is_case = path.join(CASE_FILE).exists() && !path.join(FINDING_FILE).exists();
            (source(path, None), if is_case { CASE_FILE } else { FINDING_FILE })
        } else {
            let (mut file, bytes) = open_plain(path, Links::Follow)?;
            let mut start = [0; 2];
            let is_zip = file.read_exact(&mut start).is_ok() && start == *b"PK";
            file.rewind().cannot("read", path)?;
            if !is_zip {
                return Ok((
                    source(parent_of(path), None),
                    path.to_owned(),
                    read_all(file, bytes, MAX_JSON_BYTES, path)?,
                ));
            }
            let (zip, name) = Zip::open(file).map_err(|cause| Error::Input(format!("{} {cause}", path.display())))?;
            (source(path, Some(zip)), name)
        };
        let bytes = source.read(name, MAX_JSON_BYTES)?;
        let shown = source.shown(name);
        Ok((source, shown, bytes))
    }

    /// Where a model that isn't among the files might lie.
    pub fn neighbourhood(&self) -> [PathBuf; 2] {
        let folder = if self.zip.is_some() { parent_of(&self.path) } else { &self.path };
        [folder.to_owned(), folder.join("..")]
    }

    /// A file's name for a message.
    pub fn shown(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn has(&self, name: &str) -> bool {
        match &self.zip {
            Some(Zip { archive, top }) => archive.index_for_name(&format!("{top}{name}")).is_some(),
            None => !self.shown(name).symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound),
        }
    }

    /// Reads a whole file into memory. `name` must be a plain file name.
    pub fn read(&mut self, name: &str, limit: u64) -> Result<Vec<u8>> {
        let (shown, bytes_left) = (self.shown(name), self.bytes_left);
        let (content, bytes) = self.stream(name, limit)?;
        if bytes > bytes_left {
            bad_input!(
                "{} takes its finding over the limit of {} MiB for all texts",
                shown.display(),
                MAX_READ_BYTES >> 20
            );
        }
        let content = read_all(content, bytes, limit, &shown)?;
        self.bytes_left -= bytes;
        Ok(content)
    }

    /// A file's content and stated size. The content ends one byte past that size at the latest.
    pub fn stream(&mut self, name: &str, limit: u64) -> Result<(Box<dyn Read + '_>, u64)> {
        let shown = self.shown(name);
        if !self.has(name) {
            bad_input!("{} is missing", shown.display());
        }
        let (bytes, content): (u64, Box<dyn Read>) = match &mut self.zip {
            Some(Zip { archive, top }) => {
                let file = archive.by_name(&format!("{top}{name}")).map_err(std::io::Error::other);
                let file = file.cannot("read", &shown)?;
                (file.size(), Box::new(file))
            }
            None if shown.is_symlink() => {
                bad_input!("{} is a symbolic link, which could lead out of its folder", shown.display())
            }
            None => open_plain(&shown, Links::Refuse).map(|(file, bytes)| (bytes, Box::new(file) as _))?,
        };
        within(bytes, limit, &shown)?;
        Ok((Box::new(content.take(bytes + 1)), bytes))
    }
}

fn within(bytes: u64, limit: u64, shown: &Path) -> Result<()> {
    if bytes > limit {
        bad_input!("{} is over the limit of {} MiB for such a file", shown.display(), limit >> 20);
    }
    Ok(())
}

/// The file and its size. Opening a named pipe would wait for ever, and reading a device might never end.
fn open_plain(path: &Path, links: Links) -> Result<(File, u64)> {
    let file = files::open_at_once(path, links).cannot("read", path)?;
    let status = file.metadata().cannot("read", path)?;
    if !status.is_file() {
        bad_input!("{} is not a regular file", path.display());
    }
    Ok((file, status.len()))
}

pub fn read_file(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let (file, bytes) = open_plain(path, Links::Follow)?;
    read_all(file, bytes, limit, path)
}

fn read_all(content: impl Read, stated: u64, limit: u64, shown: &Path) -> Result<Vec<u8>> {
    within(stated, limit, shown)?;
    let mut bytes = Vec::new();
    content.take(stated + 1).read_to_end(&mut bytes).cannot("read", shown)?;
    if bytes.len() as u64 > stated {
        bad_input!("{} is longer than the {stated} bytes that it claims", shown.display());
    }
    Ok(bytes)
}

impl Zip {
    /// Refuses what would harm someone who went on to unpack it. The error is a phrase that follows the zip's name.
    fn open(file: File) -> Result<(Zip, &'static str), String> {
        if file.metadata().is_ok_and(|status| status.len() > MAX_ZIP_BYTES) {
            return Err(format!("is over the limit of {} MiB for a zip", MAX_ZIP_BYTES >> 20));
        }
        let damaged = |cause| format!("is a damaged or cut-off zip: {cause}");
        let mut archive = ZipArchive::new(file).map_err(damaged)?;
        if archive.len() > MAX_ZIP_FILES {
            return Err(format!("holds {} files, and the limit is {MAX_ZIP_FILES}", archive.len()));
        }
        let (mut unpacked, mut records) = (0u64, Vec::new());
        for index in 0..archive.len() {
            let file = archive.by_index_raw(index).map_err(damaged)?;
            let name = file.name();
            if name.starts_with(['/', '\\']) || name.split(['/', '\\']).any(|part| part == ".." || part.ends_with(':'))
            {
                return Err(format!("holds {name:?}, which would unpack outside its folder"));
            }
            if file.is_symlink() {
                return Err(format!("holds the symbolic link {name:?}"));
            }
            unpacked = unpacked.saturating_add(file.size());
            for record in [FINDING_FILE, CASE_FILE] {
                let top = name.strip_suffix(record).filter(|top| top.is_empty() || top.ends_with(['/', '\\']));
                records.extend(top.map(|top| (top.to_owned(), record)));
            }
        }
        if unpacked > MAX_UNPACKED_BYTES {
            return Err(format!("would unpack to over the limit of {} GiB", MAX_UNPACKED_BYTES >> 30));
        }
        match <[_; 1]>::try_from(records) {
            Ok([(top, record)]) => Ok((Zip { archive, top }, record)),
            Err(records) if records.is_empty() => Err(format!("holds no {FINDING_FILE}")),
            Err(records) => Err(format!("holds {} findings; unpack it, and name the folder", records.len())),
        }
    }
}
