//! Histories of requests to a released llama-server.

use std::net::TcpStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::common::Sandbox;
use crate::common::unpacked::Unpacked;
use crate::fetched::build;

fn complete(text: u32, predict: u32, completions: u32) -> Value {
    json!({"complete": {"prompts": [{"text": text}], "predict": predict, "completions": completions}})
}

fn history(slots: u32, requests: &[Value]) -> Value {
    json!({"served": {"slots": slots, "requests": requests}})
}

/// The finding that these two histories give, unshrunk. `sides` must differ in their bits through llama.h.
fn served(sandbox: &Sandbox, model: &str, sides: &str, edit: impl FnOnce(&mut Value)) -> Unpacked {
    sandbox.write("text.txt", "a b c d e f g h i j k l m n o p q r s t u v w x y z ".repeat(80));
    let mut plain = Unpacked::of(sandbox, "shrink", &format!("-m {model} -f text.txt --shrink-time 0s {sides}"));
    edit(&mut plain.record["minimal"]["case"]);
    std::fs::write(plain.folder.join("finding.json"), plain.record.to_string()).unwrap();
    let folder = shlex::try_quote(plain.folder.to_str().unwrap()).unwrap();
    Unpacked::of(sandbox, "shrink", &format!("{folder} --build {} --shrink-time 0s --out served", build(9222)))
}

#[test]
fn the_script_sends_every_kind_of_request_as_pplfuzz_does() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let sides = format!("--a '{} -fa off' --b '-fa on' -- -c 40 -b 40 -t 1 --chunks 1", build(9222));
    let with_draft = |draft| json!({"text": 1, "draft": draft, "resumed": 20});
    let requests = [
        json!({"complete": {"prompts": [{"text": 25}, {"text": 9, "draft": 7}, {"text": 30}], "predict": 3, "completions": 1}}),
        json!({"save": {"slot": 0}}),
        json!({"erase": {"slot": 0}}),
        json!({"restore": {"slot": 1}}),
        json!({"complete": {"prompts": [with_draft(6)], "predict": 1, "completions": 1, "slot": 0}}),
        json!({"complete": {"prompts": [with_draft(1)], "predict": 2, "completions": 1, "slot": 0, "reuse": 4}}),
        complete(21, 19, 2),
        json!({"cancel": {"prompts": [{"text": 3}], "predict": 30, "completions": 1}}),
    ];
    let finding = served(&sandbox, &model, &sides, |case| {
        (case["a"]["route"], case["b"]["route"]) = (history(1, &[complete(21, 19, 1)]), history(3, &requests));
    });
    let printed = finding.script(&[&build(9222)]).exits(1).stdout;
    let worst: f64 =
        printed.split("of 19 positions; the worst is ").nth(1).unwrap().lines().next().unwrap().parse().unwrap();
    let seen = finding.record["minimal"]["comparison"]["difference"]["worst_kl"].as_f64().unwrap();
    assert!((worst / seen - 1.0).abs() < 0.05 && seen < 1e-4, "{printed} {seen}");
    assert!(finding.read("issue.md").contains("llama-server -m") && !finding.folder.join("repro.c").exists());
}

#[test]
#[ignore = "decodes 1,500 tokens many times; scripts/slow-tests runs it"]
fn two_completions_of_a_prompt_that_fills_the_window_cache_fail_on_a_server_with_its_default_flags() {
    let sandbox = Sandbox::new();
    sandbox.run("model new gpt-oss --set window=128 -o window.gguf").exits(0);
    // What a server takes for itself where no flag says otherwise.
    let sides = format!("--a '{} -fa off' --b '-fa on' -- -c 1504 -b 2048 -kvu --chunks 1", build(9222));
    let finding = served(&sandbox, "window.gguf", &sides, |case| {
        let alone = complete(1480, 24, 1);
        case["a"]["side"] = case["b"]["side"].clone();
        (case["relation"], case["expect"]) = ("server".into(), "close".into());
        case["b"]["route"] = history(4, &[complete(1500, 4, 2), alone.clone()]);
        case["a"]["route"] = history(1, &[alone]);
    });
    assert_eq!(finding.record["minimal"]["comparison"]["b"]["failure"]["message"], "HTTP 500");
    assert!(finding.script(&[&build(9222)]).exits(1).stdout.contains("side b: HTTP 500"));
}

#[test]
#[ignore = "searches for minutes; scripts/slow-tests runs it"]
fn an_abort_on_a_repeated_prompt_is_found_and_its_script_tells_the_builds_apart() {
    let sandbox = Sandbox::new();
    let search =
        format!("--a {} --engine server --family qwen35 --runs 100 --max-findings 1 --seed 1 -j 1", build(9222));
    let finding = Unpacked::of(&sandbox, "fuzz", &search);
    assert!(finding.record["minimal"]["case"]["b"]["route"]["served"]["requests"].as_array().unwrap().len() <= 2);
    assert!(finding.script(&[&build(9222)]).exits(1).stdout.contains("failed to remove sequence"));
    finding.script(&[&build(8646)]).exits(0);
}

#[test]
fn a_build_without_a_server_is_refused_by_name() {
    Sandbox::new().run("fuzz --engine server").refuses(&["builtin has no llama-server"]);
    let line = format!("fuzz --a {} --base builtin --vary server,server", build(9222));
    Sandbox::new().run(&line).refuses(&["builtin has no llama-server"]);
}

/// The process and port of a server that this process has started, once it listens.
fn server_of(parent: u32) -> Option<(u32, u16)> {
    std::fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
        let read = |name| std::fs::read_to_string(entry.path().join(name)).ok();
        read("status")?.contains(&format!("PPid:\t{parent}\n")).then_some(())?;
        let port = read("cmdline")?.split('\0').skip_while(|word| *word != "--port").nth(1)?.parse().ok()?;
        read("status").filter(|_| TcpStream::connect(("127.0.0.1", port)).is_ok())?;
        Some((entry.file_name().to_str()?.parse().ok()?, port))
    })
}

#[test]
fn no_server_or_port_outlives_a_killed_fuzzer() {
    let sandbox = Sandbox::new();
    let mut command =
        sandbox.command(&format!("fuzz --a {} --engine server --family llama --time 2m -j 1", build(9222)));
    let mut fuzzer = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let deadline = Instant::now() + Duration::from_secs(100);
    let found =
        std::iter::repeat_with(|| server_of(fuzzer.id())).take_while(|_| Instant::now() < deadline).flatten().next();
    // A stopped server can't end by itself, as when its history is over.
    let (server, port) = found.expect("a server");
    let _ = std::process::Command::new("kill").args(["-s", "STOP", &server.to_string()]).status();
    fuzzer.kill().and_then(|()| fuzzer.wait()).unwrap();
    let is_gone = || std::fs::read_to_string(format!("/proc/{server}/stat")).map_or(true, |stat| stat.contains(") Z "));
    while !is_gone() || TcpStream::connect(("127.0.0.1", port)).is_ok() {
        assert!(Instant::now() < deadline, "the server is still there");
        std::thread::sleep(Duration::from_millis(10));
    }
}
