//! A short, seeded cut of `scripts/bench bugs`: planted faults and real bugs are found, and shrunk to their edges.

use serde_json::Value;

use crate::common::Sandbox;
use crate::fetched::{build, listed_bugs, planted, smollm2};

/// The first finding of a search that is bounded in comparisons, and what it printed.
fn first_finding(sandbox: &Sandbox, arguments: &str) -> (Value, String) {
    let outcome = sandbox.run(&format!("fuzz {arguments} -j 1 --max-findings 1 --shrink-time 5m --json")).exits(1);
    (outcome.json()["findings"][0].clone(), outcome.stderr)
}

/// Build 9222 has real bugs too, in other families, in the `shift` route, and in the tokenizers that `repeat` tries.
const PLAIN: &str = "--family llama --seed 1 --runs 3000";
const SOUND_RELATIONS: &str = "--vary history,future,sync,threads,ubatch,sequences,flash-attention,stepwise";

#[test]
fn a_last_bit_drift_on_rare_tokens_is_shrunk_to_one_such_token() {
    let sandbox = Sandbox::new();
    let (finding, _) =
        first_finding(&sandbox, &format!("--a {} --b {} {PLAIN}", build(9222), planted(&sandbox, "drift")));
    assert_eq!((&finding["verdict"], &finding["chunk_tokens"]), (&"rounding".into(), &3.into()));
}

#[test]
fn wrong_logits_past_the_first_ubatch_are_shrunk_to_the_second_token() {
    let sandbox = Sandbox::new();
    let (finding, printed) =
        first_finding(&sandbox, &format!("--a {} {SOUND_RELATIONS} {PLAIN}", planted(&sandbox, "ubatch")));
    assert_eq!((&finding["verdict"], &finding["chunk_tokens"]), (&"wrong".into(), &3.into()), "{printed}");
    assert!(printed.contains("-ub 1 "), "{printed}");
}

#[test]
fn garbage_from_eight_threads_is_shrunk_to_eight_threads() {
    let sandbox = Sandbox::new();
    let (finding, printed) =
        first_finding(&sandbox, &format!("--a {} {SOUND_RELATIONS} {PLAIN}", planted(&sandbox, "threads")));
    assert_eq!((&finding["verdict"], &finding["chunk_tokens"]), (&"wrong".into(), &3.into()), "{printed}");
    assert!(printed.contains("passes at 7 threads") && printed.contains("fails at 8"), "{printed}");
}

#[test]
#[ignore = "takes minutes; scripts/slow-tests runs it"]
fn a_failure_above_4750_tokens_is_shrunk_to_4751() {
    let sandbox = Sandbox::new();
    // So long a search would first meet the listed overflow of Q8_1's sum.
    let line = format!("--a {} --vary ubatch,future --type f32 {PLAIN}", planted(&sandbox, "long"));
    let (finding, printed) = first_finding(&sandbox, &line);
    assert_eq!((&finding["verdict"], &finding["chunk_tokens"]), (&"refused".into(), &4751.into()), "{printed}");
    assert!(printed.contains("passes at 4,750 tokens, fails at 4,751"), "{printed}");
}

/// The planted fault draws real random numbers, and needs a sequence of 40 tokens. `scripts/bench planted` runs more seeds.
#[test]
#[ignore = "takes about a minute; scripts/slow-tests runs it"]
fn a_fault_that_shows_in_three_runs_of_ten_is_shrunk_to_within_twice_its_minimum() {
    let sandbox = Sandbox::new();
    let sides = format!("--a {} --b {} --expect close", build(9222), planted(&sandbox, "flaky"));
    let (finding, printed) =
        first_finding(&sandbox, &format!("{sides} --family llama --max-tokens 128 --runs 2000 --seed 1"));
    assert!((40..=80).contains(&finding["chunk_tokens"].as_u64().unwrap()), "{printed}");
}

