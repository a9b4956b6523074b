//! `--base`, and builds that are too broken to run a model.

use std::process::Command;

use serde_json::Value;

use crate::common::{Outcome, Sandbox, repository};
use crate::fetched::{build, planted, smollm2};

const SHORT: &str = "--max-tokens 16 --seed 1 -j 1 --json";

fn titles(result: &Value, status: &str) -> Vec<String> {
    let findings = result["findings"].as_array().unwrap().iter().filter(|finding| finding["status"] == status);
    findings.map(|finding| finding["title"].as_str().unwrap().to_owned()).collect()
}

fn wipes_the_state(titles: &[String]) -> bool {
    titles.iter().any(|title| title.starts_with("llama_memory_seq_rm leads to wrong values"))
}

#[test]
fn a_cache_fault_is_new_against_the_fixed_build_and_fixed_against_the_faulty_one() {
    let (sandbox, [old, new]) = (Sandbox::new(), [6999, 7126].map(build));
    let rest = format!("--family mamba2 --vary redo --runs 150 {SHORT}");
    let broken = sandbox.run(&format!("fuzz --a {old} --base {new} {rest} --max-findings 1")).exits(1).json();
    assert!(wipes_the_state(&titles(&broken, "new")), "{broken}");
    let mended = sandbox.run(&format!("fuzz --a {new} --base {old} {rest} --out mended")).exits(0).json();
    assert!(wipes_the_state(&titles(&mended, "fixed")), "{mended}");
    let accepted = sandbox.run(&format!("fuzz --a {old} {rest} --known crashes --out accepted")).exits(0).json();
    assert!(wipes_the_state(&titles(&accepted, "known")), "{accepted}");
}

#[test]
fn a_fault_that_needs_the_depth_of_a_real_model_is_new_against_the_base() {
    let sandbox = Sandbox::new();
    let line = format!("fuzz --a {} --base {} --family qwen2", planted(&sandbox, "deep"), build(9222));
    let result = sandbox.run(&format!("{line} --vary repeat --runs 150 --max-findings 1 {SHORT}")).exits(1).json();
    assert!(titles(&result, "new")[0].starts_with("Crash in llama_decode on qwen2"), "{result}");
    let mended = format!("fuzz --a {} --base {} --family qwen2", build(9222), planted(&sandbox, "deep"));
    let result = sandbox.run(&format!("{mended} --vary repeat --runs 90 --out mended {SHORT}")).exits(0).json();
    assert!(titles(&result, "fixed").iter().any(|title| title.starts_with("Crash in llama_decode")), "{result}");
}

#[test]
fn two_given_builds_take_the_cache_routes() {
    let line = format!("fuzz --a {} --b {} --expect close --family mamba2", build(7126), build(6999));
    let result = Sandbox::new().run(&format!("{line} --runs 3000 --max-findings 1 {SHORT}")).exits(1).json();
    assert!(wipes_the_state(&titles(&result, "new")), "{result}");
}

#[test]
#[ignore = "takes 20 minutes; scripts/slow-tests runs it"]
fn the_gate_holds_unaided_over_three_seeds() {
    let sandbox = Sandbox::new();
    let (old, new, copy) = (build(6999), build(7126), sandbox.path("copy"));
    Outcome::of(Command::new("cp").arg("-a").arg(build(9222)).arg(&copy)).exits(0);
    for seed in 1..=3 {
        let gate = |a: &str, base: &str| {
            let outcome = sandbox.run(&format!("fuzz --a {a} --base {base} --time 2m --seed {seed} --json"));
            let result = outcome.json();
            outcome.exits(i32::from(!titles(&result, "new").is_empty()));
            std::fs::remove_dir_all(sandbox.path("crashes")).unwrap();
            println!("seed {seed}: new {:?}, fixed {:?}", titles(&result, "new"), titles(&result, "fixed"));
            result
        };
        assert!(wipes_the_state(&titles(&gate(&old, &new), "new")));
        let mended = gate(&new, &old);
        assert!(wipes_the_state(&titles(&mended, "fixed")));
        // 7126 adds this pre-tokenizer, on which its own llama-tokenize overflows the stack.
        for added in mended["findings"].as_array().unwrap().iter().filter(|finding| finding["status"] == "new") {
            assert_eq!(added["cause"], "crash in the tokenizer with the afmoe pre-tokenizer", "{added}");
        }
        assert_eq!(titles(&gate(&build(9222), &copy.display().to_string()), "new"), [""; 0]);
    }
}

#[test]
fn a_crash_on_every_model_of_a_kind_is_a_finding_that_names_the_kind() {
    let sandbox = Sandbox::new();
    for (fault, kind) in [("mamba2", " on mamba2"), ("quantized", " with quantized weights")] {
        let line = format!("fuzz --a {} --family llama,mamba2 --vary future --runs 300", planted(&sandbox, fault));
        let result = sandbox.run(&format!("{line} --max-findings 1 {SHORT}")).exits(1).json();
        assert_eq!(titles(&result, "new"), [format!("Crash in llama_decode{kind}")]);
    }
}

