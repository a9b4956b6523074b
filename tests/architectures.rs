//! Architectures that are learned from the built-in llama.cpp.

#![cfg(feature = "builtin")]

mod common;

use common::{Outcome, Sandbox};
use serde_json::Value;

fn listed(sandbox: &Sandbox) -> Value {
    sandbox.run("model list --build builtin --json").exits(0).json()
}

fn learned(sandbox: &Sandbox) -> Vec<String> {
    let all: Vec<String> = serde_json::from_value(listed(sandbox)["families"].clone()).unwrap();
    all[sandbox.families().len()..].to_vec()
}

/// Logits of deviation 2 over 320 tokens lose about 7.8 a token. Flat ones lose 5.8, and wild ones far more.
fn loss(sandbox: &Sandbox, model: &str) -> Result<f64, String> {
    let run = sandbox.run(&format!("perplexity -m {model} -f prose.txt -c 128 -t 1 --chunks 1 -fa off --json"));
    if run.code == 0 { Ok(run.json()["chunks"][0]["perplexity"].as_f64().unwrap().ln()) } else { Err(run.stderr) }
}

#[test]
fn over_a_hundred_architectures_run_with_lively_logits_and_so_do_their_twins() {
    let sandbox = Sandbox::new();
    let (families, mut failures) = (learned(&sandbox), Vec::new());
    // The second tells of its layers only once another key has the right value.
    assert!(families.len() > 100 && ["qwen35moe", "qwen4exp"].iter().all(|it| families.contains(&it.to_string())));
    for (family, weights) in families.iter().zip(["f32", "q8_0", "f16", "q4_0"].iter().cycle()) {
        let model = sandbox.model(family, weights);
        sandbox.run(&format!("model twin {model} -o twin.gguf")).exits(0);
        match (loss(&sandbox, &model), loss(&sandbox, "twin.gguf")) {
            (Ok(loss), Ok(_)) if (6.2..12.0).contains(&loss) => {}
            losses => failures.push(format!("{model} and its twin: {losses:?}")),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn what_is_left_out_is_named_with_its_cause() {
    let sandbox = Sandbox::new();
    let left_out = &listed(&sandbox)["left_out"];
    for encoder in ["bert", "t5", "llada"] {
        assert_eq!(left_out[encoder], "it is not causal");
    }
    assert!(left_out["clef"].as_str().unwrap().contains("clef.decision.block_count"), "{left_out}");
    sandbox.run("model new bert -o m.gguf").refuses(&["bert", "not causal"]);
    sandbox.run("fuzz --family clef").refuses(&["clef.decision.block_count", "--key"]);
    sandbox.run("fuzz --family alpaca").refuses(&["alpaca", "model list --build"]);
    sandbox.run("fuzz --key alpaca.rank=u32:2").refuses(&["alpaca.rank", "no architecture"]);
    sandbox.run("fuzz --key mpt.rank=2").refuses(&["mpt.rank", "TYPE:VALUE"]);
}

#[test]
fn options_choose_other_tensors_and_other_operations() {
    let sandbox = Sandbox::new();
    let audited = |options: &str| {
        sandbox.run(&format!("model new qwen2moe -o m.gguf {options}")).exits(0);
        let audit = sandbox.run("audit -m m.gguf --json -- -c 8").exits(0).json();
        (audit["checked"].as_u64().unwrap(), std::fs::read(sandbox.path("m.gguf")).unwrap())
    };
    let has = |file: &[u8], name: &str| file.windows(name.len()).any(|window| window == name.as_bytes());
    let [(plain, apart), (fused, together), (unbiased, _)] =
        ["", "--with fused_qkv", "--with no-attention-biases"].map(audited);
    assert!(has(&apart, "attn_q.weight") && has(&together, "attn_qkv.weight") && !has(&together, "attn_q.weight"));
    assert!(fused < plain && unbiased < plain, "{plain} {fused} {unbiased}");
    sandbox.run("model new qwen2moe -o m.gguf --with wings").refuses(&["wings", "fused_qkv"]);
}

#[test]
fn rope_covers_a_part_of_each_head_in_the_architectures_that_allow_it() {
    let sandbox = Sandbox::new();
    // Phi-3 also has a factor for each rotated pair.
    for family in ["stablelm", "phi3"] {
        for (option, rotated) in [("", 32), ("--with partial_rotation", 16)] {
            sandbox.run(&format!("model new {family} -o m.gguf --set head_size=32 {option}")).exits(0);
            sandbox.run("audit -m m.gguf -- -c 8").exits(0);
            let (file, key) = (std::fs::read(sandbox.path("m.gguf")).unwrap(), b"rope.dimension_count");
            let value = file.windows(key.len()).position(|window| window == key).unwrap() + key.len() + 4;
            assert_eq!(file[value], rotated, "{family} {option}");
        }
    }
    sandbox.run("model new qwen2moe -o m.gguf --with partial_rotation").refuses(&["partial_rotation"]);
}

/// This is `cogvlm-output-rows` in docs/llama-cpp-bugs.md.
#[test]
fn a_finding_on_a_learned_architecture_is_shrunk_and_replays_without_learning() {
    let sandbox = Sandbox::new();
    let found = sandbox
        .run("fuzz --family cogvlm --vary ubatch --max-tokens 32 --runs 20 --max-findings 1 --seed 1 -j 1 --json");
    let finding = &found.exits(1).json()["findings"][0];
    assert!(finding["title"].as_str().unwrap().contains("on cogvlm") && finding["chunk_tokens"] == 3, "{finding}");
    let mut replay = sandbox.command(&format!("replay {}", finding["path"]));
    Outcome::of(replay.env("PPLFUZZ_CACHE", sandbox.path("empty"))).exits(1);
    assert!(!sandbox.path("empty/architectures").exists());
}

#[test]
fn an_operation_that_no_hand_written_family_has_is_reached_through_the_learned_ones() {
    let line = "fuzz --op RWKV_WKV6 --vary kernels --max-tokens 16 --runs 10 --seed 1 -j 1 --json";
    let families = &Sandbox::new().run(line).exits(0).json()["coverage"]["families"];
    assert_eq!(families["rwkv6"], 10, "{families}");
}

#[test]
fn a_model_that_sees_absolute_positions_is_not_blamed_for_a_shift() {
    let sandbox = Sandbox::new();
    let search = |families: &str| {
        sandbox.run(&format!(
            "fuzz --family {families} --type f32 --vary shift --max-tokens 24 --runs 120 --max-findings 1 --seed 1 -j 1 \
             --json -- -ctk f16 -ctv f16"
        ))
    };
    let verdicts = &search("starcoder,maincoder,hunyuan-dense").exits(0).json()["coverage"]["verdicts"];
    assert!(verdicts["rounding"].as_u64().unwrap() > 100, "{verdicts}");
    // This one sees relative positions alone, and llama.cpp rotates keys that it never rotated.
    search("baichuan").exits(1);
}

#[test]
fn rounding_that_a_model_amplifies_at_a_few_positions_is_no_fault() {
    for sample in common::repository().join("tests/samples/rounding").read_dir().unwrap() {
        let replay = Sandbox::new().run(&format!("replay {}", sample.unwrap().path().display())).exits(0);
        assert!(replay.stdout.starts_with("rounding"), "{}", replay.stdout);
    }
}

#[test]
fn bits_are_not_owed_where_healthy_kernels_choose_their_path_by_the_threads_or_by_other_tokens() {
    for aim in [
        "--family deepseek4 --type f32 --vary threads --max-tokens 8 --runs 12 -- -fa on -ub 1 -ctk f16 -ctv f16",
        "--family llama-moe --type q3_k --set experts=3 --set feed_forward=256 --vary future --runs 100 -- -c 32 -ub 32",
    ] {
        let clean = Sandbox::new().run(&format!("fuzz --seed 1 -j 1 --json {aim}")).exits(0).json();
        assert!(clean["coverage"]["verdicts"]["rounding"].as_u64().unwrap() > 0, "{aim}");
    }
}
