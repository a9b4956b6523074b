//! What a user is told about a build that can't be used. tests/conformance has the real ones.

mod common;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use common::{Outcome, Sandbox};

fn perplexity(sandbox: &Sandbox, side: &str) -> std::process::Command {
    sandbox.command(&format!("perplexity {side} -m {} -f prose.txt", sandbox.model("llama", "f32")))
}

#[track_caller]
fn assert_refused(sandbox: &Sandbox, side: &str, words: &[&str]) {
    Outcome::of(&mut perplexity(sandbox, side)).refuses(words);
}

fn with_files(files: &[(&str, &str)]) -> Sandbox {
    let sandbox = Sandbox::new();
    for (name, content) in files {
        fs::create_dir_all(sandbox.path(name).parent().unwrap()).unwrap();
        sandbox.write(name, content);
        fs::set_permissions(sandbox.path(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    sandbox
}

const PREFIX: &[(&str, &str)] = &[("prefix/lib/libllama.so", "")];

#[test]
fn what_is_no_build_is_told_from_what_would_be() {
    let sandbox = with_files(&[("checkout/CMakeLists.txt", "")]);
    assert_refused(&sandbox, "checkout", &["checkout is no llama.cpp build", "cmake --build"]);
    assert_refused(&sandbox, "prose.txt", &["prose.txt is no build", "name a folder"]);
    assert_refused(&sandbox, "./missing", &["can't open the build ./missing"]);
    assert_refused(&sandbox, "llama-missing", &["not on the PATH", "build folder"]);
}

#[test]
fn a_library_that_does_not_load_gives_the_loader_s_reason() {
    assert_refused(&with_files(PREFIX), "prefix", &["libllama.so", "too short", "llama-perplexity"]);
}

#[test]
fn an_ollama_without_libllama_is_told_what_is_missing() {
    let sandbox = with_files(&[("o/bin/ollama", ""), ("o/lib/ollama/libggml-base.so", "")]);
    for name in ["o", "o/bin/ollama", "o/lib/ollama"] {
        assert_refused(&sandbox, name, &["ggml's libraries, but neither libllama", "ollama"]);
    }
}

#[test]
fn a_library_left_from_before_a_static_build_is_not_used() {
    let sandbox = with_files(&[("b/bin/libllama.so", ""), ("b/CMakeCache.txt", "BUILD_SHARED_LIBS:BOOL=OFF\n")]);
    assert_refused(&sandbox, "b", &["BUILD_SHARED_LIBS off"]);
}

#[test]
fn the_tool_engine_needs_a_llama_perplexity_that_runs() {
    assert_refused(&with_files(PREFIX), "prefix --engine tool", &["has no llama-perplexity", "drop --engine"]);
    let broken = with_files(&[("b/llama-perplexity", "#!/bin/sh\necho libcuda.so is missing >&2\nexit 127")]);
    assert_refused(&broken, "b", &["libcuda.so is missing", "Rebuild it"]);
    let impostor = with_files(&[("b/llama-perplexity", "#!/bin/sh\necho usage")]);
    assert_refused(&impostor, "b", &["--help lists no -c", "another build"]);
}

#[test]
#[cfg(feature = "builtin")]
fn an_unknown_device_is_told_from_those_that_exist() {
    let sandbox = Sandbox::new();
    assert_refused(&sandbox, "-dev HRX0", &["no device HRX0", "-dev takes", "none"]);
    assert_refused(&sandbox, "-ot exps=HRX0", &["no device HRX0", "CPU"]);
}
