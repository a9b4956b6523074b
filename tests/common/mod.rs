//! Runs the real binary in a folder of its own.

// Each test crate uses its own part of this.
#![allow(dead_code)]

pub mod layout;
pub mod samples;
pub mod unpacked;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

pub struct Sandbox(tempfile::TempDir);

pub struct Outcome {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

impl Sandbox {
    /// Holds `prose.txt`, a seed text.
    pub fn new() -> Sandbox {
        let sandbox = Sandbox(tempfile::tempdir().unwrap());
        std::fs::copy(repository().join("corpora/seeds/prose.txt"), sandbox.path("prose.txt")).unwrap();
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    /// `line` is split as a shell would split it.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pplfuzz"));
        command.args(shlex::split(line).unwrap()).current_dir(self.0.path());
        command.env("PPLFUZZ_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"));
        command
    }

    pub fn run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command(line))
    }

    pub fn families(&self) -> Vec<String> {
        serde_json::from_value(self.run("model list --json").exits(0).json()["families"].clone()).unwrap()
    }

    /// Writes `FAMILY-TYPE.gguf`, and returns that name.
    pub fn model(&self, family: &str, weights: &str) -> String {
        let name = format!("{family}-{weights}.gguf");
        self.run(&format!("model new {family} --type {weights} -o {name}")).exits(0);
        name
    }

    /// The `finding.json` of a finding in `fuzz`'s or `shrink`'s JSON.
    pub fn stored(&self, finding: &Value) -> Value {
        let path = self.path(finding["path"].as_str().unwrap()).join("finding.json");
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Outcome {
        Outcome::from(command.output().unwrap())
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Outcome {
        assert_eq!(self.code, code, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON in:\n{}\n{}", self.stdout, self.stderr))
    }

    /// Exit 2, with one line that holds each of `words`.
    #[track_caller]
    pub fn refuses(self, words: &[&str]) {
        let stderr = self.exits(2).stderr;
        // Only a slow machine shows progress.
        let is_aside = |line: &str| ["note:", "seed ", "learning architectures:"].iter().any(|it| line.starts_with(it));
        let lines: Vec<&str> = stderr.lines().filter(|line| !is_aside(line)).collect();
        assert!(lines.len() == 1 && words.iter().all(|word| lines[0].contains(word)), "wanted {words:?} in: {stderr}");
    }
}

impl From<std::process::Output> for Outcome {
    fn from(output: std::process::Output) -> Outcome {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Outcome { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}