#[test]
#[ignore = "takes minutes; scripts/slow-tests runs it"]
fn a_build_that_runs_nothing_is_a_finding_in_every_command() {
    let (sandbox, sound) = (Sandbox::new(), build(9222));
    let saved = repository().join("corpora/regressions/copy-window/wrong-8579b4548f2a");
    let saved = saved.display();
    for fault in ["crash", "load", "unloadable"] {
        let broken = planted(&sandbox, fault);
        for sides in [
            format!("--a {broken}"),
            format!("--a {sound} --b {broken}"),
            format!("--a '{broken} -t 1' --b '-t 2'"),
            format!("--a {broken} --base {sound}"),
        ] {
            sandbox.run(&format!("fuzz {sides} --runs 5 --max-findings 1 --shrink-time 0 {SHORT}")).exits(1);
        }
        sandbox.run(&format!("replay {saved} --build {broken}")).exits(1);
        let bisected = sandbox.run(&format!("bisect {saved} {broken} {broken} --json")).exits(1).json();
        assert_eq!(bisected["first_bad"], broken.as_str());
        // Both builds have it, but nothing was compared.
        sandbox.run(&format!("fuzz --a {broken} --base {broken} --runs 5 {SHORT}")).exits(125);
    }
}

#[test]
fn an_architecture_that_one_of_two_builds_lacks_is_a_finding_only_if_it_was_asked_for() {
    let sandbox = Sandbox::new();
    let sides = format!("--a {} --b {} --expect close", build(9222), build(7126));
    let model = sandbox.model("qwen35", "f32");
    for asked in ["--family qwen35".to_owned(), format!("-m {model}")] {
        let result = sandbox.run(&format!("fuzz {sides} {asked} --runs 3 --max-findings 1 {SHORT}")).exits(1).json();
        assert!(titles(&result, "new")[0].contains("unknown model architecture"), "{result}");
    }
    sandbox.run(&format!("fuzz --a {} --family qwen35 --runs 3 {SHORT}", build(7126))).exits(125);
}

#[test]
fn a_shrunk_neighbour_finding_is_identical_on_the_fixed_build() {
    let sandbox = Sandbox::new();
    let line = format!("fuzz --a {} --family mamba2 --vary neighbour --runs 5 {SHORT}", planted(&sandbox, "mamba2"));
    let path = sandbox.run(&line).exits(1).json()["findings"][0]["path"].take();
    let replayed = sandbox.run(&format!("replay {path} --build {} --json", build(9222))).exits(0).json();
    assert_eq!(replayed["cases"][0]["verdict"], "identical");
}

#[test]
fn blas_may_round_by_thread_count() {
    let line = format!("fuzz --a {} --vary threads --family llama,qwen3 --runs 150 --seed 1 --json", build(9222));
    let result = Sandbox::new().run(&format!("{line} -- -c 64 -ub 64 -fa off")).exits(0).json();
    assert_eq!(result["comparisons"], 150);
}

#[test]
fn a_build_that_always_hangs_leaves_its_case_unconfirmed_and_is_not_clean() {
    let sandbox = Sandbox::new();
    let line = format!("fuzz --a {} --time 0 --shrink-time 0 {SHORT}", planted(&sandbox, "spin"));
    let result = sandbox.run(&line).exits(125).json();
    assert!(result["unconfirmed"] == 1 && result["warnings"][0].to_string().contains("in time"), "{result}");
    assert_eq!(sandbox.path("crashes/unconfirmed").read_dir().unwrap().count(), 1);
}

#[test]
fn data_txt_shows_the_fault_in_the_stock_tool_on_the_users_own_model() {
    let (sandbox, prefix, model) = (Sandbox::new(), build(9222), smollm2("q8_0"));
    let line = format!(
        "fuzz -m {model} --a '{prefix} -fa off' --b '-fa on' --max-tokens 64 --runs 5 --seed 1 --max-findings 1 --json"
    );
    let found = sandbox.run(&line).exits(1);
    let data = sandbox.path(found.json()["findings"][0]["path"].as_str().unwrap()).join("data.txt");
    let perplexities = ["side A", "side B"].map(|side| {
        let printed = found.stderr.lines().find_map(|line| line.trim().strip_prefix(side)).unwrap();
        let mut stock = Command::new(format!("{prefix}/bin/llama-perplexity"));
        stock.args(["-m", &model, "-f"]).arg(&data).args(printed.split_whitespace().skip(1));
        // On a busy machine, the tool can lose the end of its output and still exit 0.
        let mut outputs = (0..50).map(|_| Outcome::of(&mut stock).exits(0).stdout);
        outputs.find_map(|stdout| Some(stdout.split_once("[1]")?.1.split_once(',')?.0.to_owned())).unwrap()
    });
    assert_ne!(perplexities[0], perplexities[1]);
}
