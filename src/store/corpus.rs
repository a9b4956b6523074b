//! A corpus: regression entries, a pool of cases that campaigns kept, and any texts that people put beside them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use super::discover::{Entry, children, discover};
use super::load::{LoadOptions, Stored};
use super::record::Record;
use super::save::Unsaved;
use super::source::read_file;
use super::{atomic, digest, note_once};
use crate::case::limits::MAX_TEXT_BYTES;
use crate::case::{Case, Text};
use crate::error::Result;
use crate::result::Finding;
use crate::sys::interrupt;
use crate::target::Setup;

const POOL: &str = "pool";
const POOL_BOUND: Size = Size { cases: 4096, bytes: 256 << 20 };
/// Other runs add to the pool too, so it is measured again after this many attempts.
const ADDS_BETWEEN_MEASURES: u32 = 256;

#[derive(Clone, Copy, Debug, Default)]
struct Size {
    cases: u64,
    bytes: u64,
}

#[derive(Debug, Default)]
pub struct Cases {
    pub regressions: Vec<Case>,
    pub pool: Vec<Case>,
}

/// Several runs may share one.
#[derive(Debug)]
pub struct Corpus {
    folder: PathBuf,
    bound: Size,
    /// The pool's size, and the attempts to add to it so far.
    pool: Mutex<(Size, u32)>,
}

impl Corpus {
    pub fn open(folder: &Path) -> Result<Corpus> {
        atomic::prepare(folder)?;
        atomic::sweep(&folder.join(POOL));
        Ok(Corpus { folder: folder.to_owned(), bound: POOL_BOUND, pool: Mutex::default() })
    }

    /// The case of every entry that can be used here. Any other gets a note.
    pub fn cases(&self, setup: &Setup) -> Result<Cases> {
        let (mut cases, mut unusable) = (Cases::default(), Vec::new());
        for entry in discover(&self.folder)? {
            let Entry::Stored(path) = entry else { continue };
            interrupt::check()?;
            match Stored::open(&path).and_then(|mut it| Ok((it.is_finding(), it.case(&LoadOptions::default(), setup)?)))
            {
                Ok((true, case)) => cases.regressions.push(case),
                Ok((false, case)) => cases.pool.push(case),
                Err(error) => unusable.extend(path.exists().then_some(error)),
            }
        }
        match &unusable[..] {
            [] => {}
            [only] => note_once(format!("passed over: {only}")),
            [first, ..] => {
                note_once(format!("passed over {} entries of the corpus; the first: {first}", unusable.len()))
            }
        }
        Ok(cases)
    }

    /// The `.txt` files that belong to no entry, as `-f` would read them.
    pub fn texts(&self) -> Result<Vec<Text>> {
        let mut texts = Vec::new();
        for entry in discover(&self.folder)? {
            let Entry::Text(path) = entry else { continue };
            match read_file(&path, MAX_TEXT_BYTES as u64) {
                Ok(bytes) => texts.push(Text::from_file_bytes(&bytes)),
                Err(error) => note_once(format!("passed over: {error}")),
            }
        }
        texts.retain(|text| !text.is_empty());
        Ok(texts)
    }

    /// Adds a case to the pool, unless it is there already or the pool is full.
    pub fn add(&self, case: &Case, setup: &Setup) -> Result<bool> {
        // A pool case is worth trying on any build.
        let unsaved = Unsaved::of_case(&case.edited(|run| run.side.build = None), setup)?.without_generated_models();
        self.insert(&unsaved.record, |parent| unsaved.stage(parent, setup)).map(|path| path.is_some())
    }

    /// Adds a regression entry, and returns its folder unless it was there already.
    pub fn add_finding(&self, finding: &Finding, setup: &Setup) -> Result<Option<PathBuf>> {
        let unsaved = Unsaved::of_finding(finding, setup)?.without_generated_models();
        self.insert(&unsaved.record, |parent| unsaved.stage(parent, setup))
    }

    /// Copies a finding or a pool case, and returns its new folder unless it was there already.
    pub fn add_stored(&self, stored: &mut Stored) -> Result<Option<PathBuf>> {
        self.insert(&stored.record.clone(), |parent| stored.stage_copy(parent))
    }

    /// Copies each text that the corpus doesn't have under any name, and says of each where it went.
    pub fn add_texts(&self, paths: &[PathBuf]) -> Result<Vec<Result<Option<PathBuf>>>> {
        let mut present: HashSet<Text> = self.texts()?.into_iter().chain([Text::default()]).collect();
        let add = |path: &PathBuf| {
            let bytes = read_file(path, MAX_TEXT_BYTES as u64)?;
            if !present.insert(Text::from_file_bytes(&bytes)) {
                return Ok(None);
            }
            let copy = self.folder.join(format!("text-{:.12}.txt", digest::of_bytes(&bytes)));
            atomic::write_file(&copy, &bytes[..]).map(|()| Some(copy))
        };
        Ok(paths.iter().map(add).collect())
    }

    /// Takes an entry's folder or zip out of the corpus.
    pub fn remove(&self, entry: &Path) -> Result<()> {
        atomic::remove_folder(entry)
    }

    fn insert(
        &self,
        record: &Record,
        stage: impl FnOnce(&Path) -> Result<atomic::NewFolder>,
    ) -> Result<Option<PathBuf>> {
        let is_pooled = matches!(record, Record::Pool(_));
        let parent = if is_pooled { self.folder.join(POOL) } else { self.folder.clone() };
        if parent.join(record.folder_name()).exists() || (is_pooled && self.is_full()) {
            return Ok(None);
        }
        let path = stage(&parent)?.publish()?;
        if is_pooled {
            let size = &mut self.pool.lock().unwrap_or_else(PoisonError::into_inner).0;
            *size = Size { cases: size.cases + 1, bytes: size.bytes + bytes_in(&path) };
        }
        Ok(Some(path))
    }

    fn is_full(&self) -> bool {
        let (size, attempts) = &mut *self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        if attempts.is_multiple_of(ADDS_BETWEEN_MEASURES) {
            let cases = children(&self.folder.join(POOL));
            *size = Size { cases: cases.len() as u64, bytes: cases.iter().map(|case| bytes_in(case)).sum() };
        }
        *attempts = attempts.wrapping_add(1);
        let full = size.cases >= self.bound.cases || size.bytes >= self.bound.bytes;
        if full {
            note_once(format!("the pool of {} is full; `pplfuzz corpus min` makes room", self.folder.display()));
        }
        full
    }
}

fn bytes_in(folder: &Path) -> u64 {
    let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|status| status.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::super::tests::{Bench, case};
    use super::*;

    #[test]
    fn the_pool_stops_at_either_bound_whichever_run_filled_it() {
        for (bound, room) in [(Size { cases: 3, ..POOL_BOUND }, 3), (Size { bytes: 1, ..POOL_BOUND }, 1)] {
            let bench = Bench::new();
            let open = || Corpus { bound, ..Corpus::open(&bench.path("corpus")).unwrap() };
            let add = |corpus: &Corpus, text| corpus.add(&case(text), &bench.setup).unwrap();
            let first = open();
            assert_eq!(["a", "b", "c", "d"].into_iter().filter(|text| add(&first, text)).count(), room);
            assert!(!add(&open(), "e"));
        }
    }
}
