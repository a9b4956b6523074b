//! How the adapter is compiled, and which of its optional parts a `llama.h` supports. build.rs uses this file too.

use std::collections::BTreeSet;

/// With no way to unwind through the adapter, a C++ exception from llama.cpp ends as it would in its own programs:
/// `std::terminate` prints what was thrown. Otherwise Rust would abort with words about itself.
pub const COMPILER_FLAGS: [&str; 3] =
    ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables", "-fno-optimize-sibling-calls"];

fn words(source: &str) -> impl Iterator<Item = &str> {
    source.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

/// The `HAS_word` macros of `source` whose word is in the header, outside its line comments.
pub fn supported_macros<'a>(source: &'a str, header: &str) -> BTreeSet<&'a str> {
    let code: BTreeSet<&str> = header.lines().filter_map(|line| line.split("//").next()).flat_map(words).collect();
    words(source).filter(|word| word.strip_prefix("HAS_").is_some_and(|wanted| code.contains(wanted))).collect()
}
