//! File operations that the standard library leaves to each platform.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use windows_sys::Win32::Storage::FileSystem::FILE_FLAG_DELETE_ON_CLOSE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    Follow,
    Refuse,
}

fn refuse_link(path: &Path) -> io::Result<()> {
    if path.is_symlink() { Err(io::Error::other("it is a link")) } else { Ok(()) }
}

/// For reading.
pub fn open_at_once(path: &Path, links: Links) -> io::Result<File> {
    if links == Links::Refuse {
        refuse_link(path)?;
    }
    File::open(path)
}

/// Makes the file if it isn't there, and refuses a link.
pub fn open_for_locking(path: &Path) -> io::Result<File> {
    refuse_link(path).and_then(|()| OpenOptions::new().write(true).create(true).truncate(false).open(path))
}

pub fn create_new(path: &Path, _is_executable: bool) -> io::Result<File> {
    File::create_new(path)
}

pub fn is_executable(_: &Metadata) -> bool {
    false
}

pub fn are_same(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// No file system here can swap two folders in one step.
pub fn exchange(_: &Path, _: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

/// A folder can't be synced here.
pub fn sync_folder(_: &Path) -> io::Result<()> {
    Ok(())
}

/// A file that a child writes to while we read it, and that goes when both have closed it.
pub fn log_in(folder: &Path) -> io::Result<File> {
    let path = folder.join(format!("log-{:016x}", rand::random::<u64>()));
    OpenOptions::new().read(true).append(true).create_new(true).custom_flags(FILE_FLAG_DELETE_ON_CLOSE).open(path)
}

/// It moves the file's place, which a log that only appends doesn't mind.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.seek_read(bytes, offset).map(drop)
}

/// Bytes for a library that wants a path.
pub struct Lent(NamedTempFile);

impl Lent {
    pub fn new(bytes: &[u8]) -> io::Result<Lent> {
        let mut file = NamedTempFile::new()?;
        file.write_all(bytes).map(|()| Lent(file))
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().to_owned()
    }
}
