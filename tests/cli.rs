//! `perplexity` and `compare`, and what every command says to bad input.

mod common;

use common::{Outcome, Sandbox};

#[test]
fn one_chunk_is_enough_and_its_bits_are_its_perplexity() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    sandbox.write("short.txt", "0123456789");
    let chunks =
        sandbox.run(&format!("perplexity -m {model} -f short.txt -c 8 --json")).exits(0).json()["chunks"].clone();
    let bits = u64::from_str_radix(chunks[0]["bits"].as_str().unwrap(), 16).unwrap();
    assert_eq!((chunks.as_array().unwrap().len(), chunks[0]["perplexity"].as_f64()), (1, Some(f64::from_bits(bits))));
    let printed = sandbox.run(&format!("perplexity -m {model} -f short.txt -c 8")).exits(0).stdout;
    assert!(printed.starts_with(&format!("[1]{:.4},\nFinal estimate: PPL = ", f64::from_bits(bits))), "{printed}");
}

#[test]
fn a_text_reaches_llama_cpp_byte_for_byte_but_for_one_last_newline() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let run = |bytes: &[u8]| {
        sandbox.write("t", bytes);
        sandbox.run(&format!("perplexity -m {model} -f t -c 3 -b 3 --json")).exits(0)
    };
    let tokens = |bytes: &[u8]| run(bytes).json()["tokens"].as_u64().unwrap();
    let plain = tokens(b"x;y;z");
    assert_eq!([tokens(b"x;y;z\n"), tokens(b"x;y;z\n\n"), tokens(b"x;y;z\r\n")], [plain, plain + 1, plain + 1]);
    assert_eq!(tokens(b"\xef\xbb\xbfx;y;z"), plain + 3);
    assert!(tokens(b"x;y;z\xe9") > plain);
    assert!(run(b"\xff\xfex\0;\0y\0;\0z\0").stderr.contains("UTF-16"));
}

#[test]
fn compare_gives_the_verdict_its_figures_and_its_exit_code() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let compare =
        |rest: &str| sandbox.run(&format!("compare -m {model} -f prose.txt --json {rest} -- -c 64 --chunks 2"));

    let same = compare("--a '-t 1 -fa off' --b '-t 3 -fa off'").exits(0).json();
    assert_eq!((&same["verdict"], &same["a"]["chunks"]), (&"identical".into(), &same["b"]["chunks"]));

    let rounding = compare("--a '-fa off' --b '-fa on'").exits(1).json();
    assert_eq!(rounding["verdict"], "rounding");
    assert_eq!(rounding["difference"]["first"], serde_json::json!({"chunk": 1, "position": 32}));
    assert!(rounding["noise"]["yardstick"]["median"].as_f64().unwrap() > 0.0);
    compare("--a '-fa off' --b '-fa on' --expect close").exits(0);

    let wrong = compare("--a '' --b '--rope-freq-base 20' --expect close").exits(1).json();
    assert_eq!(wrong["verdict"], "wrong");
    assert!(wrong["difference"]["top1_flips"].as_u64().unwrap() > 0);

    let nan = "--override-kv llama.attention.layer_norm_rms_epsilon=float:nan";
    let broken = compare(&format!("--a '' --b '{nan}'")).exits(1).json();
    assert!(broken["verdict"] == "non-finite" || broken["verdict"] == "crash", "{broken}");
    assert_eq!(compare(&format!("--a '{nan}' --b '{nan}'")).exits(125).json()["shared"], true);

    let tokens = compare("--a '' --b '--override-kv tokenizer.ggml.add_bos_token=bool:false'").exits(1).json();
    assert_eq!(tokens["verdict"], "tokens");
    assert_eq!(compare("--a '' --b '--override-kv llama.block_count=int:9'").exits(1).json()["verdict"], "refused");
}

#[test]
fn llama_cpps_log_is_shown_only_on_request() {
    let sandbox = Sandbox::new();
    let line = format!("perplexity -m {} -f prose.txt -c 16 --chunks 1", sandbox.model("llama", "f32"));
    assert_eq!(sandbox.run(&line).exits(0).stderr, "");
    assert!(sandbox.run(&format!("{line} --verbose")).exits(0).stderr.contains("n_ubatch"));
}

#[test]
fn settings_in_the_environment_are_not_let_in_unseen() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("fuzz --vary ubatch --family llama --runs 1 --log log");
    Outcome::of(command.env("GGML_CPU_DISABLE_FUSION", "1")).exits(0);
    assert!(std::fs::read_to_string(sandbox.path("log")).unwrap().contains("GGML_CPU_DISABLE_FUSION=1"));
}

