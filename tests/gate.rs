//! Runs that must not pass for clean, and what a search prints, on the built-in llama.cpp.

#![cfg(feature = "builtin")]

mod common;

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use common::{Outcome, Sandbox, repository};

#[test]
fn a_model_that_is_not_causal_is_refused_with_the_reason() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let flag = "--override-kv llama.attention.causal=bool:false";
    sandbox.run(&format!("compare -m {model} -f prose.txt --b '-t 2' -- -c 32 {flag}")).refuses(&["not causal"]);

    let mut bytes = std::fs::read(sandbox.path(&model)).unwrap();
    let at = bytes.windows(20).position(|key| key == b"general.architecture").unwrap() + 20 + 4 + 8;
    assert_eq!(&bytes[at..at + 5], b"llama");
    for start in 0..bytes.len().min(4096) {
        if bytes[start..].starts_with(b"llama") {
            bytes[start..start + 5].copy_from_slice(b"dream");
        }
    }
    sandbox.write("diffusion.gguf", bytes);
    sandbox.run("fuzz -m diffusion.gguf --runs 3").refuses(&["keeps no cache", "doesn't predict each token"]);
}

#[test]
fn offloading_on_a_build_without_a_device_is_warned_of_in_every_summary() {
    let sandbox = Sandbox::new();
    let line = "fuzz --family llama --vary repeat,future --max-tokens 32 --runs 3 --summary summary.md";
    let warning = "only the CPU is tested";
    assert!(sandbox.run(&format!("{line} -- -ngl 99")).exits(0).stdout.contains(warning));
    for file in ["summary.md", "crashes/index.html"] {
        assert!(std::fs::read_to_string(sandbox.path(file)).unwrap().contains(warning), "{file}");
    }
    assert!(
        sandbox.run(&format!("{line} --json -- -ngl 99")).exits(0).json()["warnings"][0].to_string().contains(warning)
    );
    assert!(!sandbox.run(&format!("{line} -- -ngl 0")).exits(0).stdout.contains(warning));
}

#[test]
fn a_shift_that_the_model_declines_counts_as_not_run() {
    let sandbox = Sandbox::new();
    let line = "fuzz --family qwen35 --max-tokens 16 --runs 10 --seed 1 -j 1 --json";
    let alone = sandbox.run(&format!("{line} --vary shift")).exits(125);
    assert!(alone.stderr.contains("can't shift"), "{}", alone.stderr);
    let relations = sandbox.run(&format!("{line} --vary shift,ubatch")).exits(0).json()["coverage"]["relations"].take();
    assert_eq!(relations, serde_json::json!({ "shift": 0, "ubatch": 10 }));
}

#[test]
fn a_regression_entry_is_reached_by_the_shortest_run() {
    let sandbox = Sandbox::new();
    let entry = repository().join("corpora/regressions/shift-bf16");
    sandbox.run("fuzz --family llama --vary ubatch --max-tokens 16 --runs 30 --corpus corpus").exits(0);
    sandbox.run(&format!("corpus add corpus {}", entry.display())).exits(0);
    let found = sandbox.run("fuzz --runs 1 -j 1 --corpus corpus --json").exits(1).json()["findings"][0].take();
    let title = found["title"].as_str().unwrap();
    assert!(
        title.starts_with("Crash in ggml_compute_forward_rope after llama_memory_seq_add with a bf16 cache"),
        "{title}"
    );
    let backtrace = sandbox.stored(&found)["minimal"]["comparison"]["b"]["failure"]["backtrace"].to_string();
    assert!(backtrace.contains("llama_kv_cache::update"), "{backtrace}");
}

#[test]
fn a_result_that_a_full_disk_loses_is_an_error() {
    let sandbox = Sandbox::new();
    for line in ["model list", "--help", "fuzz --family llama --vary future --max-tokens 16 --runs 2 --json"] {
        let lost = Outcome::of(sandbox.command(line).stdout(std::fs::File::create("/dev/full").unwrap()));
        assert!(lost.exits(2).stderr.contains("standard output"), "{line}");
    }
}

#[test]
fn a_signal_to_the_whole_group_as_timeout_sends_it_loses_no_json() {
    let sandbox = Sandbox::new();
    for _ in 0..5 {
        let mut command =
            sandbox.command("fuzz --family llama --vary ubatch --max-tokens 16 --time 1h --json --log log");
        let child = command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        while std::fs::metadata(sandbox.path("log")).map_or(0, |log| log.len()) == 0 {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let script = format!("kill -TERM {0}; sleep 0.01; kill -TERM -- -{0}", child.id());
        Command::new("bash").args(["-c", &script]).output().unwrap();
        let ended = Outcome::from(child.wait_with_output().unwrap()).exits(130).json();
        assert!(ended["comparisons"].as_u64().unwrap() > 0 && ended["findings"] == serde_json::json!([]), "{ended}");
        std::fs::remove_file(sandbox.path("log")).unwrap();
    }
}

#[test]
fn a_search_ends_with_its_findings_the_report_and_a_command_that_parses() {
    let sandbox = Sandbox::new();
    let printed =
        sandbox.run("fuzz --family llama --a '-fa off' --b '-fa on' --runs 5 --seed 1 --out=-dash").exits(1).stdout;
    let [next, report, finding] = printed.lines().rev().take(3).collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert!(
        finding.starts_with("new    rounding   ./-dash/rounding-") && finding.contains("Last bits differ"),
        "{printed}"
    );
    assert_eq!(report, "report: ./-dash/index.html");
    sandbox.run(next.strip_prefix("next: pplfuzz ").unwrap()).exits(1);
}

#[test]
fn mistakes_in_the_gates_flags_are_named() {
    let sandbox = Sandbox::new();
    sandbox.run("fuzz --base builtin --b '-t 2'").refuses(&["--base", "--b"]);
    sandbox.run("fuzz --base nowhere").refuses(&["nowhere"]);
    sandbox.run("fuzz --known nowhere").refuses(&["nowhere"]);
    sandbox.run("fuzz --known prose.txt").refuses(&["prose.txt"]);
    sandbox.run("fuzz -- -lm banana").refuses(&["banana"]);
}

#[test]
fn a_tilde_that_the_shell_left_alone_is_the_home_folder() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("home")).unwrap();
    Outcome::of(sandbox.command("model new llama -o ~/tiny.gguf").env("HOME", sandbox.path("home"))).exits(0);
    assert!(sandbox.path("home/tiny.gguf").is_file() && !sandbox.path("~").exists());
}

#[test]
fn a_model_that_cannot_be_written_whole_leaves_no_file() {
    let sandbox = Sandbox::new();
    let script =
        format!("trap '' XFSZ; ulimit -f 8; exec {} model new llama -o cut.gguf", env!("CARGO_BIN_EXE_pplfuzz"));
    Outcome::of(Command::new("bash").args(["-c", &script]).current_dir(sandbox.path(""))).refuses(&["cut.gguf"]);
    assert_eq!(std::fs::read_dir(sandbox.path("")).unwrap().count(), 1);
}

#[test]
fn a_finding_that_shrinks_to_a_known_one_does_not_end_the_search() {
    let known = common::repository().join("corpora/regressions");
    let search = "--family gemma4,glm4moe,llama --vary slots --max-tokens 8 --seed 1 -j 1 --runs 60 --time 10m";
    let result = Sandbox::new().run(&format!("fuzz {search} --max-findings 1 --known {} --json", known.display()));
    assert_eq!(result.exits(0).json()["comparisons"], 60);
}
