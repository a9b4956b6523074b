//! What happens to a campaign when its processes are killed, stopped or interrupted.

mod common;

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use common::{Outcome, Sandbox};

fn start(sandbox: &Sandbox, line: &str) -> Child {
    sandbox.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn signal(process: u32, name: &str) {
    assert!(Command::new("kill").args(["-s", name, &process.to_string()]).status().unwrap().success());
}

/// A process's state, parent and CPU time in ticks.
fn status(process: u32) -> Option<(String, u32, u64)> {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    Some((fields[0].into(), fields[1].parse().ok()?, fields[11].parse().ok()?))
}

fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "waited in vain for {what}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Waits until two children of the fuzzer have each done some work.
fn busy_workers(fuzzer: &Child) -> Vec<u32> {
    wait_for("two busy workers", || {
        let processes =
            std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_busy_child =
            |process: &u32| status(*process).is_some_and(|(_, parent, ticks)| parent == fuzzer.id() && ticks >= 5);
        Some(processes.filter(is_busy_child).collect::<Vec<u32>>()).filter(|workers| workers.len() == 2)
    })
}

/// Switches are pinned, so that each side has one worker.
fn equal_sides(sandbox: &Sandbox, limit: &str) -> Child {
    let model = sandbox.model("llama", "f32");
    let side = "LLAMA_GRAPH_REUSE_DISABLE=0 GGML_CPU_DISABLE_FUSION=0 -t 1";
    start(sandbox, &format!("fuzz -m {model} --a '{side}' --b '{side}' {limit} --max-tokens 300 --seed 1 -j 1 --json"))
}

#[test]
fn a_killed_or_stopped_worker_costs_one_unconfirmed_case() {
    for (name, verdict, which) in [("KILL", "crash", 0), ("STOP", "hang", 1)] {
        let sandbox = Sandbox::new();
        let fuzzer = equal_sides(&sandbox, "--runs 200");
        signal(busy_workers(&fuzzer)[which], name);
        let result = Outcome::from(fuzzer.wait_with_output().unwrap()).exits(0).json();
        assert_eq!((&result["comparisons"], &result["unconfirmed"]), (&200.into(), &1.into()), "{name}: {result}");
        assert_eq!(result["coverage"]["verdicts"][verdict], 1);
        let saved = std::fs::read_dir(sandbox.path("crashes/unconfirmed")).unwrap().next().unwrap().unwrap();
        assert!(saved.file_name().to_string_lossy().starts_with(verdict));
    }
}

#[test]
fn no_worker_outlives_a_killed_fuzzer_even_a_stopped_one() {
    let sandbox = Sandbox::new();
    let mut fuzzer = equal_sides(&sandbox, "--time 10m");
    let workers = busy_workers(&fuzzer);
    signal(workers[0], "STOP");
    fuzzer.kill().unwrap();
    fuzzer.wait().unwrap();
    wait_for("the workers to end", || {
        workers.iter().all(|worker| status(*worker).is_none_or(|(state, ..)| state == "Z")).then_some(())
    });
}

#[test]
fn an_interrupted_shrink_keeps_the_best_case_so_far() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let line =
        format!("shrink -m {model} -f prose.txt --a '-t 1' --b '-t 7' --json -- -c 400 -b 400 --chunks 1 -ub 1 -fa on");
    let fuzzer = start(&sandbox, &line);
    wait_for("the finding's first save", || {
        let mut entries = std::fs::read_dir(sandbox.path("crashes")).ok()?.flatten();
        entries.find(|entry| entry.file_name().to_string_lossy().starts_with("rounding-"))
    });
    signal(fuzzer.id(), "INT");
    let finding = Outcome::from(fuzzer.wait_with_output().unwrap()).exits(130).json()["findings"][0].clone();
    assert_eq!(sandbox.stored(&finding)["fully_shrunk"], false);
    sandbox.run(&format!("replay {}", finding["path"].as_str().unwrap())).exits(1);
}
