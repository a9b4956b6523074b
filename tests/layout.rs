//! Each module of src/ uses only those above it in docs/development.md's table, and only `sys` knows the platform.

mod common;

use std::collections::BTreeSet;

use common::repository;
use regex::Regex;

/// The modules in the order of the table.
fn layers() -> Vec<String> {
    let page = std::fs::read_to_string(repository().join("docs/development.md")).unwrap();
    let table = page.split_once("| Module |").unwrap().1.split("\n\n").next().unwrap();
    Regex::new(r"(?m)^\| `(\w+)` \|").unwrap().captures_iter(table).map(|row| row[1].to_owned()).collect()
}

/// Each source file: its module, its path from src/, and its code without comments.
fn sources() -> Vec<(String, String, String)> {
    let comment = Regex::new(r"(?m)^\s*//.*").unwrap();
    let files = common::samples::files_in(&repository().join("src")).into_iter();
    let files = files.filter(|(path, _)| path.ends_with(".rs") && !["lib.rs", "main.rs"].contains(&path.as_str()));
    let source = |(path, code): (String, Vec<u8>)| {
        let code = comment.replace_all(&String::from_utf8(code).unwrap(), "").into_owned();
        (path.split(['/', '.']).next().unwrap().to_owned(), path, code)
    };
    files.map(source).collect()
}

/// The modules below `module` that the code names, in a path from the crate's root or in a list of imports from it.
fn uses_below(layers: &[String], module: &str, code: &str) -> BTreeSet<String> {
    let paths = Regex::new(r"\b(?:crate|(?:super::)*super)::(\w+|\{[^;]*)").unwrap();
    let first_words = Regex::new(r"(?:^|[{,])\s*(\w+)").unwrap();
    let is_own_part = |word: &str| repository().join(format!("src/{module}/{word}.rs")).exists();
    let mut named = BTreeSet::new();
    for path in paths.captures_iter(code) {
        let words = first_words.captures_iter(&path[1]).map(|word| word[1].to_owned());
        named.extend(words.filter(|word| path[0].starts_with("crate") || !is_own_part(word)));
    }
    layers.iter().skip_while(|layer| *layer != module).skip(1).filter(|layer| named.contains(*layer)).cloned().collect()
}

#[test]
fn no_module_uses_one_below_it() {
    let (layers, sources) = (layers(), sources());
    assert_eq!(BTreeSet::from_iter(&layers), sources.iter().map(|(module, ..)| module).collect());
    for (module, path, code) in &sources {
        assert_eq!(uses_below(&layers, module, code), BTreeSet::new(), "src/{path}");
    }
}

#[test]
fn only_sys_knows_the_platform() {
    let platform = Regex::new(r"std::os::|libc::|rustix::|target_os|/proc/|/dev/").unwrap();
    for (_, path, code) in sources().iter().filter(|(module, ..)| module != "sys") {
        assert_eq!(platform.find(code).map(|found| found.as_str()), None, "src/{path}");
    }
}

#[test]
fn a_use_of_a_lower_module_is_seen_however_it_is_written() {
    for code in ["use crate::search::Search;", "use crate::{\n model,\n search::fuzz};", "super::super::search::fuzz()"]
    {
        assert_eq!(uses_below(&layers(), "case", code), ["search".to_owned()].into(), "{code}");
    }
}
