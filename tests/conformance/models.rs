//! Generated models and twins under stock llama.cpp tools.

use std::collections::BTreeSet;
use std::process::Command;

use crate::common::{Outcome, Sandbox};
use crate::fetched::{build, planted, smollm2};

fn stock(sandbox: &Sandbox, number: u32, tool: &str, arguments: &str) -> Outcome {
    let mut command = Command::new(format!("{}/bin/{tool}", build(number)));
    command.args(shlex::split(arguments).unwrap()).current_dir(sandbox.path("."));
    Outcome::of(command.env("OMP_WAIT_POLICY", "passive").env("GGML_NO_BACKTRACE", "1"))
}

#[track_caller]
fn assert_stock_perplexity_is_finite(sandbox: &Sandbox, number: u32, model_and_flags: &str) {
    let arguments = format!("-m {model_and_flags} -f prose.txt -c 32 -b 32 -t 1 --chunks 1");
    // On a busy machine, the tool can lose the end of its output and still exit 0.
    let printed = (0..50).find_map(|_| {
        let stdout = stock(sandbox, number, "llama-perplexity", &arguments).exits(0).stdout;
        Some(stdout.split_once("[1]")?.1.split_once(',')?.0.parse::<f64>().unwrap())
    });
    assert!(
        printed.is_some_and(|perplexity| (100.0..1e6).contains(&perplexity)),
        "{model_and_flags} on {number}: {printed:?}"
    );
}

#[test]
fn every_family_runs_under_stock_perplexity_in_the_common_types() {
    let sandbox = Sandbox::new();
    for family in sandbox.families() {
        for weights in ["f32", "f16", "q8_0", "q4_0"] {
            assert_stock_perplexity_is_finite(&sandbox, 9222, &sandbox.model(&family, weights));
        }
    }
}

#[test]
fn every_architecture_that_9222_teaches_runs_under_its_stock_perplexity() {
    let sandbox = Sandbox::new();
    let listed = sandbox.run(&format!("model list --build {} --json", build(9222))).exits(0).json();
    let families: Vec<String> = serde_json::from_value(listed["families"].clone()).unwrap();
    assert!(families.len() > 85, "{listed}");
    for family in &families[sandbox.families().len()..] {
        sandbox.run(&format!("model new {family} --build {} -o {family}.gguf", build(9222))).exits(0);
        // No model of this one survives flash attention: see plm-flash-attention in docs/llama-cpp-bugs.md.
        let flags = if family == "plm" { "-fa off" } else { "" };
        assert_stock_perplexity_is_finite(&sandbox, 9222, &format!("{family}.gguf {flags}"));
    }
}

const NEW_ARCHITECTURE: (&str, &str) = ("\0lfm2moe\0", "\0zebra12\0");
const NEW_KEY: (&str, &str) = ("%s.leading_dense_block_count\0", "%s.zebra_stripes_before_size\0");

/// Build 9222 as a fork would have it, with names that nobody knows.
fn fork(sandbox: &Sandbox, renames: &[(&str, &str)]) -> String {
    let prefix = planted(sandbox, "none");
    let libraries = std::fs::read_dir(format!("{prefix}/lib")).unwrap().map(|entry| entry.unwrap().path());
    let library = libraries.into_iter().find(|path| path.to_string_lossy().contains("libinner")).unwrap();
    let mut code = std::fs::read(&library).unwrap();
    for (old, new) in renames {
        let at = code.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
        code[at..][..new.len()].copy_from_slice(new.as_bytes());
    }
    std::fs::write(library, code).unwrap();
    prefix
}

#[test]
fn a_forks_own_architecture_is_fuzzed_first_against_a_base() {
    let sandbox = Sandbox::new();
    let fork = fork(&sandbox, &[NEW_ARCHITECTURE]);
    let line =
        format!("fuzz --a {fork} --base {} --vary ubatch --max-tokens 16 --runs 40 --seed 1 -j 1 --json", build(9222));
    let families = &sandbox.run(&line).exits(0).json()["coverage"]["families"];
    assert!(families["zebra12"].as_u64().unwrap() > 0, "{families}");
}

