//! Writes that leave a file or folder whole or absent, whenever the process or the power stops.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use crate::error::{IoContext, Result};
use crate::sys::files::{self, sync_folder};

const PREFIX: &str = ".pplfuzz-tmp-";
const LOCK: &str = "lock";
/// Holds the old folder while a new one takes its place, on file systems that can't swap two.
const REPLACED: &str = "replaced";
/// Where locks don't work, only its age tells that a scratch folder is abandoned.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);
const ATTEMPTS: usize = 16;

/// A hidden folder beside the destination, locked for as long as its owner lives.
struct Scratch {
    /// Windows may keep a folder while a file in it is open, so there the lock is dropped first.
    #[cfg(windows)]
    _lock: File,
    folder: TempDir,
    #[cfg(not(windows))]
    _lock: File,
}

impl Scratch {
    fn new(parent: &Path) -> io::Result<Scratch> {
        for _ in 0..ATTEMPTS {
            // tempfile would add the scratch folder's name to the message, which helps nobody.
            let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(parent).map_err(|error| error.kind())?;
            // Another run's sweep may take the folder before it is locked.
            match open_lock(folder.path()) {
                Ok(lock) if lock.lock().is_err() || folder.path().join(LOCK).exists() => {
                    return Ok(Scratch { folder, _lock: lock });
                }
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Err(ErrorKind::ResourceBusy.into())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

fn open_lock(scratch: &Path) -> io::Result<File> {
    files::open_for_locking(&scratch.join(LOCK))
}

/// Makes the folder, proves that it can be written, and clears away what dead runs left in it.
pub fn prepare(folder: &Path) -> Result<()> {
    make_folder(folder).cannot("make the folder", folder)?;
    sweep(folder);
    Scratch::new(folder).map(drop).cannot("write to", folder)
}

/// Proves, before any long work, that `write_named` can write there.
pub fn prepare_for(file: &Path) -> Result<()> {
    match file.symlink_metadata() {
        _ if file.is_dir() => Err(ErrorKind::IsADirectory.into()).cannot("write", file),
        Ok(status) if !status.is_file() => Ok(()),
        _ => prepare(parent_of(file)),
    }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    let missing = folder.ancestors().take_while(|each| !each.as_os_str().is_empty() && !each.exists()).count();
    fs::create_dir_all(folder)?;
    folder.ancestors().take(missing).try_for_each(|made| sync_folder(parent_of(made)))
}

pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn sweep(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX)) {
        let Some(status) = entry.metadata().ok().filter(fs::Metadata::is_dir) else { continue };
        let Ok(lock) = open_lock(&entry.path()) else { continue };
        let abandoned = match lock.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Error(_)) => status.modified().is_ok_and(|at| at.elapsed().is_ok_and(|t| t > ABANDONED)),
        };
        if abandoned {
            // A folder that was set aside goes back, unless its successor arrived.
            for old in fs::read_dir(entry.path().join(REPLACED)).into_iter().flatten().flatten() {
                let _ = fs::rename(old.path(), folder.join(old.file_name()));
            }
            #[cfg(windows)]
            drop(lock);
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn write_synced(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut file = files::create_new(path, path.extension().is_some_and(|extension| extension == "sh"))?;
    fill(&mut file)?;
    file.sync_all()
}

/// For a path that the user named. A link, pipe or device such as /dev/stdout is written through, and not replaced.
pub fn write_named(path: &Path, content: &[u8]) -> Result<()> {
    match path.symlink_metadata() {
        Ok(status) if !status.is_file() => fs::write(path, content).cannot("write", path),
        _ => write_file(path, content),
    }
}

pub fn write_file(path: &Path, mut content: impl Read) -> Result<()> {
    write_with(path, |file| io::copy(&mut content, file).map(drop))
}

pub fn write_with(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
    let write = || {
        let scratch = Scratch::new(parent_of(path))?;
        write_synced(&scratch.path("new"), fill)?;
        fs::rename(scratch.path("new"), path)?;
        sync_folder(parent_of(path))
    };
    write().cannot("write", path)
}

/// A folder that has gone already is no error, since another run may have removed it.
pub fn remove_folder(path: &Path) -> Result<()> {
    let remove = || {
        let scratch = Scratch::new(parent_of(path))?;
        fs::rename(path, scratch.path("removed"))?;
        sync_folder(parent_of(path))
    };
    match remove() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.cannot("remove", path),
    }
}

/// A folder that nobody sees until it is whole.
pub struct NewFolder {
    scratch: Scratch,
    staged: PathBuf,
    destination: PathBuf,
}

impl NewFolder {
    pub fn new(destination: PathBuf) -> Result<NewFolder> {
        let parent = parent_of(&destination);
        let scratch = make_folder(parent).and_then(|()| Scratch::new(parent)).cannot("write to", parent)?;
        let staged = scratch.path("new");
        fs::create_dir(&staged).cannot("write to", parent)?;
        Ok(NewFolder { scratch, staged, destination })
    }

    /// Where its files lie until it is published.
    pub fn staged(&self) -> &Path {
        &self.staged
    }

    pub fn write(&self, name: &str, mut content: impl Read) -> Result<()> {
        write_synced(&self.staged.join(name), |file| io::copy(&mut content, file).map(drop))
            .cannot("write", self.destination.join(name))
    }

    /// Takes the place of any folder of the same name.
    pub fn publish(self) -> Result<PathBuf> {
        let publish = || {
            sync_folder(&self.staged)?;
            self.move_in()?;
            sync_folder(parent_of(&self.destination))
        };
        publish().cannot("write", &self.destination)?;
        Ok(self.destination)
    }

    fn move_in(&self) -> io::Result<()> {
        // Another run may add or remove the destination between any two steps.
        for _ in 0..ATTEMPTS {
            let moved = match fs::rename(&self.staged, &self.destination) {
                // Windows words a folder that is in the way as a lack of permission.
                Err(error) if is_taken(&error) || (cfg!(windows) && self.destination.is_dir()) => self.swap(),
                result => return result,
            };
            if !moved.as_ref().is_err_and(|error| is_taken(error) || error.kind() == ErrorKind::NotFound) {
                return moved;
            }
        }
        Err(ErrorKind::ResourceBusy.into())
    }

    fn swap(&self) -> io::Result<()> {
        match files::exchange(&self.staged, &self.destination) {
            Err(error) if error.kind() != ErrorKind::NotFound => self.swap_in_two_steps(),
            result => result,
        }
    }

    fn swap_in_two_steps(&self) -> io::Result<()> {
        let aside = self.scratch.path(REPLACED).join(self.destination.file_name().unwrap_or_default());
        let _ = fs::remove_dir_all(&aside);
        make_folder(parent_of(&aside))?;
        fs::rename(&self.destination, &aside)?;
        fs::rename(&self.staged, &self.destination).inspect_err(|_| drop(fs::rename(&aside, &self.destination)))
    }
}

fn is_taken(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn staged(destination: &Path, content: &str) -> NewFolder {
        let folder = NewFolder::new(destination.to_owned()).unwrap();
        folder.write("file", content.as_bytes()).unwrap();
        folder
    }

    fn count(folder: &Path) -> usize {
        fs::read_dir(folder).unwrap().count()
    }

    #[test]
    fn a_sweep_takes_what_the_dead_left_and_spares_the_living() {
        let out = tempfile::tempdir().unwrap();
        let living = staged(&out.path().join("entry"), "new");
        fs::create_dir_all(out.path().join(format!("{PREFIX}dead/new"))).unwrap();
        prepare(out.path()).unwrap();
        assert_eq!(fs::read(living.publish().unwrap().join("file")).unwrap(), b"new");
        assert_eq!(count(out.path()), 1);
    }

    #[test]
    fn a_folder_set_aside_by_a_run_that_died_comes_back() {
        let out = tempfile::tempdir().unwrap();
        let aside = out.path().join(format!("{PREFIX}dead/{REPLACED}/entry"));
        fs::create_dir_all(&aside).unwrap();
        fs::write(aside.join("file"), "old").unwrap();
        prepare(out.path()).unwrap();
        assert_eq!(fs::read(out.path().join("entry/file")).unwrap(), b"old");
    }

    #[test]
    fn a_folder_is_replaced_where_two_can_not_be_swapped() {
        let out = tempfile::tempdir().unwrap();
        let entry = staged(&out.path().join("entry"), "old").publish().unwrap();
        staged(&entry, "new").swap_in_two_steps().unwrap();
        assert_eq!((fs::read(entry.join("file")).unwrap(), count(out.path())), (b"new".to_vec(), 1));
    }

    #[test]
    fn writers_and_sweepers_can_share_one_destination() {
        let out = tempfile::tempdir().unwrap();
        let entry = out.path().join("entry");
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..10 {
                        prepare(out.path()).unwrap();
                        staged(&entry, "whole").publish().unwrap();
                    }
                });
            }
        });
        sweep(out.path());
        assert_eq!((fs::read(entry.join("file")).unwrap(), count(out.path())), (b"whole".to_vec(), 1));
    }
}
