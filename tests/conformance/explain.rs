//! Explanations and `bisect`, on llama.cpp's real bugs and on planted ones.

use serde_json::{Value, json};

use crate::common::Sandbox;
use crate::fetched::{build, planted};

const SHORT: &str = "-c 16 -b 16 --chunks 1";

/// Shrinks and saves the case that `compare` would run. Returns its path and explanation.
fn explained(sandbox: &Sandbox, model: &str, arguments: &str) -> (String, Value) {
    sandbox.run(&format!("model new {model} -o m.gguf")).exits(0);
    let line = format!("shrink --json --shrink-time 10m -m m.gguf -f prose.txt {arguments}");
    // A fault that shows in 3 runs of 10 misses all ten of its confirming runs once in 35 times.
    let outcome =
        (0..4).map(|_| sandbox.run(&line)).find(|outcome| outcome.code != 0 || outcome.json()["unconfirmed"] == 0);
    let finding = outcome.unwrap().exits(1).json()["findings"][0].take();
    (finding["path"].as_str().unwrap().to_owned(), sandbox.stored(&finding)["explanation"].take())
}

fn flip<'a>(explanation: &'a Value, change: &str) -> &'a Value {
    let found = explanation["flips"].as_array().unwrap().iter().find(|flip| flip["change"] == change);
    found.unwrap_or_else(|| panic!("no flip {change} in {explanation:#}"))
}

fn cures(explanation: &Value) -> Vec<&str> {
    let flips = explanation["flips"].as_array().unwrap().iter();
    flips.filter(|flip| flip["fault_stays"] == false).map(|flip| flip["change"].as_str().unwrap()).collect()
}

fn builds(numbers: &[u32]) -> String {
    numbers.iter().map(|number| build(*number)).collect::<Vec<_>>().join(" ")
}

fn rwkv7_finding(sandbox: &Sandbox) -> (String, Value) {
    let arguments = format!("--a '{} -t 1' --b '-t 8' --expect close -- {SHORT}", build(8224));
    explained(sandbox, "rwkv7 --set wkv_heads=2", &arguments)
}

#[test]
fn the_rwkv7_bug_is_in_its_wkv_operation_from_one_thread_more_than_heads() {
    let (_, explanation) = rwkv7_finding(&Sandbox::new());
    let culprit = &explanation["trace"]["culprit"];
    assert_eq!([&culprit["operation"], &culprit["layer"]], [&json!("RWKV_WKV7"), &json!(0)], "{explanation:#}");
    assert_eq!(explanation["edges"][0], "passes at 2 threads on side B, fails at 3");
    assert!(explanation["odd_one_out"].as_str().unwrap().ends_with("side B is the odd one out."));
    assert_eq!(flip(&explanation, "-ub 1")["fault_stays"], true);
}

#[test]
fn bisect_names_the_first_build_with_the_rwkv7_bug() {
    let sandbox = Sandbox::new();
    let (path, _) = rwkv7_finding(&sandbox);
    let bisect = |arguments: String| sandbox.run(&format!("bisect {path} {arguments}"));
    let found = bisect(builds(&[9222, 8646, 8224, 7880]) + " --json").exits(1).json();
    assert_eq!([&found["first_bad"], &found["last_good"]], [&json!(build(8224)), &json!(build(8646))]);

    assert_eq!(bisect(builds(&[9222, 8646]) + " --json").exits(0).json()["first_bad"], Value::Null);
    assert!(bisect(builds(&[8224, 8646])).exits(1).stdout.contains("It is the first one given"));
    std::fs::create_dir(sandbox.path("unbuilt")).unwrap();
    let open = bisect(format!("{} unbuilt {}", build(8646), build(8224))).exits(1).stdout;
    assert!(open.contains("may have come with a skipped build: unbuilt"), "{open}");
    bisect("unbuilt".into()).exits(125);
    bisect(format!("{} misspelt", build(8646))).refuses(&["misspelt"]);
}

#[test]
fn the_mamba2_bug_is_in_its_scan_and_is_bisected_against_a_reference() {
    let sandbox = Sandbox::new();
    let arguments = format!("--a {} --b {} --expect close -- {SHORT} -t 1", build(6191), build(6441));
    let (path, explanation) = explained(&sandbox, "mamba2", &arguments);
    assert_eq!(explanation["trace"]["culprit"]["operation"], "SSM_SCAN", "{explanation:#}");
    assert!(explanation["odd_one_out"].as_str().unwrap().contains("can't tell which is right"));

    let line = format!("bisect {path} {} --json", builds(&[6999, 6441, 6191, 5649]));
    sandbox.run(&line).refuses(&["--reference"]);
    assert_eq!(sandbox.run(&format!("{line} --reference {}", build(7126))).exits(1).json()["first_bad"], build(6191));
}

#[test]
fn the_qwen3next_bug_is_placed_even_when_faint_and_equal_sides_are_no_cure() {
    let arguments = format!("--a '{} -ub 7' --b '-ub 80' --expect close -- -c 80 -b 80 --chunks 1 -t 1", build(7880));
    let (_, explanation) = explained(&Sandbox::new(), "qwen3next --set ssm_head_size=64", &arguments);
    let culprit = &explanation["trace"]["culprit"];
    assert_eq!([&culprit["operation"], &culprit["layer"]], [&json!("several operations"), &json!(0)]);
    assert!(culprit["name"].as_str().unwrap().contains("attn_out"), "the delta net's output is named: {culprit}");
    assert_eq!(flip(&explanation, "-ub 1")["remark"], "it makes both sides the same");
    assert_eq!(cures(&explanation), [""; 0]);
}

#[test]
fn a_switch_that_only_one_build_has_is_named_when_it_ends_the_difference() {
    // The newer build rotates a quantized cache, and the older one doesn't.
    let arguments = format!("--a {} --b {} -- {SHORT} -t 1 -fa off -ctk q4_0", build(8224), build(9222));
    let (_, explanation) = explained(&Sandbox::new(), "llama --set head_size=64", &arguments);
    assert_eq!(cures(&explanation)[0], "LLAMA_ATTN_ROT_DISABLE=1", "{explanation:#}");
}

#[test]
fn a_flaky_fault_has_no_false_cure_and_a_sharp_edge() {
    let sandbox = Sandbox::new();
    let arguments = format!("--a {} --b {} -- -c 40 -b 40 --chunks 1 -t 1", build(9222), planted(&sandbox, "flaky"));
    let (_, explanation) = explained(&sandbox, "llama", &arguments);
    assert_eq!(cures(&explanation), [""; 0]);
    assert_eq!(explanation["edges"], json!(["passes at 39 tokens, fails at 40"]));
    // This fault is planted in the logits, after the graph.
    assert_eq!(explanation["trace"]["vanished"], false);
    assert_eq!(explanation["trace"]["culprit"], Value::Null);
}
