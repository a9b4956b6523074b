//! Builds behind a runner, which here is a script on this machine. tests/ports has other kinds of machine.
#![cfg(feature = "builtin")]

mod common;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use common::Sandbox;

const SMALL: &str = "-c 32 -b 32 --chunks 2 -t 1";
/// A real crash of the built-in llama.cpp.
const CRASH: &str = "--family llama --vary shift --max-tokens 16 --seed 1 -j 1 --shrink-time 1s --json";

/// Writes `./far`, which runs `line` in a folder and with a cache of its own.
fn with_runner(line: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("there")).unwrap();
    sandbox.write("far", format!("#!/bin/bash\necho Welcome\ncd there\nexport PPLFUZZ_CACHE=$PWD/cache\n{line}\n"));
    fs::set_permissions(sandbox.path("far"), PermissionsExt::from_mode(0o755)).unwrap();
    sandbox
}

#[test]
fn a_model_travels_once_and_gives_the_same_bits() {
    let sandbox = with_runner(r#"tee requests | "$@""#);
    let model = sandbox.model("qwen3moe", "q8_0");
    let sent = [0, 1].map(|_| {
        let result = sandbox.run(&format!("compare -m {model} -f prose.txt --runner-b ./far --json -- {SMALL}"));
        let result = result.exits(0).json();
        assert_eq!((&result["verdict"], &result["difference"]["compared"]), (&"identical".into(), &30.into()));
        sandbox.path("there/requests").metadata().unwrap().len()
    });
    let bytes = sandbox.path(&model).metadata().unwrap().len();
    assert!(sent[0] > bytes && sent[1] < bytes / 4, "{sent:?} for a model of {bytes}");
}

#[test]
fn a_side_s_switches_and_the_audit_work_there() {
    let sandbox = with_runner(r#"exec "$@""#);
    let model = sandbox.model("llama", "f32");
    let audit = |options: &str| sandbox.run(&format!("audit -m {model} {options} --json -- -c 16")).exits(0).json();
    assert_eq!(audit("--runner-a ./far")["ops"], audit("")["ops"]);
    let sides = "--b 'LLAMA_GRAPH_REUSE_DISABLE=1' --runner-b ./far --verbose";
    let log = sandbox.run(&format!("compare -m {model} -f prose.txt {sides} -- {SMALL}")).exits(0).stderr;
    assert_eq!(log.matches("graph reuse disabled").count(), 1, "{log}");
}

#[test]
fn a_crash_there_is_a_finding_that_names_the_machine_and_not_the_runner() {
    let sandbox = with_runner(r#"echo >>starts; exec "$@""#);
    let result =
        sandbox.run(&format!("fuzz --a '-ctk bf16' --runner-a ./far {CRASH} --max-findings 1")).exits(1).json();
    let (finding, record) = (&result["findings"][0], sandbox.stored(&result["findings"][0]));
    assert!(finding["title"].as_str().unwrap().contains("ggml_compute_forward_rope"), "{finding}");
    assert_eq!(record["builds"][0]["machine"]["architecture"], std::env::consts::ARCH);
    assert!(!record.to_string().contains("./far"));

    let (path, starts) = (finding["path"].as_str().unwrap(), sandbox.path("there/starts"));
    fs::remove_file(&starts).unwrap();
    sandbox.run(&format!("replay {path}")).exits(1);
    assert!(!starts.exists());
    sandbox.run(&format!("replay {path} --build builtin --runner-a ./far")).exits(1);
    assert!(starts.exists());
}

#[test]
fn a_connection_that_breaks_makes_no_finding() {
    // Three times, the answers stop in the middle of a message.
    let sandbox =
        with_runner(r#"echo >>starts; (($(wc -l <starts) < 4)) || exec "$@"; "$@" | stdbuf -o0 head -c 60000"#);
    let search = "--family llama --type f32 --max-tokens 24 --runs 120 --seed 1 -j 1 --json";
    let result = sandbox.run(&format!("fuzz --runner-b ./far {search}")).exits(0).json();
    assert!(result["comparisons"].as_u64().unwrap() >= 110, "{result}");
    assert!(sandbox.path("there/starts").metadata().unwrap().len() >= 4);
}

#[test]
fn a_connection_that_is_lost_for_good_ends_the_search_and_keeps_its_findings() {
    let sandbox = with_runner(
        r#"found() { compgen -G '../crashes/*/finding.json' >/dev/null; }
        ! found || { echo 'No route to host' >&2; exit 255; }
        exec 3<&0; "$@" <&3 & until found; do sleep 0.05; done; kill -9 $!"#,
    );
    let outcome = sandbox.run(&format!("fuzz --a '-ctk bf16' --runner-a ./far {CRASH} --time 5m")).exits(1);
    assert!(outcome.stderr.contains("lost the connection") && outcome.stderr.contains("No route to host"));
    let findings = outcome.json()["findings"].as_array().unwrap().clone();
    assert_eq!(findings.len(), 1);
    sandbox.run(&format!("replay {}", findings[0]["path"].as_str().unwrap())).exits(1);
}

#[test]
fn a_runner_that_leads_nowhere_is_told_from_a_build_that_is_not_there() {
    let sandbox = with_runner("echo 'Permission denied (publickey).' >&2; exit 255");
    sandbox.run("fuzz --runner-a ./far").refuses(&["no pplfuzz answers", "./far", "publickey"]);
    sandbox.run("fuzz --runner-a no-such-command").refuses(&["can't run no-such-command"]);
    sandbox.run("fuzz --runner-a env --a /no/build").refuses(&["behind the runner", "/no/build"]);
    sandbox.run("fuzz --runner-a ''").refuses(&["give a command"]);
    let older = with_runner("echo 'pplfuzz worker protocol 1'; cat >/dev/null");
    older.run("fuzz --runner-a ./far").refuses(&["version 1", "same release"]);
}

#[test]
fn a_big_endian_model_gives_the_bits_of_the_little_endian_one() {
    let sandbox = Sandbox::new();
    let little = sandbox.model("qwen3moe", "q5_1");
    sandbox.run("model new qwen3moe --type q5_1 --byte-order big -o big.gguf").exits(0);
    let result = sandbox.run(&format!("compare -f prose.txt --a '-m {little}' --b '-m big.gguf' --json -- {SMALL}"));
    assert_eq!(result.exits(0).json()["verdict"], "identical");
    sandbox.run("model convert big.gguf --byte-order little -o back.gguf").exits(0);
    assert!(fs::read(sandbox.path("back.gguf")).unwrap() == fs::read(sandbox.path(&little)).unwrap());
    sandbox.run("model convert big.gguf -o ./big.gguf").refuses(&["the model itself"]);
    sandbox.run("model new llama --type iq2_xs --set width=256 --byte-order big -o x.gguf").refuses(&["iq2_xs"]);
}

#[test]
fn bisect_looks_for_its_builds_there() {
    let sandbox = with_runner(r#"exec "$@""#);
    for folder in ["only-here", "there/only-there"] {
        fs::create_dir(sandbox.path(folder)).unwrap();
    }
    let found = sandbox.run(&format!("fuzz {CRASH} --max-findings 1")).exits(1).json();
    let finding = found["findings"][0]["path"].as_str().unwrap();
    let bisect = |build: &str| sandbox.run(&format!("bisect {finding} {build} builtin --runner ./far --json"));
    assert!(bisect("only-here").exits(2).stderr.contains("there is no build only-here"));
    let tested = bisect("only-there").json()["tested"].clone();
    assert!(tested.as_array().unwrap().iter().any(|it| it["build"] == "builtin" && it["state"] == "bad"), "{tested}");
}
