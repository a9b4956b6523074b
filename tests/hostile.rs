//! Findings come from strangers. None of these files may run code, reach outside its folder or exhaust the machine.

#![cfg(feature = "builtin")]

mod common;

use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use common::Sandbox;
use common::samples::{sample, zipped_finding};
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;

/// Every command that reads a finding must refuse it, and the corpus must stay empty.
#[track_caller]
fn refused(sandbox: &Sandbox, path: &str, words: &[&str]) {
    for command in ["replay", "corpus add corpus", "corpus merge corpus"] {
        sandbox.run(&format!("{command} {path}")).refuses(words);
    }
    assert_eq!(std::fs::read_dir(sandbox.path("corpus")).unwrap().count(), 0);
}

#[track_caller]
fn run_refused(edit: impl Fn(&mut Value), words: &[&str]) {
    let sandbox = Sandbox::new();
    sandbox.edited_runs("finding", edit);
    refused(&sandbox, "finding", words);
}

#[track_caller]
fn zip_refused(zip: Vec<u8>, words: &[&str]) {
    let sandbox = Sandbox::new();
    sandbox.write("finding.zip", zip);
    refused(&sandbox, "finding.zip", words);
}

/// Makes the zip's directory state another size for a file than it has.
fn with_stated_size(mut zip: Vec<u8>, name: &str, size: u32) -> Vec<u8> {
    // In the directory, which comes last, an entry's size lies 22 bytes before its name.
    let at = zip.windows(name.len()).rposition(|window| window == name.as_bytes()).unwrap() - 22;
    zip[at..at + 4].copy_from_slice(&size.to_le_bytes());
    zip
}

#[test]
fn a_zip_that_would_unpack_outside_its_folder_is_refused() {
    for name in ["../escaped", "/escaped", "a/../../escaped", "..\\escaped", "C:\\escaped"] {
        let zip = zipped_finding("", |zip| zip.start_file(name, SimpleFileOptions::default()).unwrap());
        zip_refused(zip, &["escaped", "outside"]);
    }
    zip_refused(zipped_finding("../", |_| {}), &["outside"]);
    let link =
        zipped_finding("", |zip| zip.add_symlink("model.gguf", "../elsewhere", SimpleFileOptions::default()).unwrap());
    zip_refused(link, &["symbolic link"]);
}

#[test]
fn a_zip_bomb_is_refused_whether_or_not_it_admits_its_size() {
    let plain = || zipped_finding("", |_| {});
    zip_refused(with_stated_size(plain(), "data.txt", 3 << 30), &["limit of 1 GiB"]);
    zip_refused(with_stated_size(plain(), "data.txt", 65 << 20), &["data.txt", "limit of 64 MiB"]);
    zip_refused(with_stated_size(plain(), "finding.json", 10), &["finding.json", "10 bytes"]);
    let many = zipped_finding("", |zip| {
        let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        (0..3000).for_each(|number| zip.start_file(number.to_string(), options).unwrap());
    });
    zip_refused(many, &["files", "limit"]);
}

#[test]
fn a_zip_that_is_cut_off_or_holds_several_findings_says_so() {
    let zip = std::fs::read(sample("finding.zip")).unwrap();
    zip_refused(zip[..zip.len() / 2].to_vec(), &["cut-off zip"]);
    let two = zipped_finding("", |zip| {
        zip.start_file("other/finding.json", SimpleFileOptions::default()).unwrap();
        zip.write_all(b"{}").unwrap();
    });
    zip_refused(two, &["2 findings"]);
}

#[test]
fn files_past_their_limits_are_refused_unread() {
    let sandbox = Sandbox::new();
    let grow =
        |name: &str| std::fs::File::options().write(true).open(sandbox.path(name)).unwrap().set_len(1 << 33).unwrap();
    for name in ["data.txt", "finding.json"] {
        sandbox.copy_sample("finding", "finding");
        grow(&format!("finding/{name}"));
        refused(&sandbox, "finding", &[name, "limit of 64 MiB"]);
    }
    sandbox.write("finding.zip", "PK");
    grow("finding.zip");
    refused(&sandbox, "finding.zip", &["limit of 256 MiB"]);
}

