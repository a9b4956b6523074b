//! Files of earlier releases, and files that have been through editors, web pages and other people's folders.

#![cfg(feature = "builtin")]

mod common;

use common::samples::{files_in, sample, zipped_finding};
use common::{Outcome, Sandbox};
use serde_json::{Value, json};

fn verdicts(outcome: &Outcome) -> Vec<String> {
    outcome.json()["cases"].as_array().unwrap().iter().map(|case| case["verdict"].as_str().unwrap().into()).collect()
}

#[track_caller]
fn shows_again(sandbox: &Sandbox, path: &str) {
    assert_eq!(verdicts(&sandbox.run(&format!("replay --json '{path}'")).exits(1)), ["rounding"]);
}

#[test]
fn a_finding_of_format_1_opens_as_a_folder_a_record_and_a_zip() {
    let sandbox = Sandbox::new();
    for form in ["finding", "finding/finding.json", "finding.zip"] {
        shows_again(&sandbox, sample(form).to_str().unwrap());
    }
}

#[test]
fn a_corpus_of_format_1_opens_and_its_entries_keep_their_names_and_fields() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("corpus", "old");
    let verdicts = verdicts(&sandbox.run("replay old --json").exits(1));
    let old = files_in(&sandbox.path("old"));
    assert_eq!(verdicts.len(), old.keys().filter(|name| name.ends_with(".json")).count());
    assert!(!verdicts.contains(&"skipped".into()), "{verdicts:?}");

    sandbox.run("corpus merge new old").exits(0);
    let new = files_in(&sandbox.path("new"));
    assert_eq!(Vec::from_iter(new.keys()), Vec::from_iter(old.keys()));
    for name in old.keys().filter(|name| name.ends_with(".json")) {
        let [old, new] = [&old, &new].map(|files| serde_json::from_slice(&files[name]).unwrap());
        assert_within(&old, &new, name);
    }
}

/// Later releases may add fields, and must lose none.
fn assert_within(old: &Value, new: &Value, place: &str) {
    match old {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, old)| assert_within(old, &new[key], &format!("{place}.{key}")))
        }
        Value::Array(items) => (0..).zip(items).for_each(|(index, old)| assert_within(old, &new[index], place)),
        _ => assert_eq!(old, new, "{place}"),
    }
}

#[test]
fn a_newer_format_is_refused_as_such_whatever_else_has_changed() {
    let sandbox = Sandbox::new();
    sandbox.write("finding.json", json!({ "format": 2, "minimal": "another shape" }).to_string());
    sandbox.run("replay finding.json").refuses(&["format 2", "newer pplfuzz"]);
    sandbox.edited_runs("recipe", |run| run["model"]["generated"]["recipe"]["version"] = json!(99));
    sandbox.run("replay recipe").refuses(&["version 99 of the model generator"]);
}

#[test]
fn a_recipe_that_gives_other_bytes_than_its_hash_names_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.edited_runs("finding", |run| run["model"]["generated"]["recipe"]["seed"] = json!(12345));
    sandbox.run("replay finding").refuses(&["recipe", "hash"]);
}

#[test]
fn a_record_that_was_saved_again_reads_the_same() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("finding", "finding");
    let original = std::fs::read_to_string(sample("finding/finding.json")).unwrap();
    let sorted_on_one_line = serde_json::from_str::<Value>(&original).unwrap().to_string();
    let with_mark = format!("\u{feff}{}", original.replace('\n', "\r\n").replace("  ", "\t"));
    let utf16: Vec<u8> = with_mark.encode_utf16().flat_map(u16::to_le_bytes).collect();
    sandbox.run("corpus add first finding").exits(0);
    for (number, content) in [sorted_on_one_line.into(), with_mark.into(), utf16].iter().enumerate() {
        sandbox.write("finding/finding.json", content);
        shows_again(&sandbox, "finding");
        sandbox.run(&format!("corpus add corpus-{number} finding")).exits(0);
        assert_eq!(files_in(&sandbox.path(&format!("corpus-{number}"))), files_in(&sandbox.path("first")));
    }
}

