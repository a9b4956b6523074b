//! `replay` over findings and folders, and the `corpus` commands.

#![cfg(feature = "builtin")]

mod common;

use common::Sandbox;
use common::samples::{files_in, fix};
use serde_json::{Value, json};

fn only_case(sandbox: &Sandbox, path: &str, exit: i32) -> Value {
    let mut cases = sandbox.run(&format!("replay --json {path}")).exits(exit).json()["cases"].take();
    assert_eq!(cases.as_array().unwrap().len(), 1);
    cases[0].take()
}

fn says(case: &Value, words: &str) -> bool {
    case["message"].as_str().unwrap().contains(words)
}

fn records(sandbox: &Sandbox, corpus: &str) -> Vec<Value> {
    let files = files_in(&sandbox.path(corpus)).into_iter().filter(|(name, _)| name.ends_with(".json"));
    files.map(|(_, content)| serde_json::from_slice(&content).unwrap()).collect()
}

/// The sample is a difference from `-fa`, and this makes it one from `-fa` and `-ub`.
fn make_another_bug(record: &mut Value) {
    record["minimal"]["case"]["b"]["side"]["knobs"]["ubatch-size"] = json!("2");
}

fn set_knob(record: &mut Value, knob: &str, value: &str) {
    ["a", "b"].iter().for_each(|run| record["minimal"]["case"][run]["side"]["knobs"][knob] = json!(value));
}

#[test]
fn a_fixed_fault_is_clean_after_one_run_and_a_flaky_one_after_as_many_as_its_rate_calls_for() {
    let sandbox = Sandbox::new();
    sandbox.edited_finding("steady", fix);
    let steady = only_case(&sandbox, "steady", 0);
    assert_eq!((&steady["verdict"], &steady["runs"]), (&json!("identical"), &json!(1)));
    sandbox.edited_finding("flaky", |record| {
        fix(record);
        record["minimal"]["rate"] = json!({ "hits": 3, "runs": 10 });
    });
    let flaky = only_case(&sandbox, "flaky", 0);
    assert_eq!(flaky["runs"], 15);
    assert!((0.001..0.01).contains(&flaky["chance_missed"].as_f64().unwrap()) && says(&flaky, "chance"));
}

#[test]
fn the_amplified_case_is_tried_when_the_minimal_one_is_clean() {
    let sandbox = Sandbox::new();
    sandbox.edited_finding("finding", |record| {
        let loud = record["minimal"].clone();
        fix(record);
        record["loud"] = loud;
    });
    assert!(says(&only_case(&sandbox, "finding", 1), "the amplified case shows"));
}

#[test]
fn the_case_on_the_original_model_is_tried_only_when_that_model_is_named() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let add = format!("corpus add corpus -m {model} -f prose.txt --a '-fa off' --b '-fa on' -- -c 8 -b 8 --chunks 1");
    sandbox.run(&add).exits(0);
    let mut original = records(&sandbox, "corpus")[0]["minimal"].take();
    ["a", "b"].iter().for_each(|run| original["case"][run]["text"]["file"] = json!("original-data.txt"));
    sandbox.edited_finding("finding", |record| {
        fix(record);
        record["original"] = original;
    });
    let text = std::fs::read(sandbox.path("prose.txt")).unwrap();
    sandbox.write("finding/original-data.txt", text.strip_suffix(b"\n").unwrap());
    only_case(&sandbox, "finding", 0);
    assert!(says(&only_case(&sandbox, &format!("finding -m {model}"), 1), "the original model shows"));
}

#[test]
fn another_kind_of_fault_than_the_recorded_one_is_called_so() {
    let sandbox = Sandbox::new();
    sandbox.edited_finding("finding", |record| {
        record["minimal"]["comparison"]["verdict"] = json!("non-finite");
        record["loud"] = Value::Null;
    });
    let case = only_case(&sandbox, "finding", 1);
    assert_eq!((&case["verdict"], &case["recorded"]), (&json!("rounding"), &json!("non-finite")));
    assert!(says(&case, "another kind of fault"));
}

#[test]
fn a_build_that_lacks_a_device_or_a_knob_or_can_not_load_the_model_skips_the_case() {
    let sandbox = Sandbox::new();
    for (knob, value, words) in [
        ("device", "Absent0", "Absent0"),
        ("GGML_VK_DISABLE_F16", "1", "lacks GGML_VK_DISABLE_F16"),
        ("override-kv", "general.architecture=str:unheard-of", "can't load the model"),
    ] {
        sandbox.edited_finding("finding", |record| {
            set_knob(record, knob, value);
            record["loud"] = Value::Null;
        });
        let case = only_case(&sandbox, "finding", 125);
        assert!(case["verdict"] == "skipped" && says(&case, words), "{case}");
    }
}

