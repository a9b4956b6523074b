//! `fuzz` and `shrink` on the built-in llama.cpp. src/search/tests has their logic, on a fake one.

mod common;

use common::Sandbox;
use serde_json::Value;

fn logged(sandbox: &Sandbox, name: &str) -> Vec<Value> {
    let log = std::fs::read_to_string(sandbox.path(name)).unwrap();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn cases(sandbox: &Sandbox, name: &str) -> Vec<String> {
    logged(sandbox, name).iter().map(|record| record["case"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn the_dependence_on_threads_is_found_and_shrunk_to_its_edge() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let line = format!("fuzz -m {model} --a '-t 1' --b '-t 2' -j 1 --max-findings 1 --json -- -c 300 -ub 1 -fa on");
    let finding = sandbox.run(&line).exits(1).json()["findings"][0].take();
    assert!(finding["verdict"] == "rounding" && finding["chunk_tokens"].as_u64().unwrap() <= 258, "{finding}");
}

#[test]
fn without_flash_attention_threads_change_nothing() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "q4_0");
    let line = format!("fuzz -m {model} --a '-t 1' --b '-t 3' --runs 200 --max-tokens 600 --json -- -fa off");
    assert_eq!(sandbox.run(&line).exits(0).json()["coverage"]["verdicts"]["identical"], 200);
}

#[test]
fn a_seed_gives_the_same_cases_and_another_shard_others() {
    let sandbox = Sandbox::new();
    for (shard, log) in [(1, "first"), (1, "again"), (2, "other")] {
        let line = format!("fuzz --vary ubatch,future --family mamba2 --runs 20 -j 1 --seed 5 --shard {shard}/2");
        assert!(sandbox.run(&format!("{line} --log {log}")).exits(0).stdout.contains("seed 5"));
    }
    let [first, again, other] = ["first", "again", "other"].map(|log| cases(&sandbox, log));
    assert!(first.len() == 20 && first == again && other.iter().all(|case| !first.contains(case)));
}

#[test]
fn a_finding_is_minimal_replays_and_is_not_saved_twice() {
    let sandbox = Sandbox::new();
    let run = |seed: u32| {
        let line = format!("fuzz --family llama,qwen3 --a '-fa off' --b '-fa on' --runs 20 --seed {seed} --json");
        sandbox.run(&line).exits(1).json()["findings"].as_array().unwrap().clone()
    };
    let findings = run(1);
    assert_eq!((findings.len(), &findings[0]["chunk_tokens"]), (1, &3.into()));
    let path = findings[0]["path"].as_str().unwrap();
    for file in ["data.txt", "finding.json", "model.gguf", "repro.sh"] {
        assert!(sandbox.path(path).join(file).is_file(), "{file}");
    }
    let text = std::fs::read_to_string(sandbox.path(path).join("data.txt")).unwrap();
    assert!(text.len() < 40 && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b' '), "{text:?}");
    assert_eq!(sandbox.run(&format!("replay {path} --json")).exits(1).json()["cases"][0]["verdict"], "rounding");

    assert_eq!(run(2)[0]["path"], path);
    let folders =
        std::fs::read_dir(sandbox.path("crashes")).unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir());
    assert_eq!(folders.count(), 1);
}

#[test]
fn shrink_takes_the_arguments_of_compare_and_ships_a_twin() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("gemma3", "q8_0");
    let sides = format!("-m {model} -f prose.txt --a '-fa off -ub 64' --b '-fa on -t 3' --json");
    let finding = sandbox.run(&format!("shrink {sides} -- -c 128")).exits(1).json()["findings"][0].clone();
    assert_eq!(finding["chunk_tokens"], 3);
    let folder = sandbox.path(finding["path"].as_str().unwrap());
    assert!(folder.join("model.gguf").is_file());
    // The twin is all that a replay needs.
    std::fs::remove_file(sandbox.path(&model)).unwrap();
    sandbox.run(&format!("replay {}", folder.display())).exits(1);
}

#[test]
fn shrink_starts_from_the_first_chunks_at_fault_unless_they_are_given() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    sandbox.run("model new llama --seed 1 -o other.gguf").exits(0);
    let line = format!("shrink -f prose.txt --a '-m {model}' --b '-m other.gguf' --expect close -- -c 16 -b 16");
    assert!(sandbox.run(&line).exits(1).stderr.contains("--chunks 1 of "));
    assert!(!sandbox.run(&format!("{line} --chunks 9")).exits(1).stderr.contains("is enough for"));
}

#[test]
fn a_case_that_meets_its_expectation_has_nothing_to_shrink() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let line = format!("shrink -m {model} -f prose.txt --a '-fa off' --b '-fa on' --expect close --json -- -c 64");
    assert_eq!(sandbox.run(&line).exits(0).json()["findings"], serde_json::json!([]));
}

#[test]
fn a_finding_records_the_variables_that_its_build_reads_and_no_others() {
    let sandbox = Sandbox::new();
    let mut command = sandbox
        .command("fuzz --family llama --vary shift --max-tokens 8 --runs 200 --max-findings 1 --seed 1 -j 1 --json");
    command.envs([("GGML_SCHED_DEBUG", "0"), ("LLAMA_TRACE", "/home/me"), ("GGML_NOBODY_READS_THIS", "1")]);
    let found = common::Outcome::of(&mut command).exits(1).json();
    let inherited = &sandbox.stored(&found["findings"][0])["builds"][0]["inherited"];
    assert_eq!(*inherited, serde_json::json!({ "GGML_SCHED_DEBUG": "0", "LLAMA_TRACE": "..." }));
}

/// The built-in llama.cpp has real bugs, and each has its case in corpora/regressions. Anything else is a false alarm,
/// or a new bug to list there.
#[test]
fn an_unaided_search_covers_every_relation_and_finds_only_listed_bugs() {
    let sandbox = Sandbox::new();
    let known = common::repository().join("corpora/regressions");
    // Several jobs race for the architectures to learn, so only one gives the same cases each time.
    let line = format!("fuzz --runs 600 --seed 1 -j 1 --max-tokens 300 --known {} --json --log log", known.display());
    let result = sandbox.run(&line).exits(0).json();
    for (kind, least) in [("relations", 22), ("families", 15)] {
        let counts = result["coverage"][kind].as_object().unwrap();
        assert!(counts.len() >= least && counts.values().all(|count| count.as_u64().unwrap() > 0), "{counts:?}");
    }
    let findings = result["findings"].as_array().unwrap();
    assert!(!findings.is_empty() && findings.iter().all(|finding| finding["status"] == "known"), "{findings:?}");
    assert_eq!(result["unconfirmed"], 0);
    assert!(logged(&sandbox, "log").iter().filter(|record| record["verdict"] == "rounding").count() > 80);
}

#[test]
fn long_routes_on_each_kind_of_memory_meet_only_the_listed_bugs() {
    let known = common::repository().join("corpora/regressions");
    let search = "--vary slots --family llama,gemma3,mamba2,lfm2 --max-tokens 40 --runs 40 --seed 1 -j 1 --json";
    let result = Sandbox::new().run(&format!("fuzz {search} --known {}", known.display())).exits(0).json();
    assert_eq!(result["coverage"]["relations"]["slots"], 40);
}
