//! A finding's reproducers on real builds, and its pages in a real browser.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::common::unpacked::{HOSTILE_TEXT, Unpacked};
use crate::common::{Outcome, Sandbox};
use crate::fetched::{build, planted};

const ONE_CHUNK: &str = "-c 64 -b 64 --chunks 1";

/// Links libllama alone, which is all that a finding without devices needs.
fn program(finding: &Unpacked, prefixes: &[&str], users_model: &Path) -> Outcome {
    let programs: Vec<PathBuf> =
        prefixes.iter().map(|prefix| finding.compile(Path::new(prefix), &["-lllama"])).collect();
    finding.program(&programs, users_model)
}

#[track_caller]
fn assert_both_exit(code: i32, finding: &Unpacked, prefixes: &[&str], users_model: &Path) {
    Outcome::of(Command::new("shellcheck").arg(finding.folder.join("repro.sh"))).exits(0);
    finding.script(prefixes).exits(code);
    program(finding, prefixes, users_model).exits(code);
}

/// A planted build with build 9222's stock tool, which finds its libraries beside itself.
fn planted_with_tool(sandbox: &Sandbox, fault: &str) -> String {
    let prefix = planted(sandbox, fault);
    std::fs::create_dir(format!("{prefix}/bin")).unwrap();
    std::fs::copy(format!("{}/bin/llama-perplexity", build(9222)), format!("{prefix}/bin/llama-perplexity")).unwrap();
    for entry in std::fs::read_dir(format!("{}/lib", build(9222))).unwrap().flatten() {
        if entry.file_name().to_string_lossy().starts_with("libllama-common") {
            std::fs::copy(entry.path(), Path::new(&prefix).join("lib").join(entry.file_name())).unwrap();
        }
    }
    prefix
}

#[test]
fn the_qwen3next_bug_shows_on_the_bad_build_and_not_on_the_fixed_one() {
    let (sandbox, bad) = (Sandbox::new(), build(7880));
    sandbox.run("model new qwen3next --type f32 --set ssm_head_size=64 -o model.gguf").exits(0);
    let sides =
        format!("--a '{bad} -ub 1' --b '-ub 512' --expect close --shrink-time 10s -- -c 128 -b 128 -t 1 --chunks 1");
    let finding = Unpacked::of(&sandbox, "shrink", &format!("-m model.gguf -f prose.txt {sides}"));
    assert!(finding.read("stock-output.txt").ends_with("exit code 1\n"));
    assert!(finding.read("issue.md").contains("Stock llama-perplexity shows this fault"));
    for (number, code) in [(7880, 1), (8224, 0), (6441, 125)] {
        assert_both_exit(code, &finding, &[&build(number)], &sandbox.path("model.gguf"));
    }
    // People pass this where a GPU's driver is missing, and with it the linker fails on a weak symbol of libggml.
    finding.compile(Path::new(&bad), &["-lllama", "-lggml", "-lggml-base", "-ldl", "-Wl,--allow-shlib-undefined"]);
}

#[test]
fn the_rwkv7_bug_shows_on_the_bad_build_and_not_on_the_fixed_one() {
    let (sandbox, bad) = (Sandbox::new(), build(8224));
    let model = sandbox.model("rwkv7", "f32");
    let search = format!("-m {model} --a {bad} --vary threads --seed 1 --max-findings 1 --shrink-time 10s");
    let finding = Unpacked::of(&sandbox, "fuzz", &search);
    for (number, code) in [(8224, 1), (8646, 0), (9222, 0)] {
        assert_both_exit(code, &finding, &[&build(number)], &sandbox.path(&model));
    }
}

#[test]
fn one_finding_with_a_hostile_text_shows_on_every_build_in_its_own_spelling() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    sandbox.write("hostile.txt", HOSTILE_TEXT.repeat(3));
    let sides = format!("--a '{} -fa off' --b '-fa on --no-mmap' --shrink-time 0s -- {ONE_CHUNK} -t 1", build(8646));
    let finding = Unpacked::of(&sandbox, "shrink", &format!("-m {model} -f hostile.txt --out 'my findings' {sides}"));
    assert!(finding.read("data.txt").contains("\0\0"));
    for number in [5649, 6191, 6441, 6999, 7126, 7880, 8224, 8646, 9222] {
        assert_both_exit(1, &finding, &[&build(number)], &sandbox.path(&model));
    }
    assert!(!finding.ran_the_text());
    let page = assert_loads_alone(&finding.folder.join("report.html"));
    assert!(page.contains("&lt;/script&gt;") && page.contains("<svg") && !page.contains("<img"), "{page}");
}

#[test]
fn a_crash_of_one_build_shows_against_another() {
    let (sandbox, bad, fixed) = (Sandbox::new(), build(8646), build(9222));
    sandbox.run("model new llama --pre-tokenizer qwen2 -o model.gguf").exits(0);
    sandbox.write("letters.txt", "a".repeat(60_000));
    let sides = format!("--a {bad} --b {fixed} --shrink-time 0s -- {ONE_CHUNK} -t 1");
    let finding = Unpacked::of(&sandbox, "shrink", &format!("-m model.gguf -f letters.txt {sides}"));
    assert_eq!(finding.record["minimal"]["comparison"]["verdict"], "crash");
    assert_both_exit(1, &finding, &[&bad, &fixed], &sandbox.path("model.gguf"));
    assert_both_exit(0, &finding, &[&fixed, &fixed], &sandbox.path("model.gguf"));
}

