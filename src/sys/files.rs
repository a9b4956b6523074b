//! File operations that the standard library leaves to each platform.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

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

/// A path by which this process can open the file again, even one without a name.
pub fn path_of(file: &File) -> std::path::PathBuf {
    format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)).into()
}