#[test]
fn a_link_or_a_pipe_in_a_finding_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("finding", "finding");
    let text = sandbox.path("finding/data.txt");
    std::fs::rename(&text, sandbox.path("private.txt")).unwrap();
    symlink("../private.txt", &text).unwrap();
    refused(&sandbox, "finding", &["data.txt", "symbolic link"]);
    std::fs::remove_file(&text).unwrap();
    assert!(Command::new("mkfifo").arg(&text).status().unwrap().success());
    refused(&sandbox, "finding", &["data.txt", "not a regular file"]);

    sandbox.edited_runs("piped", |run| run["model"] = json!({ "file": { "path": text, "bytes": 0, "sha256": "0" } }));
    sandbox.run("replay piped").refuses(&["-m"]);
}

#[test]
fn a_file_name_that_leaves_the_folder_is_refused() {
    for name in ["../prose.txt", "/prose.txt", "a/b.txt", "..\\prose.txt", "", ".hidden.txt", "repro.sh"] {
        run_refused(|run| run["text"]["file"] = json!(name), &["same folder"]);
    }
    let twin = json!({ "twin": { "file": "../model.gguf", "sha256": "0".repeat(64) } });
    run_refused(|run| run["model"] = twin.clone(), &["same folder"]);
    // A twin's hash names its copy in the cache.
    run_refused(|run| run["model"] = json!({ "twin": { "file": "model.gguf", "sha256": "../x" } }), &["64 hex digits"]);
}

/// Returns the path of a library that makes the file `loaded` when any process loads it.
fn telltale_library(sandbox: &Sandbox) -> String {
    let marker = sandbox.path("loaded");
    let source = format!(
        "#include <stdio.h>\n__attribute__((constructor)) static void tell(void) {{ fopen({marker:?}, \"w\"); }}"
    );
    sandbox.write("telltale.c", source);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "telltale.c", "-o", "telltale.so"]).current_dir(sandbox.path(""));
    assert!(compiler.status().unwrap().success());
    sandbox.path("telltale.so").to_str().unwrap().to_owned()
}

#[test]
fn a_variable_is_set_only_when_the_command_line_allows_it() {
    let sandbox = Sandbox::new();
    let library = telltale_library(&sandbox);
    let preload = if cfg!(target_os = "macos") { "DYLD_INSERT_LIBRARIES" } else { "LD_PRELOAD" };
    sandbox.edited_runs("finding", |run| {
        run["side"]["variables"] = json!({ preload: library, "GGML_BACKEND_PATH": library })
    });
    let notes = sandbox.run("replay finding --allow-env SOME_OTHER").exits(1).stderr;
    assert!(notes.contains(&format!("--allow-env {preload}")) && notes.contains("--allow-env GGML_BACKEND_PATH"));
    sandbox.run("corpus add finding-corpus finding").exits(0);
    sandbox.run("fuzz --corpus finding-corpus --runs 20 --seed 1 --jobs 1 --a '-t 1' --b '-t 1'").exits(0);
    assert!(!sandbox.path("loaded").exists());
    sandbox.run(&format!("replay finding --allow-env {preload}")).exits(1);
    assert!(sandbox.path("loaded").exists());
}

#[test]
fn a_variable_can_not_pass_for_a_knob() {
    for name in ["LD_PRELOAD", "GGML_BACKEND_PATH"] {
        run_refused(|run| run["side"]["knobs"][name] = json!("1"), &["unknown knob", name]);
    }
    run_refused(|run| run["side"]["knobs"]["GGML_CUDA_DEVICES"] = json!("./x.so"), &["letters, digits and commas"]);
    run_refused(|run| run["side"]["variables"] = json!({ "A=B": "c" }), &["not a variable"]);
}

