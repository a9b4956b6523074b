//! The Windows program under wine, on a llama.cpp that mingw has built.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;

use crate::common::{Outcome, Sandbox};
use crate::made::{cached, port, release};

const WINE: &str = "/usr/lib/wine/wine64";

fn program() -> String {
    format!("{}/pplfuzz.exe", release("x86_64-pc-windows-gnu"))
}

fn run(sandbox: &Sandbox, line: &str) -> Outcome {
    let mut command = Command::new(WINE);
    command.arg(program()).args(shlex::split(line).unwrap()).current_dir(sandbox.path("."));
    Outcome::of(command.env("PPLFUZZ_CACHE", sandbox.path("cache")))
}

/// As Windows names it.
fn build(name: &str) -> String {
    format!("Z:{}", port(name).replace('/', "\\"))
}

/// PowerShell doesn't run under wine. So it runs on Linux, and starts the Windows tool through a script.
fn powershell(sandbox: &Sandbox, finding: &str, name: &str) -> Outcome {
    sandbox.write("tool", format!("#!/bin/sh\nexec {WINE} {}/llama-perplexity.exe \"$@\"", port(name)));
    std::fs::set_permissions(sandbox.path("tool"), PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = Command::new(cached("powershell/bin/pwsh"));
    command.env("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1").current_dir(sandbox.path("."));
    Outcome::of(command.args(["-NoProfile", "-File", &format!("{finding}/repro.ps1"), "./tool"]))
}

/// Returns the finding's record.
fn assert_found_shrunk_and_replayed(fault: &str, options: &str, verdict: &str) -> Value {
    let (sandbox, faulty) = (Sandbox::new(), format!("windows-{fault}"));
    let search = format!("{options} --max-findings 1 --seed 1 --time 20m --shrink-time 10m --json");
    let mut finding =
        run(&sandbox, &format!("fuzz --a '{}' {search}", build(&faulty))).exits(1).json()["findings"][0].take();
    let path = finding["path"].as_str().unwrap().replace('\\', "/");
    finding["path"] = path.clone().into();
    let record = sandbox.stored(&finding);
    assert_eq!((&finding["verdict"], &record["fully_shrunk"]), (&verdict.into(), &true.into()));
    for (name, code) in [(&faulty[..], 1), ("windows", 0)] {
        run(&sandbox, &format!("replay {path}/finding.zip --build '{}'", build(name))).exits(code);
        powershell(&sandbox, &path, name).exits(code);
    }
    sandbox.run(&format!("replay {path} --build {}", port("newest"))).exits(0);
    let left = std::fs::read_dir(sandbox.path("crashes")).unwrap().flatten().map(|entry| entry.file_name());
    assert_eq!(left.filter(|name| name.as_encoded_bytes().starts_with(b".")).count(), 0);
    record
}

#[test]
fn a_planted_crash_is_found_shrunk_and_replayed() {
    let record = assert_found_shrunk_and_replayed("crash", "--max-tokens 48", "crash").to_string();
    assert!(record.contains("STATUS_ACCESS_VIOLATION") && record.contains("ggml_graph_compute_thread"), "{record}");
    assert!(record.contains("passes at 19 tokens, fails at 20"), "{record}");
}

#[test]
fn a_planted_wrong_result_is_found_shrunk_and_replayed() {
    let record = assert_found_shrunk_and_replayed(
        "threads",
        "--max-tokens 24 --family llama,qwen3moe --vary threads,ubatch",
        "wrong",
    );
    assert!(record["explanation"]["edges"].to_string().contains("threads on side"), "{}", record["explanation"]);
}

#[test]
fn the_tool_engine_works_there_and_so_does_a_runner_that_leads_there() {
    let sandbox = Sandbox::new();
    let line = format!("-m {} -f prose.txt", sandbox.model("llama", "q8_0"));
    let flags = "-c 32 -b 32 --chunks 2 -t 1";
    let [library, tool] = ["library", "tool"]
        .map(|engine| run(&sandbox, &format!("perplexity '{}' {line} {flags} --engine {engine}", build("windows"))));
    assert_eq!(library.exits(0).stdout, tool.exits(0).stdout);
    let sides = format!("--a {} --b {} --runner-b '{WINE} {}'", port("newest"), port("windows"), program());
    assert_eq!(
        sandbox.run(&format!("compare {line} {sides} --json -- {flags}")).exits(0).json()["verdict"],
        "rounding"
    );
}