#[test]
fn a_broken_record_is_named_with_what_is_wrong() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("finding", "finding");
    let original = std::fs::read(sample("finding/finding.json")).unwrap();
    for (content, cause) in [
        (&original[..original.len() / 2], "cut off"),
        (b"", "empty"),
        (b"<!DOCTYPE html>", "not JSON"),
        (b"{}", "format"),
    ] {
        sandbox.write("finding/finding.json", content);
        sandbox.run("replay finding").refuses(&["finding.json", cause]);
    }
    sandbox.edited_runs("misspelt", |run| run["prelued"] = json!([]));
    sandbox.run("replay misspelt").refuses(&["prelued"]);
}

#[test]
fn a_changed_text_is_named_as_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("finding", "finding");
    let text = std::fs::read(sample("finding/data.txt")).unwrap();
    for (before, after, cause) in
        [("", "\n", "last newline"), ("\u{feff}", "", "byte order mark"), ("x", "", "changed")]
    {
        sandbox.write("finding/data.txt", [before.as_bytes(), &text, after.as_bytes()].concat());
        sandbox.run("replay finding").refuses(&["data.txt", "hash", cause]);
    }
    std::fs::remove_file(sandbox.path("finding/data.txt")).unwrap();
    sandbox.run("replay finding").refuses(&["data.txt is missing"]);
}

#[test]
fn a_text_is_stored_as_the_stock_tool_must_read_it() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let odd = &b"\xef\xbb\xbfcaf\xe9 au lait,\r\nand a NUL \0 too\r"[..];
    // The tool drops one last newline, so only a second one is part of the text.
    for (number, (ending, stored)) in [("", ""), ("\n", ""), ("\n\n", "\n\n")].into_iter().enumerate() {
        sandbox.write("odd.txt", [odd, ending.as_bytes()].concat());
        let add = format!("corpus add corpus-{number} --json -m {model} -f odd.txt --a '-t 1' --b '-t 1' -- -c 8 -b 8");
        let entry = sandbox.run(&add).exits(0).json()["added"][0].as_str().unwrap().to_owned();
        assert_eq!(files_in(&sandbox.path(&entry))["data.txt"], [odd, stored.as_bytes()].concat());
        sandbox.run(&format!("replay {entry}")).exits(0);
    }
}

#[test]
fn paths_with_spaces_and_other_scripts_work() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("finding", "мои находки/発見 (1)");
    shows_again(&sandbox, "мои находки");
    sandbox.run("corpus add 'σώμα κειμένων' 'мои находки/発見 (1)'").exits(0);
    shows_again(&sandbox, "σώμα κειμένων");
    sandbox.write("finding (2).zip", zipped_finding("発見 (1)/", |_| {}));
    shows_again(&sandbox, "finding (2).zip");
}

#[test]
fn a_users_model_is_found_again_by_its_hash_and_the_home_folder_stays_private() {
    let sandbox = Sandbox::new();
    let home = sandbox.path("").canonicalize().unwrap();
    let run = |line: &str| Outcome::of(sandbox.command(line).env("HOME", &home));
    let (model, other) = (sandbox.model("llama", "f16"), sandbox.model("llama", "bf16"));
    let add = format!("corpus add corpus -f prose.txt --a '-m ~/{model} -fa off' --b '-fa on' -- -c 8 -b 8 --chunks 1");
    run(&add).exits(0);
    let stored = String::from_utf8(files_in(&sandbox.path("corpus")).into_values().flatten().collect()).unwrap();
    assert!(stored.contains(&format!("\"~/{model}\"")) && !stored.contains(home.to_str().unwrap()));
    run("replay corpus").exits(1);

    std::fs::rename(sandbox.path(&model), sandbox.path("moved.gguf")).unwrap();
    run("replay corpus").refuses(&[&model, "isn't there", "-m"]);
    run(&format!("replay corpus -m {other}")).refuses(&[&other, "another file"]);
    run("replay corpus -m moved.gguf").exits(1);
    std::fs::rename(sandbox.path("moved.gguf"), sandbox.path("corpus").join(&model)).unwrap();
    run("replay corpus").exits(1);
}