#[test]
fn a_hang_is_a_verdict_and_running_out_of_memory_is_none() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let compare = |fault| {
        sandbox.run(&format!(
            "compare -m {model} -f prose.txt --a {} --b {} --json -- -c 32",
            build(9222),
            planted(&sandbox, fault)
        ))
    };
    assert_eq!(compare("hang").exits(1).json()["verdict"], "hang");
    assert!(compare("oom").exits(125).stderr.contains("out of memory"));
}

/// The whole call would be allowed some minutes.
#[test]
fn a_hang_in_a_long_call_is_told_within_the_limit_of_one_pass() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    std::fs::write(sandbox.path("long.txt"), "x".repeat(4096)).unwrap();
    let sides = format!("--a {} --b {}", planted(&sandbox, "spin"), build(9222));
    let result =
        sandbox.run(&format!("compare -m {model} -f long.txt {sides} --json -- -c 4096 -b 4096 -ub 4 -t 1 -fa off"));
    let message = result.exits(1).json()["a"]["failure"]["message"].to_string();
    assert!((10..20).any(|seconds| message.contains(&format!("still running after {seconds} s"))), "{message}");
}

#[test]
fn a_search_finds_two_silent_bugs_and_tells_them_apart() {
    let sandbox = Sandbox::new();
    let line = format!("fuzz --a {} --family qwen3next,rwkv7 --vary ubatch,threads --max-tokens 32", build(7880));
    let line = format!("{line} --runs 3000 --seed 1 -j 1 --max-findings 2 --json");
    let result = sandbox.run(&line).exits(1).json();
    for (family, status_on_8224) in [("qwen3next", 0), ("rwkv7", 1)] {
        let is_its = |finding: &&Value| finding["verdict"] == "wrong" && finding["cause"].to_string().contains(family);
        let finding = result["findings"].as_array().unwrap().iter().find(is_its);
        let path = finding.unwrap_or_else(|| panic!("no {family} in {result}"))["path"].as_str().unwrap();
        sandbox.run(&format!("replay {path} --build {}", build(8224))).exits(status_on_8224);
    }
}

#[test]
fn the_rwkv7_bug_is_found_on_a_generated_model_in_a_small_finding() {
    let sandbox = Sandbox::new();
    let (finding, printed) =
        first_finding(&sandbox, &format!("--a {} --vary threads --seed 1 --runs 3000", build(8224)));
    assert!(finding["cause"].as_str().unwrap().contains("rwkv7"), "{printed}");
    let path = finding["path"].as_str().unwrap();
    let bytes: u64 =
        std::fs::read_dir(sandbox.path(path)).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    println!("the finding has {bytes} bytes");
    assert!(bytes < 300_000, "{bytes}");
    sandbox.run(&format!("replay {path} --build {}", build(8646))).exits(0);
}

#[test]
fn flash_attention_on_a_real_model_gives_a_tiny_finding_that_replays() {
    let sandbox = Sandbox::new();
    let (finding, _) =
        first_finding(&sandbox, &format!("-m {} --a '-fa off' --b '-fa on' --seed 1 --runs 20", smollm2("q8_0")));
    assert!(finding["chunk_tokens"].as_u64().unwrap() <= 8, "{finding}");
    sandbox.run(&format!("replay {}", finding["path"].as_str().unwrap())).exits(1);
}

#[test]
#[ignore = "takes about a minute; scripts/slow-tests runs it"]
fn a_real_quantized_model_raises_no_false_alarm() {
    let sandbox = Sandbox::new();
    let relations = "ubatch,sequences,flash-attention,cache-type,repack,stepwise,shift,threads";
    let search = format!("--vary {relations} --max-tokens 64 --runs 40 --seed 1 --json");
    let line = format!("fuzz -m {} {search} {}", smollm2("q4_k_m"), listed_bugs());
    assert!(sandbox.run(&line).exits(0).json()["coverage"]["verdicts"]["rounding"].as_u64().unwrap() > 10);
}
