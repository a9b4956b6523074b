//! What scripts/port-tests has compiled, fetched and unpacked. A missing piece fails the test.

use std::path::PathBuf;

use serde_json::Value;

use crate::common::{Sandbox, repository};

pub fn cached(name: &str) -> String {
    let cache = std::env::var_os("PPLFUZZ_TEST_CACHE").expect("run these tests with scripts/port-tests");
    let path = PathBuf::from(cache).join(name);
    assert!(path.exists(), "{} is missing; scripts/port-tests makes it", path.display());
    path.display().to_string()
}

pub fn port(name: &str) -> String {
    cached(&format!("ports/{name}"))
}

/// The folder that the release archive for a target unpacks into.
pub fn release(target: &str) -> String {
    port(&format!("releases/pplfuzz-{target}"))
}

/// Runs a search that knows llama.cpp's listed bugs, and that must compare so many cases and find nothing else.
#[track_caller]
pub fn assert_healthy(sandbox: &Sandbox, options: &str, least: u64) -> Value {
    let known = repository().join("corpora/regressions");
    let runs = least + least / 10;
    let result = sandbox.run(&format!("fuzz {options} --runs {runs} --seed 1 --known {} --json", known.display()));
    let result = result.exits(0).json();
    let verdicts = result["coverage"]["verdicts"].as_object().unwrap();
    let compared: u64 = ["identical", "rounding"].iter().filter_map(|it| verdicts.get(*it)?.as_u64()).sum();
    println!("{options}: {}", result["coverage"]["verdicts"]);
    assert!(compared >= least, "{result}");
    result
}
