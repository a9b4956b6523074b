//! repro.sh at work, on a stand-in for llama-perplexity.

use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use super::*;

/// A folder with a finding's files in `-found`, and a tool with these commands in `-build`.
fn unpacked(finding: &Finding, models: &[&str], tool: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    for name in ["-found", "-build", "tmp", "elsewhere/-found"] {
        std::fs::create_dir_all(path(name)).unwrap();
    }
    for (name, content) in files(finding, None).into_iter().chain(models.iter().map(|it| (it.to_string(), vec![]))) {
        std::fs::write(path("-found").join(name), content).unwrap();
    }
    std::fs::write(path("tool"), format!("#!/bin/sh\n{tool}\n")).unwrap();
    // Another thread's child could inherit a file that this process writes, and then it couldn't be run.
    let mut install = Command::new("install");
    assert!(install.arg(path("tool")).arg(path("-build/llama-perplexity")).status().unwrap().success());
    folder
}

fn script(folder: &Path) -> Command {
    let mut command = Command::new("env");
    command.args(["--default-signal", "bash", "--", "-found/repro.sh", "-build"]).current_dir(folder);
    command.env("TMPDIR", folder.join("tmp")).env("CDPATH", folder.join("elsewhere")).env_remove("MODEL");
    command
}

fn printed(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

#[test]
fn the_script_finds_its_files_whatever_cdpath_says_and_under_names_like_flags() {
    let tool = "[ \"$1\" = --help ] || cat \"$2\" >&2";
    let folder = unpacked(&moved_to_a_twin(false, false), &[], tool);
    std::fs::write(folder.path().join("-found/model.gguf"), "the right model").unwrap();
    let printed = printed(&mut script(folder.path()));
    assert!(printed.contains("the right model"), "{printed}");
}

#[test]
fn the_script_takes_the_users_model_then_its_twin_then_the_smaller_case() {
    let side_b = |finding: &Finding, models: &[&str], model: Option<&str>| {
        let folder = unpacked(finding, models, "");
        let printed = printed(script(folder.path()).envs(model.map(|model| ("MODEL", model))));
        let line = printed.lines().find(|line| line.starts_with("b$")).unwrap_or_default();
        let after = |flag| line.split_once(flag).map_or("", |(_, rest)| rest.split(" -").next().unwrap());
        let said = ["stands in", "runs a smaller case"].into_iter().find(|words| printed.contains(words));
        (format!("{} {} {}", after(" -m "), after(" -f "), after(" -ub ")), said)
    };
    let (own, both) = ("it's $(a) model.gguf", moved_to_a_twin(true, true));
    assert_eq!(side_b(&both, &[own, "model.gguf"], None), (format!("{own} data.txt 3"), None));
    assert_eq!(side_b(&both, &["model.gguf"], Some("tool")), ("tool data.txt 3".into(), None));
    assert_eq!(side_b(&both, &["model.gguf"], Some("mistyped")), ("  ".into(), None));
    assert_eq!(side_b(&both, &["model.gguf"], None), ("model.gguf data.txt 3".into(), Some("stands in")));
    let smaller = ("twin-model.gguf twin-data.txt 1".into(), Some("runs a smaller case"));
    assert_eq!(side_b(&moved_to_a_twin(true, false), &["twin-model.gguf"], None), smaller);
    let mut namesake = moved_to_a_twin(false, false);
    let original = &mut namesake.original.as_mut().unwrap().case;
    *original = original.with_model(&Model::File("/models/model.gguf".into()));
    assert_eq!(side_b(&namesake, &["model.gguf"], None).1, Some("stands in"));
}

fn soon(is_so: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_so() && start.elapsed() < Duration::from_secs(20) {
        std::thread::sleep(Duration::from_millis(10));
    }
    is_so()
}

#[test]
fn an_interrupted_script_leaves_no_process_and_no_folder() {
    let stalls = "sleep 60 & echo $$ $! >ids.new; mv ids.new ids; wait";
    for tool in [stalls.to_owned(), format!("[ \"$1\" != --help ] || exit; {stalls}")] {
        for signal in ["INT", "TERM", "HUP"] {
            let folder = unpacked(&moved_to_a_twin(false, false), &["model.gguf"], &tool);
            let (ids, start) = (folder.path().join("ids"), Instant::now());
            let mut child = script(folder.path()).stdout(Stdio::null()).spawn().unwrap();
            assert!(soon(|| ids.exists()));
            Command::new("bash").arg("-c").arg(format!("kill -s {signal} {}", child.id())).status().unwrap();
            assert_eq!(child.wait().unwrap().code(), None, "{signal} must end it as a signal does");
            let ids = std::fs::read_to_string(ids).unwrap().trim().replace(' ', ",");
            let states = || printed(Command::new("ps").args(["-o", "stat=", "-p", &ids]));
            assert!(soon(|| states().lines().all(|state| state.starts_with('Z'))), "{signal}: {}", states());
            assert!(start.elapsed() < Duration::from_secs(50));
            assert_eq!(folder.path().join("tmp").read_dir().unwrap().count(), 0, "{signal}");
        }
    }
}

#[test]
fn a_side_that_outlasts_the_time_limit_counts_as_hung() {
    let tool = "[ \"$1\" = --help ] || sleep 60";
    let finding = failing(FailureKind::Hang, Stage::Decode);
    let folder = unpacked(&finding, &["it's $(a) model.gguf"], tool);
    let printed = printed(script(folder.path()).env("TIME_LIMIT", "1"));
    assert!(printed.ends_with("a is still running after 1 s, and b is still running after 1 s\n"), "{printed}");
}
