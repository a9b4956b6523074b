//! What scripts/fetch has downloaded. A missing piece fails the test.

use std::path::PathBuf;
use std::process::Command;

use crate::common::{Outcome, Sandbox, repository};

pub fn fetched(name: &str) -> String {
    let cache = std::env::var_os("PPLFUZZ_TEST_CACHE").expect("run these tests with scripts/conformance");
    let path = PathBuf::from(cache).join(name);
    assert!(path.exists(), "{} is missing; scripts/fetch gets it", path.display());
    path.display().to_string()
}

/// The prefix of a conda-forge build.
pub fn build(number: u32) -> String {
    fetched(&format!("builds/{number}"))
}

/// `weights` is f16, q8_0 or q4_k_m.
pub fn smollm2(weights: &str) -> String {
    fetched(&format!("models/smollm2-{weights}.gguf"))
}

/// The option that makes llama.cpp's own bugs `known`.
pub fn listed_bugs() -> String {
    format!("--known {}", repository().join("corpora/regressions").display())
}

/// Build 9222 behind a libllama with one fault of tests/planted in it.
pub fn planted(sandbox: &Sandbox, fault: &str) -> String {
    let prefix = sandbox.path(&format!("planted-{fault}"));
    Outcome::of(Command::new(repository().join("tests/planted/build")).args([&build(9222), fault]).arg(&prefix))
        .exits(0);
    prefix.display().to_string()
}
