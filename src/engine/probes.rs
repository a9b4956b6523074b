//! Finds out which optional parts of the adapter a `llama.h` supports. build.rs uses this file too.

use std::collections::BTreeSet;

fn words(source: &str) -> impl Iterator<Item = &str> {
    source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

/// The `HAS_word` macros of `source` whose word is in the header, outside its line comments.
pub fn supported_macros<'a>(source: &'a str, header: &str) -> BTreeSet<&'a str> {
    let code: BTreeSet<&str> = header.lines().filter_map(|line| line.split("//").next()).flat_map(words).collect();
    words(source).filter(|word| word.strip_prefix("HAS_").is_some_and(|wanted| code.contains(wanted))).collect()
}
