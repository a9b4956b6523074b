//! Real kernel bugs of old builds, found by the audit with no second side, and saved as the operation alone.

use std::process::Command;

use crate::common::unpacked::Unpacked;
use crate::common::{Outcome, Sandbox};
use crate::fetched::{build, fetched, listed_bugs, planted, smollm2};
use crate::reports::assert_loads_alone;

const SEARCH: &str = "--vary kernels --max-tokens 32 --runs 500 --seed 1 -j 1 --max-findings 1 --shrink-time 10s";

fn wrong_operation(sandbox: &Sandbox, number: u32, op: &str) -> Unpacked {
    let finding = Unpacked::of(sandbox, "fuzz", &format!("--a {} --op {op} {SEARCH}", build(number)));
    assert_eq!(finding.record["explanation"]["operation"]["node"]["op"], op);
    finding
}

/// Every configuration of that build is wrong alike.
#[test]
fn the_mamba2_bug_is_found_on_one_build_and_its_operation_shows_it_on_ggml_alone() {
    let finding = wrong_operation(&Sandbox::new(), 6191, "SSM_SCAN");
    assert!(finding.operation(&build(6191)).exits(1).stdout.contains("SSM_SCAN on CPU"));
    finding.operation(&build(6441)).exits(0);
    assert!(finding.script(&[&build(6191)]).exits(125).stdout.contains("repro.c"));
    assert!(assert_loads_alone(&finding.folder.join("report.html")).contains("Wrong values by column and row"));
}

#[test]
fn the_operation_of_the_rwkv7_bug_keeps_the_threads_that_it_needs() {
    let finding = wrong_operation(&Sandbox::new(), 8224, "RWKV_WKV7");
    finding.operation(&build(8224)).exits(1);
    finding.operation(&build(8646)).exits(0);
}

#[test]
fn healthy_kernels_pass_on_a_build_with_blas_and_on_a_real_model() {
    let sandbox = Sandbox::new();
    let search = "--vary kernels --max-tokens 64 --runs 150 --seed 1 --json";
    let line = format!("fuzz --a {} {search} {}", build(9222), listed_bugs());
    let nodes = &sandbox.run(&line).exits(0).json()["coverage"]["nodes"];
    assert!(nodes["checked"].as_u64().unwrap() > 19 * nodes["unchecked"].as_u64().unwrap() + 10_000, "{nodes}");
    for weights in ["f16", "q8_0", "q4_k_m"] {
        let audit = sandbox.run(&format!("audit -m {} --json -- -c 16", smollm2(weights))).exits(0).json();
        assert_eq!(audit["unchecked"], 0, "{audit}");
    }
}

#[test]
fn the_repacked_weights_of_every_part_of_a_split_model_are_checked() {
    let sandbox = Sandbox::new();
    let mut split = Command::new(format!("{}/bin/llama-gguf-split", build(9222)));
    Outcome::of(split.args(["--split-max-tensors", "200", &smollm2("q4_k_m")]).arg(sandbox.path("m"))).exits(0);
    let audit = sandbox.run("audit -m m-00001-of-00002.gguf --json -- -c 16").exits(0).json();
    assert_eq!(audit["unchecked"], 0, "{audit}");
}

#[test]
fn an_input_that_is_still_on_its_way_from_another_backend_is_waited_for() {
    let sandbox = Sandbox::new();
    sandbox.run("model new llama -o model.gguf").exits(0);
    let audit = sandbox.run(&format!("audit -m model.gguf --a {} --op MUL --json", planted(&sandbox, "late")));
    assert!(audit.exits(0).json()["ops"][0]["nodes"].as_u64().unwrap() > 0);
}

#[test]
#[ignore = "compiles ggml; scripts/slow-tests runs it"]
fn test_backend_ops_of_1_0_0_runs_an_exported_operation() {
    let sandbox = Sandbox::new();
    let product = "--family deepseek2 --type q4_0 --set heads_per_kv_head=1 --set head_size=32";
    let findings =
        [Unpacked::of(&sandbox, "fuzz", &format!("{product} {SEARCH}")), wrong_operation(&sandbox, 6191, "SSM_SCAN")];
    for finding in findings {
        let operation = &finding.record["explanation"]["operation"];
        let mut program = Command::new(fetched("backend-ops/test-backend-ops"));
        let issue = std::fs::read_to_string(finding.folder.join("issue.md")).unwrap();
        assert!(issue.contains("MALLOC_PERTURB_=255 test-backend-ops --test-file test-backend-ops.txt"), "{issue}");
        program.env("MALLOC_PERTURB_", "255");
        program.args(["-b", "CPU", "--test-file"]).arg(finding.folder.join("test-backend-ops.txt"));
        let printed = Outcome::of(&mut program).exits(0).stdout;
        let (op, shape) = (operation["ggml_op"].as_str().unwrap(), operation["output"]["shape"].to_string());
        assert!([op, &shape, "1/1 tests passed"].iter().all(|words| printed.contains(words)), "{shape} in {printed}");
    }
}
