//! Every flag, JSON field and replayed verdict of every release is still there.
//!
//! Each file of tests/samples/interface lists what one release had. A later one may add to that, and lose nothing.
//! `FREEZE=NAME scripts/test --test interface` writes the lists of a new release.

#![cfg(feature = "builtin")]

mod common;

use std::collections::BTreeSet;

use common::{Outcome, Sandbox, repository};
use serde_json::Value;

#[track_caller]
fn assert_nothing_is_lost(list: &str, now: BTreeSet<String>) {
    let folder = repository().join("tests/samples/interface");
    if let Some(release) = std::env::var_os("FREEZE") {
        std::fs::create_dir_all(folder.join(&release)).unwrap();
        let lines: String = now.iter().map(|line| format!("{line}\n")).collect();
        std::fs::write(folder.join(release).join(list), lines).unwrap();
    }
    let releases: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!releases.is_empty());
    for release in releases {
        let frozen = std::fs::read_to_string(release.join(list)).unwrap();
        let lost: Vec<&str> = frozen.lines().filter(|line| !now.contains(*line)).collect();
        assert!(!frozen.is_empty() && lost.is_empty(), "{release:?} had {lost:#?}");
    }
}

/// Each spelling of each option, with its kind of value, its choices and its default.
fn options(sandbox: &Sandbox, command: &str, found: &mut BTreeSet<String>) {
    let help = sandbox.run(&format!("{command} --help")).exits(0).stdout;
    let (mut section, mut option) = ("", "");
    for line in help.lines() {
        let (indent, text) = (line.len() - line.trim_start().len(), line.trim());
        let head = text.split("  ").next().unwrap_or_default();
        match (indent, section) {
            (0, _) if text.ends_with(':') => section = text,
            (2, "Commands:") if head != "help" => options(sandbox, format!("{command} {head}").trim(), found),
            (2, "Arguments:") => found.extend([format!("{command}: argument {head}")]),
            (2 | 6, "Options:") if text.starts_with('-') => {
                let (spellings, value) = head.split_once(" <").map_or((head, ""), |(names, _)| (names, " VALUE"));
                found.extend(spellings.split(", ").map(|spelling| format!("{command}: {spelling}{value}")));
                option = spellings.rsplit(' ').next().unwrap();
            }
            _ => {}
        }
        let listed = |mark: &str| Some(text.split_once(mark)?.1.split_once(']')?.0);
        let choices = listed("[possible values: ").into_iter().flat_map(|list| list.split(", "));
        let choices = choices.chain(text.strip_prefix("- ").and_then(|choice| choice.split(':').next()));
        found.extend(choices.map(|choice| format!("{command}: {option} takes {choice}")));
        let default = listed("[default: ").filter(|default| !default.contains(' '));
        found.extend(default.map(|default| format!("{command}: {option} defaults to {default}")));
    }
}

#[test]
fn every_released_flag_is_still_taken() {
    let mut found = BTreeSet::new();
    options(&Sandbox::new(), "", &mut found);
    assert_nothing_is_lost("flags.txt", found);
}

/// The path of every field, and the type of each that isn't null.
fn fields(path: String, value: &Value, found: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(members) => {
            members.iter().for_each(|(key, member)| fields(format!("{path}.{key}"), member, found));
            "object"
        }
        Value::Array(items) => {
            items.iter().for_each(|item| fields(format!("{path}[]"), item, found));
            "array"
        }
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => return found.extend([path]),
    };
    found.extend([format!("{path}: {kind}"), path]);
}

#[test]
fn every_released_json_field_and_exit_code_is_still_given() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("finding", "finding");
    sandbox.copy_sample("corpus", "corpus");
    sandbox.edited_finding("fixed", common::samples::fix);
    let given = "-m m.gguf -f prose.txt --a '-fa off'";
    let short = "-- -c 8 -b 8 --chunks 1 -t 1 -ctk f16 -ctv f16";
    let mut found = BTreeSet::new();
    for (name, line, exit) in [
        ("model list", String::new(), 0),
        ("model new", "llama --type f16 -o m.gguf".into(), 0),
        ("model twin", "m.gguf -o twin.gguf".into(), 0),
        ("perplexity", "-m m.gguf -f prose.txt -c 8 --chunks 1".into(), 0),
        ("compare", format!("{given} --b '-fa on' {short}"), 1),
        ("compare", format!("{given} --b '--override-kv llama.block_count=int:9' {short}"), 1),
        ("compare", format!("{given} --b '-fa off --rope-freq-scale 3e38' {short}"), 1),
        ("shrink", format!("{given} --b '-fa on' --out shrunk {short}"), 1),
        ("fuzz", format!("{given} --b '-fa on' --runs 1 --seed 1 -j 1 --log log {short}"), 1),
        ("replay", "finding fixed".into(), 1),
        ("bisect", "finding builtin".into(), 1),
        ("bisect", "fixed builtin".into(), 0),
        ("corpus add", "added finding".into(), 0),
        ("corpus merge", "merged corpus".into(), 0),
        ("corpus min", "merged --dry-run".into(), 0),
    ] {
        let result = sandbox.run(&format!("{name} --json {line}")).exits(exit).json();
        fields(name.into(), &result, &mut found);
        if name == "shrink" {
            fields("finding.json".into(), &sandbox.stored(&result["findings"][0]), &mut found);
        }
    }
    let log = std::fs::read_to_string(sandbox.path("log")).unwrap();
    fields("fuzz --log".into(), &serde_json::from_str(log.lines().next().unwrap()).unwrap(), &mut found);
    assert_nothing_is_lost("json.txt", found);
}

/// The hang is slow, and so has a test of its own.
const HANG: &str = "corpora/regressions/tokenizer-quadratic";

fn replayed(paths: impl Iterator<Item = String>) -> BTreeSet<String> {
    let mut command = Sandbox::new().command("replay --json --build builtin");
    let result = Outcome::of(command.args(paths).current_dir(repository())).exits(1).json();
    let word = |case: &Value, field: &str| case[field].as_str().unwrap().to_owned();
    let line = |case: &Value| ["path", "verdict", "status"].map(|field| word(case, field)).join(" ");
    result["cases"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn every_sample_and_regression_replays_with_its_released_verdict() {
    let bugs = std::fs::read_dir(repository().join("corpora/regressions")).unwrap();
    let bugs = bugs.map(|bug| format!("corpora/regressions/{}", bug.unwrap().file_name().display()));
    let paths = bugs.filter(|path| path != HANG).chain(["tests/samples/format-1".into()]);
    assert_nothing_is_lost("verdicts.txt", replayed(paths));
}

#[test]
#[ignore = "takes minutes; scripts/slow-tests runs it"]
fn the_slow_tokenizer_replays_with_its_released_verdict() {
    assert_nothing_is_lost("slow-verdicts.txt", replayed([HANG.into()].into_iter()));
}
