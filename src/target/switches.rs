//! The environment variables that a build reads, as far as the strings in its code tell.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::case::{Kind, Knob};
use crate::result::Device;

/// A finding is made to be published, so it holds no value that could be a path or a secret.
const MOST_VALUE_BYTES: usize = 16;
const SECRET_WORDS: [&str; 4] = ["KEY", "TOKEN", "SECRET", "PASS"];

/// Every C string in these files that is named like a switch. Some are only the names of constants.
pub(super) fn names_in(files: impl IntoIterator<Item = PathBuf>) -> BTreeSet<String> {
    static NAME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?-u)(GGML|LLAMA)_[A-Z0-9_]{1,60}\x00").expect("a valid pattern"));
    let mut names = BTreeSet::new();
    for mut file in files.into_iter().flat_map(std::fs::File::open) {
        // Blocks overlap, so that a name across two is seen too.
        let mut block = Vec::new();
        while file.by_ref().take(1 << 20).read_to_end(&mut block).is_ok_and(|read| read > 0) {
            names.extend(
                NAME.find_iter(&block)
                    .map(|name| String::from_utf8_lossy(&name.as_bytes()[..name.len() - 1]).into_owned()),
            );
            block.drain(..block.len().saturating_sub(80));
        }
    }
    names
}

/// The switches of the knob table whose backend is present, and whose name is among these.
pub(super) fn knobs(devices: &[Device], names: &BTreeSet<String>) -> Vec<Knob> {
    let has_backend = |wanted: &str| {
        // The HIP and MUSA backends are the CUDA one, compiled differently.
        let is = |name: &str| name == wanted || matches!((wanted, name), ("CUDA", "ROCm" | "MUSA") | ("Metal", "MTL"));
        wanted == "CPU" || devices.iter().any(|device| is(&device.backend))
    };
    let is_read = |knob: &Knob| {
        matches!(knob.spec().kind, Kind::Switch { backend } if has_backend(backend)) && names.contains(knob.spelling())
    };
    Knob::ALL.iter().copied().filter(is_read).collect()
}

/// Those of the names that our own environment sets, and that its workers therefore got.
pub(super) fn inherited(names: &BTreeSet<String>) -> BTreeMap<String, String> {
    let is_shown =
        |name: &&String| !name.starts_with("LLAMA_ARG_") && !SECRET_WORDS.iter().any(|word| name.contains(word));
    let is_plain = |value: &String| {
        value.len() <= MOST_VALUE_BYTES && value.chars().all(|c| c.is_ascii_alphanumeric() || c == ',')
    };
    let with_value = |name: &String| {
        let value = std::env::var_os(name)?.into_string().ok().filter(is_plain);
        Some((name.clone(), value.unwrap_or("...".into())))
    };
    names.iter().filter(is_shown).filter_map(with_value).collect()
}
