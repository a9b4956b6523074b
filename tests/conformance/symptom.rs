//! From a command and a request, as a bug report has them, to the flag to change.

use std::process::Command;

use crate::common::{Outcome, Sandbox, repository};
use crate::fetched::{build, planted, smollm2};

fn server() -> String {
    format!("{}/bin/llama-server", build(9222))
}

fn fuzz(sandbox: &Sandbox, command: &str, options: &str) -> Outcome {
    Outcome::of(sandbox.command(&format!("fuzz --seed 1 -j 1 {options}")).args(["--a", command]))
}

#[test]
fn a_command_that_pins_its_own_trigger_ends_with_the_flag_to_change() {
    let sandbox = Sandbox::new();
    let (prefix, model) = (planted(&sandbox, "threads"), sandbox.model("llama", "q8_0"));
    std::fs::create_dir(format!("{prefix}/bin")).unwrap();
    std::fs::copy(server(), format!("{prefix}/bin/llama-server")).unwrap();
    let command = format!("env A=1 {prefix}/bin/llama-server -m {model} -c 4096 -t 8 -fa on --tools all --port 80");
    let printed = fuzz(&sandbox, &command, "--runs 1").exits(1).stdout;
    let [.., change, zip] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert!(change.starts_with("flag to change: -t (") && change.contains("wrong with -t 8,"), "{printed}");
    assert!(sandbox.path(zip.strip_prefix("attach to an issue: ").unwrap()).is_file());

    let varied = fuzz(&sandbox, &format!("{prefix} -t 8"), "--family llama --vary threads --runs 20 --out o --json");
    assert_eq!(varied.exits(1).json()["findings"][0]["relation"], "threads");
}

#[test]
fn a_healthy_server_runs_as_written_and_then_with_each_flag_varied() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "q8_0");
    let flags = "-c 600 -b 256 -ub 64 -t 2 -fa on -ctk q8_0 -np 3 -ctxcp 8 --image-min-tokens 9";
    let result = fuzz(&sandbox, &format!("{} -m {model} {flags}", server()), "-f prose.txt --runs 150 --json");
    let result = result.json();
    assert_eq!(result["warnings"][0], "left out, and so not tested: --image-min-tokens");
    let count = |relation: &str| result["coverage"]["relations"][relation].as_u64().unwrap();
    assert_eq!(count("given"), 5, "{result}");
    assert!(
        ["threads", "ubatch", "flash-attention", "cache-type", "interleave", "restore"]
            .map(count)
            .iter()
            .all(|it| *it > 0)
    );
    // This build has a real fault in shifting a quantized cache.
    assert!(result["findings"].as_array().unwrap().iter().all(|it| it["relation"] == "shift"), "{result}");
}

#[test]
fn a_fault_in_calls_that_the_command_never_makes_gets_no_flag_to_change() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let advice = |flags: &str| {
        let command = format!("{} -m {model} -ctk bf16 {flags}", server());
        fuzz(&sandbox, &command, "--vary shift --runs 1 --max-tokens 8 --json").exits(1).json()["advice"].clone()
    };
    assert!(advice("")["remark"].as_str().unwrap().contains("--context-shift"));
    let flags =
        Vec::from_iter(advice("--cache-reuse 64")["changes"].as_array().unwrap().iter().map(|it| it["flag"].clone()));
    assert_eq!(flags, ["--cache-reuse", "-ctk"]);
}

#[test]
fn nothing_that_side_b_asks_for_is_lost_in_silence() {
    let sandbox = Sandbox::new();
    let line = format!("compare -m {} -f prose.txt --a {} --b '{}", sandbox.model("llama", "f32"), server(), server());
    sandbox.run(&format!("{line} -m typo.gguf'")).refuses(&["typo.gguf"]);
    assert!(sandbox.run(&format!("{line} -np 4' -- -c 16")).exits(0).stderr.contains("not tested: -np"));
}

#[test]
fn commands_from_public_reports_run_or_get_a_message_that_names_the_cause() {
    let sandbox = Sandbox::new();
    let program = regex::Regex::new(r#"[^\s"'>]*(llama-(?:server|cli|completion|bench))(?:\.exe)?(["']?\s)"#).unwrap();
    let files = Vec::from_iter(std::fs::read_dir(repository().join("tests/samples/commands")).unwrap().flatten());
    assert!(files.len() >= 30);
    for file in files {
        let reported = std::fs::read_to_string(file.path()).unwrap();
        let command = program.replace(&reported, format!("{}/bin/$1$2", build(9222)));
        let outcome = fuzz(&sandbox, &command, "--family llama --type f16 --runs 1 --max-tokens 8");
        let has = |words: &[&str]| words.iter().any(|word| reported.contains(word));
        if has(&["--rpc"]) {
            outcome.refuses(&["--rpc", "doesn't list it"]);
        } else if has(&["llama serve", "$(nproc)"]) {
            // This build has no `llama`. tests/ports has one that does.
            outcome.refuses(&[if has(&["$("]) { "$(nproc)" } else { "there is no ./build/bin/llama" }]);
        } else if has(&["-dev ", "--device ", "-sm tensor", "--split-mode tensor"]) {
            outcome.refuses(&["has no device"]);
        } else {
            let notes = outcome.exits(0).stderr;
            assert_eq!(notes.contains("more words"), has(&["echo ", "venv)"]), "{reported}\n{notes}");
        }
    }
}

#[test]
fn a_model_of_the_hub_comes_from_the_cache_or_the_message_says_how_to_go_on() {
    let sandbox = Sandbox::new();
    let model = sandbox.path(&sandbox.model("mamba2", "q8_0"));
    let command = |repository: &str| format!("LLAMA_CACHE=hub {} -hf {repository}", server());
    std::fs::create_dir_all(sandbox.path("hub/models--org--tiny/snapshots/1")).unwrap();
    std::os::unix::fs::symlink(model, sandbox.path("hub/models--org--tiny/snapshots/1/tiny-Q8_0.gguf")).unwrap();
    let result = fuzz(&sandbox, &command("org/tiny:Q8_0"), "--runs 1 --json").exits(0).json();
    assert_eq!(result["coverage"]["families"]["mamba2"], 1);
    fuzz(&sandbox, &command("org/other"), "--runs 1").refuses(&["org/other", "run the command once", "--family"]);
}

#[test]
fn a_chat_request_has_the_tokens_that_llama_cpp_makes_of_its_prompt() {
    let sandbox = Sandbox::new();
    let request =
        r#"{"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why é?"}]}"#;
    let prompt = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWhy é?<|im_end|>\n<|im_start|>assistant\n";
    let mut tokenizer = Command::new(format!("{}/bin/llama-tokenize", build(9222)));
    let ids = Outcome::of(tokenizer.args(["-m", &smollm2("q8_0"), "--ids", "--log-disable", "-p", prompt])).exits(0);
    let tokens = ids.json().as_array().unwrap().len();
    let utf16 = Vec::from_iter(format!("\u{feff}{request}\r\n").encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [request.as_bytes(), &utf16] {
        sandbox.write("request.json", saved);
        let line =
            format!("compare -m {} -f request.json --a {} --b '' --json -- -c 16 -b 16", smollm2("q8_0"), build(9222));
        assert_eq!(sandbox.run(&line).exits(0).json()["a"]["tokens"], tokens);
    }
    sandbox.write("request.json", &request[..40]);
    sandbox.run("fuzz -f request.json").refuses(&["request.json", "not valid JSON"]);
}