#[test]
fn a_clean_result_says_what_it_ran_without() {
    let sandbox = Sandbox::new();
    sandbox.edited_finding("finding", |record| {
        fix(record);
        record["minimal"]["case"]["b"]["side"]["variables"] = json!({ "FORK_MODE": "fast" });
        let device =
            json!({ "name": "Absent0", "description": "", "backend": "Absent", "free_bytes": 1, "is_gpu": true });
        record["builds"][1]["devices"] = json!([device]);
    });
    let case = only_case(&sandbox, "finding", 0);
    assert!(says(&case, "without FORK_MODE") && says(&case, "Absent0"), "{case}");
    assert!(!says(&only_case(&sandbox, "finding --allow-env FORK_MODE", 0), "FORK_MODE"));
}

#[test]
fn a_two_build_finding_needs_both_builds_named() {
    let sandbox = Sandbox::new();
    sandbox.edited_finding("two", |record| {
        record["two_builds"] = json!(true);
        record["builds"][0]["name"] = json!("old build");
        record["builds"][1]["name"] = json!("new");
    });
    for options in ["", "--build builtin", "--build-a builtin"] {
        sandbox
            .run(&format!("replay two {options}"))
            .refuses(&["pplfuzz replay two --build-a 'old build' --build-b new"]);
    }
    sandbox.run("replay two --build-a builtin --build-b builtin").exits(1);
    sandbox.edited_finding("one", fix);
    assert!(sandbox.run("replay one two --build builtin").exits(0).stdout.contains("1 clean, 1 skipped"));
    sandbox.run("replay one two --build-a nowhere --build-b builtin").refuses(&["nowhere"]);
}

#[test]
fn a_broken_entry_hides_no_other_result_and_junit_has_them_all() {
    let sandbox = Sandbox::new();
    sandbox.edited_finding("all/broken", |record| record["format"] = json!("<&>"));
    sandbox.edited_finding("all/clean", fix);
    sandbox.edited_finding("all/skipped", |record| {
        fix(record);
        set_knob(record, "device", "Absent0");
    });
    sandbox.copy_sample("finding", "all/unconfirmed/passed-over");
    let outcome = sandbox.run("replay all").exits(2);
    assert!(outcome.stderr.contains("error: all/broken/finding.json") && outcome.stdout.contains("1 clean"));

    sandbox.copy_sample("finding", "all/deeper/shows");
    let cases = sandbox.run("replay all all/clean --json --junit reports/junit.xml").exits(1).json();
    let statuses: Vec<_> = cases["cases"].as_array().unwrap().iter().map(|case| &case["status"]).collect();
    assert_eq!(statuses, ["error", "clean", "finding", "skipped"]);
    let junit = std::fs::read_to_string(sandbox.path("reports/junit.xml")).unwrap();
    let count = |tag| junit.matches(tag).count();
    assert_eq!(["<testcase ", "<failure ", "<error ", "<skipped ", "<&>"].map(count), [4, 1, 1, 1, 0], "{junit}");
}

#[test]
fn an_empty_folder_compares_nothing_and_a_missing_one_is_bad_input() {
    let sandbox = Sandbox::new();
    sandbox.run("replay .").exits(125);
    sandbox.run("replay absent").refuses(&["absent"]);
    sandbox.run("replay prose.txt").refuses(&["prose.txt is a text"]);
}

#[test]
fn a_promoted_finding_keeps_only_its_record_and_texts_and_is_added_once() {
    let sandbox = Sandbox::new();
    sandbox.run("fuzz --a '-fa off' --b '-fa on' --seed 1 --jobs 1 --max-findings 1 --runs 200").exits(1);
    let entry = sandbox.run("corpus add corpus crashes --json").exits(0).json()["added"][0].take();
    let entry = entry.as_str().unwrap();
    let files = files_in(&sandbox.path(entry));
    assert!(files.keys().all(|name| name == "finding.json" || name.ends_with(".txt")), "{:?}", files.keys());
    let zip = entry.replace("corpus/", "crashes/") + "/finding.zip";
    let again = sandbox.run(&format!("corpus add corpus {zip} --json")).exits(0).json();
    assert_eq!((&again["added"], &again["left_out"]), (&json!([]), &json!(1)));
    only_case(&sandbox, "corpus", 1);
}

