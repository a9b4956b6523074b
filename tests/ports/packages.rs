//! The layouts that people get llama.cpp in, and the release archive on a system that has nothing else.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::common::{Outcome, Sandbox};
use crate::made::{assert_healthy, cached, port, release};

const UNAIDED: &str = "--max-tokens 24";

/// Copies the files of 1.0.0 whose names start with one of these.
fn install(sandbox: &Sandbox, folder: &str, starts: &[&str]) {
    fs::create_dir_all(sandbox.path(folder)).unwrap();
    let files = fs::read_dir(port("newest")).unwrap().flatten().map(|entry| entry.path());
    let is_wanted = |name: &str| starts.iter().any(|start| format!("{name}$").starts_with(start));
    let files = files.filter(|file| is_wanted(file.file_name().unwrap().to_str().unwrap()));
    Outcome::of(Command::new("cp").arg("-P").args(files).arg(sandbox.path(folder))).exits(0);
}

#[track_caller]
fn assert_has_full_power(sandbox: &Sandbox, options: &str) {
    let result = assert_healthy(sandbox, &format!("{options} {UNAIDED}"), 100);
    assert!(result["coverage"]["verdicts"]["identical"].as_u64() > Some(0), "{result}");
    assert!(result["coverage"]["relations"]["cpu-variant"].as_u64() > Some(0), "{result}");
}

/// As the last stages of llama.cpp's `.devops/cpu.Dockerfile` fill them.
#[test]
fn the_server_and_light_images_work() {
    let sandbox = Sandbox::new();
    install(&sandbox, "server/app", &["lib", "llama$", "llama-server"]);
    install(&sandbox, "light/app", &["lib", "llama$", "llama-cli", "llama-completion"]);
    assert_has_full_power(&sandbox, "--a server/app");
    assert_has_full_power(&sandbox, "--a light/app/llama-cli");
    // This one has no llama-server, and `llama serve` stands in.
    assert_healthy(&sandbox, "--a light/app --engine server --family llama --max-tokens 48", 10);
}

#[test]
fn homebrew_s_two_formulae_work() {
    let sandbox = Sandbox::new();
    install(&sandbox, "Cellar/llama.cpp/1.0.0/lib", &["libllama", "libmtmd"]);
    install(&sandbox, "Cellar/llama.cpp/1.0.0/bin", &["llama"]);
    install(&sandbox, "opt/ggml/lib", &["libggml.", "libggml-base"]);
    install(&sandbox, "opt/ggml/libexec", &["libggml-cpu"]);
    assert_has_full_power(&sandbox, "--a Cellar/llama.cpp/1.0.0/bin/llama-cli");
}

#[test]
fn the_libraries_inside_llama_cpp_python_work() {
    let sandbox = Sandbox::new();
    install(&sandbox, "venv/lib/python3.11/site-packages/llama_cpp/lib", &["libllama.", "libggml", "libmtmd"]);
    assert_has_full_power(&sandbox, "--a venv");
}

#[test]
fn an_ollama_works_if_it_has_libllama_and_is_told_if_not() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("fuzz --a {}", cached("ollama/bin/ollama"))).refuses(&["neither libllama", "ollama"]);
    install(&sandbox, "usr/lib/ollama", &["lib", "llama-server"]);
    assert_has_full_power(&sandbox, "--a usr");
}

/// A command that runs another in a Debian root. That has the archive in /opt and the sandbox in /mnt, its current folder.
fn enter(sandbox: &Sandbox, root: &str, prefix: &str) -> String {
    let mounts = [
        ("/dev", "dev"),
        ("/proc", "proc"),
        (&release("x86_64-unknown-linux-gnu"), "opt"),
        (prefix, "srv"),
        (".", "mnt"),
    ];
    let mounts = mounts.map(|(from, to)| format!("mount --rbind '{from}' '{root}/{to}'\n")).concat();
    sandbox.write("enter", format!("set -e\n{mounts}exec chroot '{root}' env -i -C /mnt HOME=/mnt \"$@\"\n"));
    "unshare --mount sh enter".into()
}

#[test]
fn debian_s_packages_work_through_a_runner() {
    let sandbox = Sandbox::new();
    let runner = enter(&sandbox, &cached("debian-sid"), ".");
    // No long routes: Debian's 0.7.0 really crashes on those that turn embeddings on.
    let relations = "--vary threads,ubatch,kernels,cpu-variant,batch-calls";
    assert_has_full_power(&sandbox, &format!("--a /usr --runner-a '{runner} /opt/pplfuzz' {relations}"));
}

#[test]
fn the_archive_makes_a_finding_in_a_bare_debian_root() {
    let (sandbox, root) = (Sandbox::new(), cached("debian-bare"));
    assert!(["cc", "gcc", "cargo", "python3"].iter().all(|tool| !Path::new(&root).join("usr/bin").join(tool).exists()));
    let enter = enter(&sandbox, &root, &cached("builds/8224"));
    let run = |line: &str| {
        Outcome::of(
            Command::new("sh").args(["-c", &format!("{enter} /opt/pplfuzz {line}")]).current_dir(sandbox.path(".")),
        )
    };
    let result =
        run("fuzz --a /srv --family rwkv7 --known /opt/known-bugs --max-findings 1 --seed 1 --time 10m --json");
    let finding = result.exits(1).json()["findings"][0].clone();
    assert_eq!(sandbox.stored(&finding)["builds"][0]["engine"], "library");
    run(&format!("replay {} --build /srv", finding["path"].as_str().unwrap())).exits(1);
}

#[test]
fn the_linux_archives_need_no_glibc_after_2_17() {
    for machine in ["x86_64", "aarch64"] {
        let program = format!("{}/pplfuzz", release(&format!("{machine}-unknown-linux-gnu")));
        let needs = Outcome::of(Command::new("readelf").args(["--version-info", &program])).exits(0).stdout;
        let minor = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<u32>().ok();
        assert!(needs.split("GLIBC_2.").skip(1).filter_map(minor).max().unwrap() <= 17, "{needs}");
    }
}
