//! A finding as a maintainer gets it: its zip, unpacked somewhere else, with no pplfuzz on the PATH.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::{Outcome, Sandbox};

/// Would end a script element, a code fence, a comment or a string, or run a command, if it weren't kept as text.
pub const HOSTILE_TEXT: &str =
    "</script></pre><img src=x.png>\n```\n`touch ran` $(touch ran) \"double\" 'single' \\ ??/ */ \0\0 {{ 1 }} |\n";

pub struct Unpacked {
    pub folder: PathBuf,
    pub record: Value,
    /// Rounds that the reproducers try, in place of their own number.
    pub repeats: Option<u32>,
    elsewhere: tempfile::TempDir,
}

impl Unpacked {
    /// Runs `fuzz` or `shrink`, and unpacks its first finding.
    #[track_caller]
    pub fn of(sandbox: &Sandbox, subcommand: &str, arguments: &str) -> Unpacked {
        let found = sandbox.run(&format!("{subcommand} --json {arguments}")).exits(1).json();
        let zip = sandbox.path(found["findings"][0]["path"].as_str().unwrap()).join("finding.zip");
        let elsewhere = tempfile::tempdir().unwrap();
        let target = elsewhere.path().join("a maintainer's $(downloads)");
        zip::ZipArchive::new(File::open(zip).unwrap()).unwrap().extract(&target).unwrap();
        let mut entries = walkdir::WalkDir::new(target).into_iter().flatten();
        let record = entries.find(|entry| entry.file_name() == "finding.json").unwrap().into_path();
        Unpacked {
            folder: record.parent().unwrap().into(),
            record: serde_json::from_slice(&std::fs::read(record).unwrap()).unwrap(),
            repeats: None,
            elsewhere,
        }
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.folder.join(name)).unwrap()
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.elsewhere.path()).env("PATH", "/usr/bin:/bin");
        command.envs(self.repeats.map(|repeats| ("REPEATS", repeats.to_string())));
        command
    }

    /// A variable that would change the stock tool's settings is set, for the script to strip.
    pub fn script(&self, builds: &[&str]) -> Outcome {
        let mut command = self.command("bash");
        Outcome::of(command.arg(self.folder.join("repro.sh")).args(builds).env("LLAMA_ARG_CTX_SIZE", "x"))
    }

    /// Compiles repro.c against an install prefix, with no warning allowed.
    #[track_caller]
    pub fn compile(&self, prefix: &Path, libraries: &[&str]) -> PathBuf {
        let program = self.elsewhere.path().join(format!("repro-{}", prefix.file_name().unwrap().display()));
        let mut command = self.command("cc");
        command.args(["-Wall", "-Wextra", "-Werror"]).arg(self.folder.join("repro.c")).arg("-o").arg(&program);
        command.arg("-I").arg(prefix.join("include")).arg("-L").arg(prefix.join("lib"));
        Outcome::of(command.arg(format!("-Wl,-rpath,{}/lib", prefix.display())).args(libraries)).exits(0);
        program
    }

    /// Runs compiled programs, side A's first, on the models that repro.c's first lines name.
    pub fn program(&self, programs: &[PathBuf], users_model: &Path) -> Outcome {
        let source = self.read("repro.c");
        let usage = source.lines().find(|line| line.starts_with(" *   ./repro")).unwrap();
        let models = usage.split(' ').filter(|word| word.ends_with(".gguf"));
        let models = models.map(|name| if name == "MODEL.gguf" { users_model.into() } else { self.folder.join(name) });
        Outcome::of(self.command(&programs[0]).args(models).args(&programs[1..]))
    }

    /// Compiles and runs a repro.c that holds one operation.
    pub fn operation(&self, prefix: &str) -> Outcome {
        let program = self.compile(Path::new(prefix), &["-lggml", "-lggml-base", "-ldl"]);
        Outcome::of(self.command(program).arg(self.folder.join("operation.bin")))
    }

    /// Whether anything in [`HOSTILE_TEXT`] was run as a command.
    pub fn ran_the_text(&self) -> bool {
        walkdir::WalkDir::new(self.elsewhere.path()).into_iter().flatten().any(|entry| entry.file_name() == "ran")
    }
}