#[test]
fn a_forks_own_architecture_takes_its_users_keys() {
    let sandbox = Sandbox::new();
    let fork = fork(&sandbox, &[NEW_ARCHITECTURE, NEW_KEY]);
    let experts = |keys: &str| {
        let made = sandbox.run(&format!("model new zebra12 --build {fork} -o m.gguf --json {keys}")).exits(0).json();
        made["recipe"]["blueprint"]["tensors"].get("blk.0.ffn_up_exps.weight").is_some()
    };
    assert!(experts("") && !experts("--key zebra12.zebra_stripes_before_size=int:1"));
}

#[test]
fn a_build_that_is_too_old_to_teach_says_so_and_borrows_a_named_family() {
    let sandbox = Sandbox::new();
    let listing = sandbox.run(&format!("model list --build {}", build(5649))).exits(0);
    assert!(
        listing.stderr.contains("older than")
            && listing.stdout.contains("llama")
            && !listing.stdout.contains("gpt-oss")
    );
    let line =
        format!("fuzz --a {} --family qwen2 --vary threads --max-tokens 16 --runs 10 --seed 1 --json", build(5649));
    assert_eq!(sandbox.run(&line).exits(0).json()["coverage"]["families"]["qwen2"], 10);
}

#[test]
fn every_family_runs_in_the_oldest_build_that_has_its_architecture() {
    let sandbox = Sandbox::new();
    for family in sandbox.families() {
        let oldest = match family.as_str() {
            "gpt-oss" | "glm4moe" | "granitehybrid" | "mamba2" | "lfm2" => 6191,
            "qwen3next" => 7880,
            "qwen35" => 8224,
            "gemma4" => 8646,
            _ => 5649,
        };
        assert_stock_perplexity_is_finite(&sandbox, oldest, &sandbox.model(&family, "f32"));
    }
}

/// Each tensor's name without its layer, and its type, as llama.cpp's own quantizer lists them.
fn tensor_types(sandbox: &Sandbox, model: &str) -> BTreeSet<(String, String)> {
    let log =
        stock(sandbox, 9222, "llama-quantize", &format!("--dry-run --allow-requantize {model} q8_0")).exits(0).stderr;
    let tensors = log.lines().filter_map(|line| {
        let role = line.split_once(".weight")?.0.rsplit(['.', ' ']).next()?;
        Some((role.to_owned(), line.split_once("type = ")?.1.split_once(',')?.0.trim().to_owned()))
    });
    tensors.collect()
}

#[test]
fn the_twin_of_smollm2_is_small_keeps_its_tensor_types_and_runs() {
    let (sandbox, original) = (Sandbox::new(), smollm2("q4_k_m"));
    sandbox.run(&format!("model twin {original} -o twin.gguf")).exits(0);
    assert!(sandbox.path("twin.gguf").metadata().unwrap().len() < 10_000_000);
    let types = tensor_types(&sandbox, &original);
    assert!(["q4_K", "q6_K"].iter().all(|name| types.contains(&("ffn_down".into(), name.to_string()))), "{types:?}");
    assert_eq!(tensor_types(&sandbox, "twin.gguf"), types);
    assert_stock_perplexity_is_finite(&sandbox, 9222, "twin.gguf");
}

#[test]
fn twins_of_a_hybrid_and_of_a_mixture_run_after_stock_tools_quantize_and_split_them() {
    let sandbox = Sandbox::new();
    for (family, shape) in [("granitehybrid", "ssm_heads_per_group=8"), ("qwen3moe", "width=256 --set experts=16")] {
        let shape = format!("--set layers=8 --set feed_forward=256 --set {shape}");
        sandbox.run(&format!("model new {family} -o whole.gguf --type f16 {shape}")).exits(0);
        stock(&sandbox, 9222, "llama-quantize", "whole.gguf quantized.gguf q4_k_m 1").exits(0);
        stock(&sandbox, 9222, "llama-gguf-split", &format!("--split-max-tensors 60 quantized.gguf {family}")).exits(0);
        sandbox.run(&format!("model twin {family}-00001-of-00002.gguf -o twin.gguf")).exits(0);
        assert_eq!(tensor_types(&sandbox, "twin.gguf"), tensor_types(&sandbox, "quantized.gguf"), "{family}");
        assert_stock_perplexity_is_finite(&sandbox, 9222, "twin.gguf");
    }
}
