//! `pplfuzz perplexity` against each build's own llama-perplexity.

use std::process::Command;

use crate::common::{Outcome, Sandbox};
use crate::fetched::{build, smollm2};

/// Gives the thread that writes the tool's log time to finish.
const LINGER: &str = "#include <unistd.h>\n__attribute__((destructor)) static void linger(void) { usleep(30000); }";

/// Compiles a shared library, and returns its path.
pub fn compile(sandbox: &Sandbox, name: &str, source: &str) -> String {
    sandbox.write("source.c", source);
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "source.c", "-o", name, "-ldl"]).current_dir(sandbox.path("."));
    Outcome::of(&mut compiler).exits(0);
    sandbox.path(name).display().to_string()
}

/// What the stock tool prints, in the two lines that `pplfuzz perplexity` prints.
fn stock_lines(sandbox: &Sandbox, number: u32, flags: &str) -> String {
    let mut command = Command::new(format!("{}/bin/llama-perplexity", build(number)));
    command.args(shlex::split(flags).unwrap()).current_dir(sandbox.path(".")).env("OMP_WAIT_POLICY", "passive");
    if !sandbox.path("linger.so").exists() {
        compile(sandbox, "linger.so", LINGER);
    }
    command.env("LD_PRELOAD", sandbox.path("linger.so"));
    let whole = (0..20).find_map(|_| {
        let Outcome { stdout, stderr, .. } = Outcome::of(&mut command).exits(0);
        let estimate = stderr[stderr.find("Final estimate")?..].lines().next()?;
        Some(format!("{}\n{estimate}\n", stdout[stdout.find("[1]")?..].trim_end()))
    });
    whole.unwrap_or_else(|| panic!("{number} never gave an estimate for {flags}"))
}

#[track_caller]
fn assert_same_digits(sandbox: &Sandbox, number: u32, flags: &str, engine: &str) {
    let ours = sandbox.run(&format!("perplexity {} {flags} --engine {engine}", build(number))).exits(0);
    assert_eq!(ours.stdout, stock_lines(sandbox, number, flags), "{number}, {engine} engine: {flags}");
}

/// Lists whose lengths share no factor, so that each config pairs their entries anew.
fn config(number: u32, index: usize, batchings: &[&str]) -> String {
    let (off, on) = if number < 6441 { ("", "-fa") } else { ("-fa off", "-fa on") };
    let attention = [
        String::new(),
        format!("{on} -ctk q8_0 -ctv q8_0"),
        format!("{off} -ctk f32 -ctv f32"),
        on.into(),
        format!("{off} -ctk q4_0"),
        format!("{off} -ctk bf16 -ctv bf16"),
        format!("{on} -ctk f32 -ctv f32"),
    ];
    let threads = ["-t 1", "-t 2", "-t 3 -tb 1"];
    let newer = |flag| if number < 6191 { "--no-op-offload" } else { flag };
    let others = [
        "",
        "--swa-full",
        newer("-kvu"),
        "--no-mmap -nkvo",
        "--rope-freq-base 5000 --rope-scale 2",
        newer("--no-repack -kvu --swa-full"),
        "--rope-scaling yarn --rope-freq-scale 0.25 --yarn-orig-ctx 64 --yarn-beta-fast 16",
        "-dev none -ngl 0",
        "--override-kv tokenizer.ggml.add_bos_token=bool:false",
        "--override-kv tokenizer.ggml.add_bos_token=bool:true",
        "--rope-scaling none -sm row",
    ];
    let words = [batchings[index % batchings.len()], &attention[index % 7], threads[index % 3], others[index % 11]];
    words.join(" ")
}

fn assert_generated_models_match(number: u32) {
    const BATCHINGS: &[&str] = &[
        "-c 64 -b 64 --chunks 3",
        "-c 32 -b 128 --chunks 7",
        "-c 100 -b 33 --chunks 2",
        "-c 17 -b 60 -ub 5 --chunks 4",
        "-c 3 -b 3 --chunks 5",
        "-c 257 -b 257 -ub 64 --chunks 1",
        "-c 40 -b 1 --chunks 2",
        "-c 33 -b 66 -ub 1 --chunks 3",
        "-c 129 -b 128 -ub 127",
        "-c 8 -b 256 -ub 31 --chunks 40",
        "-c 300 -b 600 --chunks 2",
        "-c 65 -b 200 -ub 32 --chunks 4 --swa-full",
        "",
    ];
    let sandbox = Sandbox::new();
    let prose = std::fs::read(sandbox.path("prose.txt")).unwrap();
    sandbox.write("text.txt", ["\u{feff}a\\n\0<s> é\r\n".as_bytes(), &prose, b"\n\n"].concat());
    let models = [("llama", "f16"), ("gemma3", "q8_0"), ("qwen3moe", "q4_0"), ("llama", "f32"), ("rwkv7", "f32")];
    let models = models.map(|(family, weights)| sandbox.model(family, weights));
    for index in 0..24 {
        let model = &models[index % models.len()];
        let mut flags = format!("-m {model} -f text.txt {}", config(number, index, BATCHINGS));
        if model.starts_with("rwkv7") {
            // Older builds leave heads uncomputed with more threads, and then don't agree with themselves.
            flags.push_str(" -t 1 -tb 1");
        }
        assert_same_digits(&sandbox, number, &flags, "library");
        if index % 4 == 1 {
            assert_same_digits(&sandbox, number, &flags, "tool");
        }
    }
}

#[test]
fn build_5649_prints_the_same_digits() {
    assert_generated_models_match(5649);
}

#[test]
fn build_6441_prints_the_same_digits() {
    assert_generated_models_match(6441);
}

#[test]
fn build_7880_prints_the_same_digits() {
    assert_generated_models_match(7880);
}

#[test]
fn build_9222_prints_the_same_digits() {
    assert_generated_models_match(9222);
}

#[test]
#[ignore = "takes about a minute; scripts/slow-tests runs it"]
fn build_9222_prints_the_same_digits_on_a_real_model() {
    const BATCHINGS: &[&str] = &[
        "-c 6 -b 6 --chunks 1",
        "-c 3 -b 6 --chunks 2",
        "-c 7 -b 3 --chunks 1",
        "-c 3 -b 7 -ub 2 --chunks 3",
        "-c 5 -b 5 -ub 1 --chunks 1",
    ];
    let sandbox = Sandbox::new();
    for index in 0..20 {
        let model = smollm2(["q8_0", "q4_k_m"][index % 2]);
        assert_same_digits(
            &sandbox,
            9222,
            &format!("-m {model} -f prose.txt {}", config(9222, index, BATCHINGS)),
            "library",
        );
    }
}

#[test]
fn the_built_in_engine_agrees_with_build_9222_in_f32() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let numbers =
        |lines: &str| -> Vec<f64> { lines.split([']', ',', ' ', '\n']).filter_map(|word| word.parse().ok()).collect() };
    for batching in ["-c 64 -b 64", "-c 64 -b 256", "-c 64 -b 24"] {
        let flags = format!("-m {model} -f prose.txt -fa off -ctk f32 -ctv f32 --chunks 6 {batching}");
        let ours = numbers(&sandbox.run(&format!("perplexity {flags}")).exits(0).stdout);
        let stock = numbers(&stock_lines(&sandbox, 9222, &flags));
        // Six running values, the estimate and its error.
        assert_eq!((ours.len(), stock.len()), (8, 8));
        assert!(ours.iter().zip(&stock).all(|(a, b)| (a / b - 1.0).abs() < 1e-5), "{batching}: {ours:?} {stock:?}");
    }
}
