//! The output folder of `fuzz` and `shrink`.

use std::path::{Path, PathBuf};

use super::discover::{UNCONFIRMED, children};
use super::load::Stored;
use super::record::{FINDING_FILE, is_plain_name};
use super::save::Unsaved;
use super::zipped::{self, MAX_ZIP_BYTES, ZIP_FILE};
use super::{atomic, note_once};
use crate::case::Model;
use crate::error::{IoContext, Result, bad_input};
use crate::result::Finding;
use crate::target::Setup;

/// The oldest make way for the newest.
const MAX_UNCONFIRMED: usize = 50;

/// Several runs may share one.
#[derive(Clone, Debug)]
pub struct Findings {
    folder: PathBuf,
}

impl Findings {
    pub fn open(folder: &Path) -> Result<Findings> {
        atomic::prepare(folder)?;
        atomic::sweep(&folder.join(UNCONFIRMED));
        // A path that starts with a dash would be read as a flag in the commands that we print.
        let start = if folder.as_os_str().as_encoded_bytes().starts_with(b"-") { "." } else { "" };
        Ok(Findings { folder: Path::new(start).join(folder) })
    }

    /// The [outline](Stored::outline) of each finding that is there now, whichever run saved it, in the order of their names.
    pub fn outlines(&self) -> Vec<(PathBuf, Finding)> {
        let read = |path: PathBuf| match Stored::open(&path).and_then(|mut stored| stored.outline()) {
            Ok(outline) => Some((path, outline)),
            // Another run has just put a smaller finding in its place.
            Err(_) if !path.exists() => None,
            Err(error) => {
                note_once(format!("passed over: {error}"));
                None
            }
        };
        children(&self.folder).into_iter().filter_map(read).collect()
    }

    /// Replaces an earlier save of the same case. `extra` holds the reports, by file name.
    pub fn save(&self, finding: &Finding, setup: &Setup, extra: &[(String, Vec<u8>)]) -> Result<PathBuf> {
        let unsaved = Unsaved::of_finding(finding, setup)?;
        let folder = unsaved.stage(&self.folder, setup)?;
        for (name, content) in extra {
            folder.write(plain(name)?, &content[..])?;
        }
        let texts = unsaved.files.texts.iter().map(|(name, _)| name.as_str());
        let (generated, twins): (Vec<_>, Vec<_>) =
            unsaved.files.models.iter().partition(|(_, model)| matches!(model, Model::Generated(_)));
        let mut names: Vec<&str> = [FINDING_FILE].into_iter().chain(texts).collect();
        names.extend(extra.iter().map(|(name, _)| name.as_str()));
        names.extend(twins.iter().chain(&generated).map(|(name, _)| name.as_str()));
        let (zip, left_out) =
            zipped::pack(folder.staged(), &names, MAX_ZIP_BYTES).cannot("make a zip in", &self.folder)?;
        folder.write(ZIP_FILE, &zip[..])?;
        let path = folder.publish()?;
        if !left_out.is_empty() {
            note_once(format!("to stay under 25 MB, {ZIP_FILE} leaves out {}", left_out.join(", ")));
        }
        Ok(path)
    }

    /// Keeps a case that showed a fault once and never again.
    pub fn save_unconfirmed(&self, finding: &Finding, setup: &Setup) -> Result<PathBuf> {
        let parent = self.folder.join(UNCONFIRMED);
        let path = Unsaved::of_finding(finding, setup)?.without_generated_models().stage(&parent, setup)?.publish()?;
        let mut others = children(&parent);
        others.retain(|other| *other != path);
        others.sort_by_cached_key(|other| other.metadata().and_then(|status| status.modified()).ok());
        others.iter().rev().skip(MAX_UNCONFIRMED - 1).try_for_each(|old| atomic::remove_folder(old))?;
        Ok(path)
    }

    /// Removes a finding of this folder, and refuses anything else.
    pub fn remove(&self, path: &Path) -> Result<()> {
        let inside = path.canonicalize().ok().zip(self.folder.canonicalize().ok());
        match inside {
            None => Ok(()),
            Some((path, folder)) if path != folder && path.starts_with(&folder) => atomic::remove_folder(&path),
            Some(_) => bad_input!("{} is not a finding in {}", path.display(), self.folder.display()),
        }
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.folder.join(plain(name)?);
        atomic::write_file(&path, content.as_ref()).map(|()| path)
    }
}

fn plain(name: &str) -> Result<&str> {
    if !is_plain_name(name) {
        bad_input!("{name:?} is not a plain file name");
    }
    Ok(name)
}
