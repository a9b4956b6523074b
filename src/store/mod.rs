//! Findings and corpora on disk: versioned, written atomically, and read as if a stranger had made them.
//!
//! docs/formats.md describes the files.

mod atomic;
mod corpus;
mod cover;
mod digest;
mod discover;
mod findings;
mod home;
mod load;
mod names;
mod record;
mod save;
#[cfg(test)]
mod signature_tests;
mod source;
#[cfg(test)]
mod tests;
mod twins;
mod zipped;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

pub use atomic::{prepare_for, write_named, write_with};
pub use corpus::{Cases, Corpus};
pub use cover::{Coverage, Fault, GIVEN_CASE, cover};
pub use discover::{Entry, discover, stored_under};
pub use findings::Findings;
pub use home::{around_home, without_home};
pub use load::{LoadOptions, Stored, load};
pub use names::{BIG_ENDIAN_PREFIX, FileNames, RunFiles, file_names};
pub use zipped::ZIP_FILE;

use crate::sys::terminal::note;

/// Text from a file, with nothing left in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Folders are read again and again, and what is wrong with them is worth saying once.
fn note_once(message: String) {
    static SAID: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    if SAID.lock().unwrap_or_else(PoisonError::into_inner).insert(crate::case::fingerprint(&message)) {
        note!("{}", printable(&message));
    }
}
