//! An aarch64 and an s390x llama.cpp, under qemu.

use std::process::Command;

use crate::common::{Outcome, Sandbox};
use crate::made::{assert_healthy, port, release};

/// qemu works out each float in software, so that a long route takes minutes on a model of the usual size.
const NARROW: &str = "--family llama,llama-moe,qwen3,qwen3moe,gpt-oss,glm4moe --set width=32 --set feed_forward=32 \
    --set head_size=32 --set kv_heads=1 --set heads_per_kv_head=1";

fn runner(machine: &str) -> String {
    format!("qemu-{machine} -L /usr/{machine}-linux-gnu {}/pplfuzz", release(&format!("{machine}-unknown-linux-gnu")))
}

/// The pplfuzz of that machine by itself, with no runner.
fn run_there(sandbox: &Sandbox, machine: &str, line: &str) -> Outcome {
    let words = shlex::split(&format!("{} {line}", runner(machine))).unwrap();
    Outcome::of(Command::new(&words[0]).args(&words[1..]).current_dir(sandbox.path(".")))
}

fn against_x86(machine: &str) -> String {
    format!("--a {} --b {} --runner-b '{}'", port("newest"), port(machine), runner(machine))
}

#[test]
fn aarch64_agrees_with_x86() {
    assert_healthy(&Sandbox::new(), &format!("{} {NARROW} --max-tokens 8", against_x86("aarch64")), 500);
}

#[test]
fn s390x_agrees_with_x86() {
    assert_healthy(&Sandbox::new(), &format!("{} {NARROW} --max-tokens 8", against_x86("s390x")), 500);
}

#[test]
fn a_recipe_gives_the_same_bytes_on_each_machine() {
    let sandbox = Sandbox::new();
    for (seed, family) in sandbox.families().iter().enumerate() {
        let new = format!("model new {family} --random --seed {seed} --byte-order little -o");
        sandbox.run(&format!("{new} here.gguf")).exits(0);
        for machine in ["aarch64", "s390x"] {
            run_there(&sandbox, machine, &format!("{new} there.gguf")).exits(0);
            let [here, there] = ["here.gguf", "there.gguf"].map(|name| std::fs::read(sandbox.path(name)).unwrap());
            assert!(here == there, "{family} on {machine}");
        }
    }
}

#[test]
fn each_type_has_the_same_values_on_a_big_endian_machine_or_is_refused() {
    let sandbox = Sandbox::new();
    let types = sandbox.run("model list --json").exits(0).json()["types"].clone();
    for weights in serde_json::from_value::<Vec<String>>(types).unwrap() {
        sandbox.run(&format!("model new llama --type {weights} --set width=256 --set layers=1 -o m.gguf")).exits(0);
        let flags = "-c 8 -b 8 --chunks 1 -t 1 -fa off";
        let outcome =
            sandbox.run(&format!("compare -m m.gguf -f prose.txt {} --json -- {flags}", against_x86("s390x")));
        if ["iq1", "iq2", "iq3"].iter().any(|small| weights.starts_with(small)) {
            assert!(outcome.code > 1 && outcome.stderr.contains("only one byte order"), "{}", outcome.stderr);
        } else {
            assert!(outcome.exits(0).json()["difference"]["compared"] == 3, "{weights}");
        }
    }
}

#[test]
fn a_thread_fault_on_s390x_is_found_shrunk_and_replayed_in_either_byte_order() {
    let (sandbox, runner) = (Sandbox::new(), runner("s390x"));
    let search = "--max-tokens 16 --max-findings 1 --seed 1 --time 20m --shrink-time 10m --json";
    let result = sandbox.run(&format!("fuzz --a {} --runner-a '{runner}' {NARROW} {search}", port("s390x-threads")));
    let finding = result.exits(1).json()["findings"][0].clone();
    let (record, path) = (sandbox.stored(&finding), finding["path"].as_str().unwrap());
    assert_eq!((&record["fully_shrunk"], &record["hardware"]["architecture"]), (&true.into(), &"s390x".into()));
    assert!(record["explanation"]["edges"].to_string().contains("threads on side"), "{}", record["explanation"]);
    assert!(std::fs::read(sandbox.path(path).join("big-endian-model.gguf")).unwrap().starts_with(b"GGUF\0\0\0\x03"));
    for (build, code) in [("s390x-threads", 1), ("s390x", 0)] {
        sandbox.run(&format!("replay {path}/finding.zip --build {} --runner-a '{runner}'", port(build))).exits(code);
    }
    sandbox.run(&format!("replay {path} --build {}", port("newest"))).exits(0);
}