#[test]
fn bad_input_gets_one_line_that_names_the_cause() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let bytes = std::fs::read(sandbox.path(&model)).unwrap();
    sandbox.write("cut.gguf", &bytes[..bytes.len() - 100]);
    for command in
        ["fuzz", "perplexity -f prose.txt", "compare -f prose.txt --a '' --b ''", "shrink -f prose.txt --a '' --b ''"]
    {
        sandbox.run(&format!("{command} -m gone.gguf")).refuses(&["gone.gguf", "No such file"]);
        sandbox.run(&format!("{command} -m cut.gguf")).refuses(&["cut.gguf", "cut"]);
        sandbox.run(&format!("{command} -m prose.txt")).refuses(&["prose.txt", "GGUF"]);
        sandbox.run(&format!("{command} -m {model} -- --frobnicate")).refuses(&["unknown flag --frobnicate"]);
    }
    sandbox.run("fuzz --frobnicate").refuses(&["--frobnicate"]);
    sandbox.run("fuzz --out prose.txt/crashes").refuses(&["prose.txt/crashes"]);
    sandbox.run("fuzz -f gone.txt").refuses(&["gone.txt"]);
    sandbox.run("fuzz --a '-ub 0'").refuses(&["--a", "-ub"]);
    sandbox.run("fuzz --vary offload").refuses(&["offload", "no device"]);
    sandbox.run("fuzz --b '-t 2' --vary ubatch").refuses(&["--vary", "--b"]);
    sandbox.run("fuzz --a '-dev CUDA7'").refuses(&["CUDA7", "none"]);
    sandbox.run("fuzz --a '-ngl 0' --b '-ngl 99'").refuses(&["no GPU", "run alike"]);
    sandbox.run("fuzz -- --chunks 4000000000 -c 512").refuses(&["--max-tokens"]);
    sandbox.run("fuzz --a '-c 8' --b '-c 9'").refuses(&["same -c"]);
    sandbox.run(&format!("perplexity -m {model} -f prose.txt -c 9000")).refuses(&["9000", "lower -c"]);
    sandbox.run(&format!("perplexity -m {model} -f prose.txt -fa off -ctv q8_0")).refuses(&["flash attention"]);
}

#[test]
fn a_search_that_can_test_nothing_is_never_clean() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("mamba2", "f32");
    sandbox.run(&format!("fuzz -m {model} --a '-fa off' --b '-fa on' --runs 5")).refuses(&["no case can be drawn"]);
    let unloadable = sandbox.run(&format!("fuzz -m {model} --runs 5 -- --override-kv mamba2.block_count=int:9"));
    assert!(unloadable.exits(125).stderr.contains("load"));
}

#[test]
fn completions_and_the_man_page_know_every_command() {
    let sandbox = Sandbox::new();
    let (completions, man) = (sandbox.run("completions bash").exits(0).stdout, sandbox.run("man").exits(0).stdout);
    for command in ["fuzz", "shrink", "compare", "replay", "bisect", "perplexity", "model", "corpus"] {
        assert!(
            completions.contains(command) && man.contains(&format!(".SH PPLFUZZ {}", command.to_uppercase())),
            "{command}"
        );
    }
}

#[test]
fn the_librarys_example_runs() {
    let sandbox = Sandbox::new();
    let example = std::path::Path::new(env!("CARGO_BIN_EXE_pplfuzz")).with_file_name("examples/sweep_threads");
    let mut command = std::process::Command::new(example);
    command.args([sandbox.model("llama", "q4_0"), "prose.txt".into()]).current_dir(sandbox.path(""));
    let printed = Outcome::of(command.env("PPLFUZZ_CACHE", sandbox.path("cache"))).exits(0).stdout;
    assert_eq!(printed.matches("threads: identical").count(), 4);
}

#[test]
fn flash_attentions_long_f16_sum_over_a_repetitive_text_is_rounding() {
    let sandbox = Sandbox::new();
    let shape = "--set layers=1 --set experts=2 --set experts_used=2 --set head_size=96 --seed 1";
    sandbox.run(&format!("model new qwen3moe -o m.gguf {shape}")).exits(0);
    sandbox.write("run.txt", "я".repeat(2100));
    for (chunk, cache) in [(1000, "f16"), (1000, "f32"), (4000, "f16")] {
        let line = format!(
            "compare -m m.gguf -f run.txt --a '-ub 1' --b '-ub 66' --expect close --json -- -c {chunk} -b {chunk} --chunks 1 -fa on -t 1 -ctv {cache}"
        );
        assert!(sandbox.run(&line).exits(0).json()["difference"]["median_kl"].as_f64().unwrap() > 1e-5);
    }
}

#[test]
fn an_exception_from_llama_cpp_is_reported_in_its_own_words() {
    let sandbox = Sandbox::new();
    sandbox.write("t", b"the boat \xf5\x80\x80\x80 left at dawn");
    let line = format!("perplexity -m {} -f t -c 3 -b 3", sandbox.model("llama", "f32"));
    assert!(sandbox.run(&line).exits(1).stderr.contains("invalid codepoint"));
}
