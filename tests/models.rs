//! Generated models and twins, run on the built-in llama.cpp.

#![cfg(feature = "builtin")]

mod common;

use std::fs;
use std::ops::Range;

use common::{Outcome, Sandbox};

const CHUNK: usize = 64;

fn perplexity(sandbox: &Sandbox, model: &str, text: &str) -> Outcome {
    sandbox.run(&format!("perplexity -m {model} -f {text} -c {CHUNK} -t 1 --chunks 4 --json"))
}

/// Each chunk's mean NLL, which is finite or the command fails.
#[track_caller]
fn losses(sandbox: &Sandbox, model: &str, text: &str) -> Vec<f64> {
    let result = perplexity(sandbox, model, text).exits(0).json();
    result["chunks"].as_array().unwrap().iter().map(|chunk| chunk["perplexity"].as_f64().unwrap().ln()).collect()
}

fn largest_change(before: &[f64], after: &[f64]) -> f64 {
    before.iter().zip(after).map(|(before, after)| (before - after).abs()).fold(0.0, f64::max)
}

/// Logits of deviation 2 over 320 tokens lose about 7.8 a token. Flat ones lose 5.8, and wild ones far more.
#[track_caller]
fn assert_runs_with_lively_logits(sandbox: &Sandbox, model: &str) {
    let losses = losses(sandbox, model, "prose.txt");
    let mean = losses.iter().sum::<f64>() / losses.len() as f64;
    assert!((6.4..11.0).contains(&mean), "{model} loses {losses:?}");
}

