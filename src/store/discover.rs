//! Finds the entries under a folder, without opening them.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::note_once;
use super::record::{CASE_FILE, FINDING_FILE, NAME_DIGITS};
use crate::error::{Error, IoContext, Result, bad_input};

pub const UNCONFIRMED: &str = "unconfirmed";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A finding or a pool case: its folder, its record or its zip.
    Stored(PathBuf),
    /// A `.txt` file that belongs to neither.
    Text(PathBuf),
}

/// A folder that is named like an entry counts even without its record, so that the loss is reported.
fn is_entry_folder(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let named_like_one = name.rsplit_once('-').is_some_and(|(kind, hash)| {
        let is_kind = kind == "case" || serde_json::from_value::<crate::result::Verdict>(kind.into()).is_ok();
        is_kind && hash.len() == NAME_DIGITS && hash.bytes().all(|digit| digit.is_ascii_hexdigit())
    });
    named_like_one || [FINDING_FILE, CASE_FILE].iter().any(|record| path.join(record).symlink_metadata().is_ok())
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".") || name == "__MACOSX")
}

/// The entry folders directly in `folder`, in the order of their names.
pub(super) fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path());
    let mut children: Vec<_> = folders.filter(|path| !is_hidden(path) && is_entry_folder(path)).collect();
    children.sort();
    children
}

/// `root` itself where it is one entry. Links, hidden files and `unconfirmed/` count only when they are the root.
pub fn discover(root: &Path) -> Result<Vec<Entry>> {
    if !root.metadata().cannot("read", root)?.is_dir() || is_entry_folder(root) {
        let is_text = root.is_file() && has_extension(root, "txt");
        return Ok(vec![if is_text { Entry::Text(root.to_owned()) } else { Entry::Stored(root.to_owned()) }]);
    }
    let mut entries = Vec::new();
    let wanted = |item: &walkdir::DirEntry| !is_hidden(item.path()) && item.file_name() != UNCONFIRMED;
    let mut walk = WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter().filter_entry(wanted);
    while let Some(item) = walk.next() {
        let item = match item {
            Ok(item) => item,
            // Another run has just removed it.
            Err(error) if error.path().is_some_and(|path| !path.exists()) => continue,
            Err(error) => {
                let path = error.path().unwrap_or(root).to_owned();
                let source = error.into_io_error().unwrap_or(std::io::ErrorKind::Other.into());
                return Err(Error::Io { action: "read", path, source });
            }
        };
        let (kind, path) = (item.file_type(), item.into_path());
        if kind.is_symlink() {
            note_once(format!("passed over: {} is a symbolic link; name it to have it read", path.display()));
        } else if kind.is_dir() && is_entry_folder(&path) {
            entries.push(Entry::Stored(path));
            walk.skip_current_dir();
        } else if kind.is_file() && has_extension(&path, "zip") {
            entries.push(Entry::Stored(path));
        } else if kind.is_file() && has_extension(&path, "txt") {
            entries.push(Entry::Text(path));
        }
    }
    Ok(entries)
}

/// The findings and pool cases under `root`.
pub fn stored_under(root: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in discover(root)? {
        match entry {
            Entry::Stored(path) => paths.push(path),
            Entry::Text(path) if path == root => {
                bad_input!("{} is a text; name a finding's folder, its {FINDING_FILE} or its zip", root.display())
            }
            Entry::Text(_) => {}
        }
    }
    Ok(paths)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}