#[test]
fn a_fault_in_a_cache_operation_is_left_to_the_program() {
    let (sandbox, bad) = (Sandbox::new(), build(6999));
    let model = sandbox.model("mamba2", "f32");
    let search = format!("-m {model} --a {bad} --vary redo --seed 1 --max-findings 1 --shrink-time 5s");
    let finding = Unpacked::of(&sandbox, "fuzz", &search);
    assert!(finding.script(&[&bad]).exits(125).stdout.contains("repro.c"));
    program(&finding, &[&bad], &sandbox.path(&model)).exits(1);
    program(&finding, &[&build(7126)], &sandbox.path(&model)).exits(0);
}

#[test]
fn nan_and_other_tokens_show() {
    let (sandbox, real) = (Sandbox::new(), build(8646));
    let model = sandbox.model("llama", "f32");
    let other_tokens = "--override-kv tokenizer.ggml.add_bos_token=bool:false";
    for (verdict, flags) in [("non-finite", "--rope-freq-base -1"), ("tokens", other_tokens)] {
        let sides = format!("--a {real} --b '{flags}' --shrink-time 0s -- {ONE_CHUNK} -t 1");
        let finding = Unpacked::of(&sandbox, "shrink", &format!("-m {model} -f prose.txt --out {verdict} {sides}"));
        assert_eq!(finding.record["minimal"]["comparison"]["verdict"], verdict);
        assert_both_exit(1, &finding, &[&real], &sandbox.path(&model));
    }
}

/// Saves the case as it is, between a planted build and the real one.
fn assert_planted_fault_shows(fault: &str, flags: &str, verdict: &str) {
    let (sandbox, real) = (Sandbox::new(), build(9222));
    let (model, faulty) = (sandbox.model("llama", "f32"), planted_with_tool(&sandbox, fault));
    sandbox.write("long.txt", std::fs::read(sandbox.path("prose.txt")).unwrap().repeat(12));
    let sides = format!("--a {real} --b {faulty} --expect close --shrink-time 0s -- {flags} -t 1");
    let finding = Unpacked::of(&sandbox, "shrink", &format!("-m {model} -f long.txt {sides}"));
    assert_eq!(finding.record["minimal"]["comparison"]["verdict"], verdict);
    assert_both_exit(1, &finding, &[&real, &faulty], &sandbox.path(&model));
    assert_both_exit(0, &finding, &[&real, &real], &sandbox.path(&model));
}

#[test]
fn wrong_logits_show_with_several_sequences() {
    assert_planted_fault_shows("ubatch", "-c 16 -b 48 -ub 32 --chunks 3", "wrong");
}

#[test]
#[ignore = "takes about a minute; scripts/slow-tests runs it"]
fn a_refusal_shows() {
    assert_planted_fault_shows("long", "-c 4751 -b 512 --chunks 1", "refused");
}

#[test]
#[ignore = "takes about a minute; scripts/slow-tests runs it"]
fn a_hang_shows() {
    assert_planted_fault_shows("hang", ONE_CHUNK, "hang");
}

#[test]
fn a_flaky_fault_between_two_texts_shows_on_repeating() {
    let (sandbox, real) = (Sandbox::new(), build(9222));
    let (model, faulty) = (sandbox.model("llama", "f32"), planted_with_tool(&sandbox, "flaky"));
    let search = format!("-m {model} --a {faulty} --vary future --seed 1 --max-findings 1 --shrink-time 0s");
    let mut finding = Unpacked::of(&sandbox, "fuzz", &format!("{search} -- {ONE_CHUNK} -t 1"));
    assert_ne!(finding.read("data.txt"), finding.read("data-b.txt"));
    // Their own number of rounds would miss once in a hundred.
    finding.repeats = Some(60);
    assert_both_exit(1, &finding, &[&faulty], &sandbox.path(&model));
    finding.repeats = Some(2);
    program(&finding, &[&real], &sandbox.path(&model)).exits(0);
    finding.script(&[&real]).exits(0);
}

/// Loads a page in a headless browser, which must neither complain nor ask for anything. Returns the document.
#[track_caller]
pub fn assert_loads_alone(page: &Path) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut browser = Command::new("chromium");
    browser.args(["--headless", "--no-sandbox", "--disable-gpu", "--enable-logging=stderr", "--dump-dom"]);
    browser.args(["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]);
    browser.arg(format!("--user-data-dir={}", profile.path().display()));
    let loaded = Outcome::of(browser.arg(page)).exits(0);
    // The page's own policy forbids every request, so one that it tried would be a console message too.
    assert!(loaded.stdout.contains("default-src 'none'"), "{}", loaded.stdout);
    assert!(!loaded.stderr.contains("CONSOLE"), "{}", loaded.stderr);
    loaded.stdout
}

#[test]
fn the_index_page_loads_alone_and_the_browser_would_tell_of_a_request() {
    let sandbox = Sandbox::new();
    sandbox.run("fuzz --a '-fa off' --b '-fa on' --seed 1 --max-findings 1 --shrink-time 0s").exits(1);
    let index = sandbox.path("crashes/index.html");
    assert!(assert_loads_alone(&index).contains("/report.html"));
    sandbox.write("asking.html", std::fs::read_to_string(index).unwrap().replace("<body>", "<body><img src=x.png>"));
    assert!(std::panic::catch_unwind(|| assert_loads_alone(&sandbox.path("asking.html"))).is_err());
}