/// Where a generated model keeps each layer's weights. Its tensors lie in the order of their entries in the header.
fn layer_ranges(gguf: &[u8]) -> Vec<Range<usize>> {
    let number =
        |at: usize, size: usize| gguf[at..at + size].iter().rfold(0, |sum, byte| sum << 8 | usize::from(*byte));
    let mut at = gguf.windows(6).position(|window| window == b"blk.0.").unwrap() - 8;
    let mut starts = Vec::new();
    while gguf[at + 8..].starts_with(b"blk.") {
        let name = &gguf[at + 8..at + 8 + number(at, 8)];
        at += 8 + name.len();
        at += 4 + 8 * number(at, 4) + 4;
        if name.starts_with(format!("blk.{}.", starts.len()).as_bytes()) {
            starts.push(number(at, 8));
        }
        at += 8;
    }
    let bounds: Vec<usize> = starts.iter().map(|start| start + at.next_multiple_of(32)).chain([gguf.len()]).collect();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

#[test]
fn every_family_runs_in_the_common_types() {
    let sandbox = Sandbox::new();
    let (families, listing) = (sandbox.families(), sandbox.run("model list").exits(0).stdout);
    assert!(families.len() >= 15);
    for family in families {
        assert!(listing.contains(&family));
        for weights in ["f32", "f16", "q8_0", "q4_0"] {
            assert_runs_with_lively_logits(&sandbox, &sandbox.model(&family, weights));
        }
    }
}

#[test]
fn every_type_holds_nearly_the_same_weights() {
    let sandbox = Sandbox::new();
    let shape = "--set width=256 --set feed_forward=256";
    sandbox.run(&format!("model new llama -o exact.gguf {shape}")).exits(0);
    // The types after these hold places in a grid, or too few bits to follow the others.
    let types = sandbox.run("model list --json").json()["types"].clone();
    for weights in types.as_array().unwrap().iter().take_while(|weights| *weights != "iq3_s") {
        let made =
            sandbox.run(&format!("model new llama -o typed.gguf --type {weights} {shape} --json")).exits(0).json();
        assert_eq!(made["facts"]["weights"], *weights);
        // Each bit halves the error, and so quarters the divergence. Unrelated weights diverge by about 4.
        let limit = (80.0 / 4f64.powf(made["facts"]["coarsest_bits"].as_f64().unwrap())).clamp(1e-3, 1.5);
        let divergence = divergence(&sandbox, "exact.gguf", "typed.gguf");
        assert!(divergence < limit, "{weights} diverges from f32 by {divergence}");
    }
}

/// The mean KL divergence between two models.
fn divergence(sandbox: &Sandbox, a: &str, b: &str) -> f64 {
    let line = format!("compare -f prose.txt --a '-m {a}' --b '-m {b}' --json -- -c {CHUNK} -t 1 --chunks 2");
    sandbox.run(&line).json()["difference"]["mean_kl"].as_f64().unwrap()
}

#[test]
fn at_most_one_in_a_hundred_of_the_mutators_shapes_fails_to_run() {
    const SHAPES: usize = 510;
    let sandbox = Sandbox::new();
    let mut failures = Vec::new();
    for (seed, family) in sandbox.families().iter().cycle().take(SHAPES).enumerate() {
        let made = sandbox.run(&format!("model new {family} -o m.gguf --random --mutate {} --seed {seed}", seed % 4));
        let shape = made.exits(0).stdout;
        let run = sandbox.run("perplexity -m m.gguf -f prose.txt -c 16 -b 16 -t 1 --chunks 1");
        if run.code != 0 {
            failures.push(shape + &run.stderr);
        }
    }
    assert!(failures.len() <= SHAPES / 100, "{}", failures.concat());
}

#[test]
fn an_early_token_changes_later_logits_in_every_family() {
    let sandbox = Sandbox::new();
    // Capitals are a token each, so the two texts differ in one token a chunk, 28 or more before any that is scored.
    let mut text = fs::read(sandbox.path("prose.txt")).unwrap().to_ascii_uppercase();
    text.retain(u8::is_ascii_alphabetic);
    sandbox.write("before.txt", &text);
    text.iter_mut().skip(3).step_by(CHUNK).for_each(|letter| *letter = b'#');
    sandbox.write("after.txt", &text);
    for family in sandbox.families() {
        let model = sandbox.model(&family, "f32");
        let change = largest_change(&losses(&sandbox, &model, "before.txt"), &losses(&sandbox, &model, "after.txt"));
        // Rounding moves an F32 model's loss by about 1e-4.
        assert!(change > 3e-3, "{family} barely remembers: its loss moved by {change}");
    }
}

#[test]
fn every_layer_of_every_family_changes_the_output() {
    let sandbox = Sandbox::new();
    for family in sandbox.families() {
        let model = sandbox.model(&family, "f32");
        let made = sandbox.run(&format!("model new {family} -o other.gguf --seed 1 --json")).exits(0).json();
        let [own, other] = [model.as_str(), "other.gguf"].map(|name| fs::read(sandbox.path(name)).unwrap());
        let layers = layer_ranges(&own);
        assert_eq!(made["facts"]["layers"], layers.len());
        for (layer, range) in layers.into_iter().enumerate() {
            sandbox.write("spliced.gguf", [&own[..range.start], &other[range.clone()], &own[range.end..]].concat());
            let divergence = divergence(&sandbox, &model, "spliced.gguf");
            assert!(divergence > 0.1, "layer {layer} of {family} barely matters: {divergence}");
        }
    }
}

#[test]
fn large_activations_leave_the_cpu_backend_finite() {
    let sandbox = Sandbox::new();
    for (family, weights) in sandbox.families().iter().zip(["f16", "q4_1", "q8_0"].iter().cycle()) {
        sandbox.run(&format!("model new {family} -o {family}.gguf --type {weights} --large-activations")).exits(0);
        assert_runs_with_lively_logits(&sandbox, &format!("{family}.gguf"));
    }
}

#[test]
fn merges_shorten_prose_but_not_a_run_of_one_letter() {
    let sandbox = Sandbox::new();
    let prose_bytes = fs::metadata(sandbox.path("prose.txt")).unwrap().len();
    sandbox.write("run.txt", "a".repeat(300));
    for pre_tokenizer in ["gpt-2", "llama-bpe", "qwen2", "sentencepiece"] {
        sandbox.run(&format!("model new qwen3 -o m.gguf --pre-tokenizer {pre_tokenizer}")).exits(0);
        let tokens = |text| perplexity(&sandbox, "m.gguf", text).exits(0).json()["tokens"].as_u64().unwrap();
        assert_eq!(tokens("run.txt"), 300, "{pre_tokenizer}");
        assert!(tokens("prose.txt") < prose_bytes * 4 / 5, "{pre_tokenizer}");
    }
}

#[test]
fn each_other_kind_of_tokenizer_merges_prose_and_gives_a_perplexity() {
    let sandbox = Sandbox::new();
    let prose_bytes = fs::metadata(sandbox.path("prose.txt")).unwrap().len();
    for kind in ["gemma4", "t5", "rwkv", "plamo2", "bert", "kimi-k2"] {
        sandbox.run(&format!("model new qwen3 -o m.gguf --pre-tokenizer {kind}")).exits(0);
        let tokens = perplexity(&sandbox, "m.gguf", "prose.txt").exits(0).json()["tokens"].as_u64().unwrap();
        assert!((prose_bytes / 2..prose_bytes * 9 / 10).contains(&tokens), "{kind}: {tokens} of {prose_bytes}");
    }
}

#[test]
fn the_twin_of_a_deep_model_of_every_family_is_smaller_and_runs() {
    let sandbox = Sandbox::new();
    for family in sandbox.families() {
        let more = match family.as_str() {
            "gemma4" => "--set shared_kv_layers=5 --set per_layer_width=32 --set experts=16",
            "granitehybrid" | "gpt-oss" | "deepseek2" | "qwen3next" => "--set experts=32 --set experts_used=3",
            _ => "",
        };
        sandbox.run(&format!("model new {family} -o deep.gguf --type q4_0 --set layers=24 {more}")).exits(0);
        let twin = sandbox.run(&format!("model twin deep.gguf -o {family}.gguf --json")).exits(0).json();
        let (original, facts) = (&twin["original"], &twin["facts"]);
        assert!(facts["layers"].as_u64().unwrap() <= 6 && facts["experts"].as_u64().unwrap() <= 4, "{twin}");
        for kept in ["architecture", "width", "recurrent", "has_attention", "head_size_k", "window", "weights"] {
            assert_eq!(facts[kept], original[kept], "{kept} of {family}");
        }
        assert_runs_with_lively_logits(&sandbox, &format!("{family}.gguf"));
    }
}

#[test]
fn every_type_runs_over_its_whole_range_in_a_mix_and_as_a_twin() {
    let sandbox = Sandbox::new();
    let types = sandbox.run("model list --build builtin --json").json()["types"].clone();
    assert!(types.as_array().unwrap().len() >= 28 && !types.to_string().contains("f8_e4m3"), "{types}");
    for weights in types.as_array().unwrap() {
        sandbox.run(&format!("model new llama -o m.gguf --type {weights} --with whole_range")).exits(0);
        assert_runs_with_lively_logits(&sandbox, "m.gguf");
        sandbox.run(&format!("model new llama -o m.gguf --type {weights} --mix q8_0")).exits(0);
        sandbox.run("model twin m.gguf -o twin.gguf").exits(0);
        assert_runs_with_lively_logits(&sandbox, "twin.gguf");
    }
}

#[test]
fn outliers_change_every_family_and_leave_it_finite_in_f16() {
    let sandbox = Sandbox::new();
    for family in sandbox.families() {
        let plain = sandbox.model(&family, "f16");
        for options in ["norm_outliers,score_outliers", "down_outliers"] {
            sandbox.run(&format!("model new {family} -o m.gguf --type f16 --with {options}")).exits(0);
            assert_runs_with_lively_logits(&sandbox, "m.gguf");
            assert_ne!(fs::read(sandbox.path(&plain)).unwrap(), fs::read(sandbox.path("m.gguf")).unwrap());
        }
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    sandbox.run("model new alpaca -o m.gguf").refuses(&["alpaca", "qwen3next"]);
    sandbox.run("model new llama -o m.gguf --set window=8").refuses(&["no window", "head_size"]);
    sandbox.run("model new llama -o m.gguf --type q4_0 --set width=36").refuses(&["multiple of 32"]);
    sandbox.run("model new llama -o missing/m.gguf").refuses(&["missing/m.gguf"]);
    sandbox.run("model twin prose.txt -o m.gguf").refuses(&["prose.txt", "not a GGUF"]);
    sandbox.run(&format!("model twin {model} -o ./{model}")).refuses(&["the model itself"]);
    assert!(sandbox.run("model new llama -o m.gguf --type q9").exits(2).stderr.contains("q8_0"));
    assert!(!sandbox.path("m.gguf").exists());
}