#[test]
fn merging_keeps_the_smallest_finding_of_each_bug_and_leaves_the_sources_alone() {
    let sandbox = Sandbox::new();
    sandbox.edited_finding("shards/1/larger", |record| set_knob(record, "chunks", "9"));
    sandbox.copy_sample("finding", "shards/2/smaller");
    sandbox.edited_finding("shards/2/other", |record| {
        make_another_bug(record);
        set_knob(record, "chunks", "7");
    });
    for shard in ["1", "2"] {
        sandbox.copy_sample("corpus/pool", &format!("shards/{shard}/pool"));
        sandbox.write(&format!("shards/{shard}/words-{shard}.txt"), "the same words");
    }
    let before = files_in(&sandbox.path("shards"));
    sandbox.run("corpus merge all shards/1 shards/2").exits(0);
    let merged = records(&sandbox, "all");
    let findings: Vec<_> = merged.iter().filter(|record| record["cause"].is_string()).collect();
    assert_eq!((findings.len(), merged.len()), (2, 2 + records(&sandbox, "shards/1/pool").len()));
    assert!(findings.iter().all(|record| record["minimal"]["case"]["a"]["side"]["knobs"]["chunks"] != "9"));
    assert_eq!(files_in(&sandbox.path("all")).values().filter(|text| *text == b"the same words").count(), 1);

    assert_eq!(sandbox.run("corpus merge all shards --json").exits(0).json()["added"], json!([]));
    sandbox.run("corpus merge shards/new shards").refuses(&["would change its source"]);
    sandbox.run("corpus merge shards/1 shards/1 shards/2").refuses(&["would change its source"]);
    assert_eq!(files_in(&sandbox.path("shards")), before);
}

#[test]
fn minimising_drops_what_others_cover_but_no_bug_and_nothing_unreadable() {
    let sandbox = Sandbox::new();
    sandbox.copy_sample("finding", "corpus/first");
    sandbox.copy_sample("finding", "corpus/repeat");
    sandbox.edited_finding("corpus/same-features", make_another_bug);
    sandbox.edited_finding("corpus/unreadable", |record| record["format"] = json!(2));
    sandbox.copy_sample("finding", "corpus/pool/covered");
    let case = records(&sandbox, "corpus/first")[0]["minimal"]["case"].clone();
    std::fs::remove_file(sandbox.path("corpus/pool/covered/finding.json")).unwrap();
    sandbox.write("corpus/pool/covered/case.json", json!({ "format": 1, "case": case }).to_string());
    sandbox.copy_sample("corpus/pool", "corpus/pool");

    let before = records(&sandbox, "corpus").len();
    let planned = sandbox.run("corpus min corpus --dry-run --json").exits(0).json();
    assert_eq!(planned["removed"], json!(["corpus/pool/covered", "corpus/repeat"]));
    assert_eq!(records(&sandbox, "corpus").len(), before);
    assert_eq!(sandbox.run("corpus min corpus --json").exits(0).json(), planned);
    assert_eq!(records(&sandbox, "corpus").len(), before - 2);
}

#[test]
fn merging_joins_no_two_bugs_however_alike_their_causes_read() {
    let sandbox = Sandbox::new();
    let regressions = common::repository().join("corpora/regressions");
    let added =
        sandbox.run(&format!("corpus merge all {} --json", regressions.display())).exits(0).json()["added"].to_string();
    for bug in regressions.read_dir().unwrap().map(|bug| bug.unwrap().path()) {
        let kept = bug
            .read_dir()
            .unwrap()
            .filter(|entry| added.contains(entry.as_ref().unwrap().file_name().to_str().unwrap()))
            .count();
        assert!(kept > 0, "{}", bug.display());
        assert!(kept <= 2 || !bug.ends_with("tokenizer-stack"), "one for each build, and not {kept}");
    }
}

#[test]
fn a_case_that_splits_tensors_over_devices_is_skipped_on_a_build_without_one() {
    let case = common::repository().join("corpora/regressions/tensor-split-one-head");
    let result = Sandbox::new().run(&format!("replay {} --build builtin --json", case.display())).exits(125).json();
    assert_eq!(result["cases"][0]["status"], "skipped");
    assert!(result["cases"][0]["message"].to_string().contains("has no device, which -sm tensor needs"), "{result}");
}
