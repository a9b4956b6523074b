//! File operations that the standard library leaves to each platform.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Links {
    Follow,
    Refuse,
}

/// For reading. It doesn't wait for a writer, as opening a named pipe otherwise would.
pub fn open_at_once(path: &Path, links: Links) -> io::Result<File> {
    let no_follow = if links == Links::Refuse { libc::O_NOFOLLOW } else { 0 };
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | no_follow).open(path)
}

/// Makes the file if it isn't there, and refuses a link.
pub fn open_for_locking(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).custom_flags(libc::O_NOFOLLOW).open(path)
}

pub fn create_new(path: &Path, is_executable: bool) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(if is_executable { 0o777 } else { 0o666 }).open(path)
}

pub fn is_executable(status: &Metadata) -> bool {
    status.mode() & 0o100 != 0
}

pub fn are_same(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some() && identity(one) == identity(other)
}

/// Swaps two files or folders in one step, where the file system can.
pub fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    Ok(renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // Some network and virtual file systems can't sync a folder.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

/// A file that a child writes to while we read it, and that goes when both have closed it.
pub fn log_in(folder: &Path) -> io::Result<File> {
    tempfile::tempfile_in(folder)
}

/// It leaves the place of the next write alone.
pub fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(bytes, offset)
}

/// Bytes for a library that wants a path. The file has no name, so that an abort leaves nothing behind.
pub struct Lent(File);

impl Lent {
    pub fn new(bytes: &[u8]) -> io::Result<Lent> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes).map(|()| Lent(file))
    }

    pub fn path(&self) -> PathBuf {
        // On macOS, whoever opens it shares our place in it.
        let _ = (&self.0).rewind();
        format!("/dev/fd/{}", self.0.as_raw_fd()).into()
    }
}