#[test]
fn a_build_that_a_file_names_is_never_run() {
    let sandbox = Sandbox::new();
    let program = sandbox.path("llama-perplexity");
    sandbox.write("llama-perplexity", format!("#!/bin/sh\ntouch {:?}\n", sandbox.path("ran")));
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();

    sandbox.edited_runs("label", |run| run["side"]["build"] = json!(program));
    sandbox.run("replay label").exits(1);
    sandbox.edited_finding("one", |record| {
        (0..2).for_each(|side| record["builds"][side]["name"] = json!("./llama-perplexity"))
    });
    sandbox.run("replay one").refuses(&["pplfuzz replay one --build ./llama-perplexity"]);
    sandbox.run("shrink one").refuses(&["--build ./llama-perplexity"]);
    sandbox.run("replay one --build builtin").exits(1);
    assert!(!sandbox.path("ran").exists());
    sandbox.run("replay one --build ./llama-perplexity");
    assert!(sandbox.path("ran").exists());
}

#[test]
fn a_flag_outside_the_knob_table_is_never_passed_on() {
    let sandbox = Sandbox::new();
    sandbox.edited_runs("finding", |run| run["side"]["unknown_flags"] = json!(["--log-file", "written"]));
    // The built-in llama.cpp would skip a case that still had the flag, as it does when the user gives it.
    assert!(sandbox.run("replay finding").exits(1).stderr.contains("--log-file written"));
    assert!(sandbox.run("replay finding --flags-a '--log-file written'").exits(125).stdout.contains("unknown flag"));
}

#[test]
fn a_case_past_the_limits_is_refused() {
    run_refused(|run| run["side"]["knobs"]["threads"] = json!("100000"), &["-t", "512"]);
    run_refused(|run| run["side"]["knobs"]["ctx-size"] = json!("2000000000"), &["-c", "1048576"]);
    run_refused(|run| run["route"] = json!({ "pieces": { "sizes": [0] } }), &["route"]);
    run_refused(|run| run["route"] = json!({ "redo": { "at": 1, "count": u32::MAX } }), &["route"]);
    run_refused(|run| run["prelude"] = json!(vec![run.clone(); 65]), &["65 runs", "limit"]);
    run_refused(|run| (0..2).for_each(|_| run["prelude"] = json!([run.clone()])), &["prelude of its own"]);
    run_refused(
        |run| run["model"]["generated"]["recipe"]["shape"]["layers"] = json!(1_000_000),
        &["layers is 1000000"],
    );
    run_refused(|run| run["model"]["generated"]["sha256"] = Value::Null, &["no sha256"]);
}

#[test]
fn a_deeply_nested_record_is_refused_without_overflowing_the_stack() {
    let sandbox = Sandbox::new();
    sandbox.edited_runs("finding", |run| run["prelude"] = json!("NESTED"));
    let nested = format!("{}[]{}", r#"[{"prelude":"#.repeat(100_000), "}]".repeat(100_000));
    let record = std::fs::read_to_string(sandbox.path("finding/finding.json")).unwrap();
    sandbox.write("finding/finding.json", record.replace("\"NESTED\"", &nested));
    refused(&sandbox, "finding", &["recursion limit"]);
}

#[test]
fn a_file_can_not_send_control_codes_to_the_terminal() {
    let sandbox = Sandbox::new();
    let code = "\u{1b}]0;title\u{7}";
    sandbox.edited_finding("all/build", |record| record["builds"][0]["name"] = json!(code));
    sandbox.edited_runs("all/variable", |run| run["side"]["variables"] = json!({ "X": code }));
    sandbox.edited_runs("all/field", |run| run[code] = json!(1));
    sandbox
        .edited_runs("all/model", |run| run["model"] = json!({ "file": { "path": code, "bytes": 1, "sha256": code } }));
    sandbox.edited_finding(&format!("all/{code}"), |record| record["format"] = json!(2));
    let outcome = sandbox.run("replay all").exits(1);
    let shown = outcome.stdout + &outcome.stderr;
    assert!(shown.matches("title").count() >= 5 && !shown.contains(['\u{1b}', '\u{7}']), "{shown:?}");
}
