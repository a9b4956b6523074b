//! The files of one build, and how its code is run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use super::process;
use crate::error::{Result, bad_input};
use crate::sys::{Child, libraries};

const VERSION_TIME: Duration = Duration::from_secs(5);

/// A build's files, and when each was last changed.
pub type Stamp = Vec<(PathBuf, Option<SystemTime>)>;

#[derive(Clone, Debug)]
pub struct Parts {
    /// The build, as typed.
    pub name: String,
    /// As it was when the build was located.
    pub stamp: Stamp,
    pub library: Option<PathBuf>,
    /// Folders with the build's shared libraries, backends included.
    pub library_folders: Vec<PathBuf>,
    pub tool: Option<Program>,
    pub server: Option<Program>,
    /// The CMake build folder or prefix.
    pub root: PathBuf,
}

/// A program of its own, or a subcommand of `llama`.
#[derive(Clone, Debug)]
pub struct Program {
    pub path: PathBuf,
    pub subcommand: Option<&'static str>,
}

impl Program {
    pub fn command(&self) -> Command {
        let mut command = Child::program(&self.path);
        command.args(self.subcommand);
        command
    }
}

pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}

impl Parts {
    pub fn stamped(self) -> Parts {
        Parts { stamp: self.current_stamp(), ..self }
    }

    /// Its libllama, or why there is none to load.
    pub fn usable_library(&self) -> Result<&Path, String> {
        let library = self.library.as_deref().ok_or("it has no shared libllama")?;
        let cmake = library.ancestors().take(4).find_map(|it| std::fs::read_to_string(it.join("CMakeCache.txt")).ok());
        let is_static = |line: &str| {
            let value = line.strip_prefix("BUILD_SHARED_LIBS:").and_then(|it| it.split_once('='));
            value.is_some_and(|(_, value)| ["OFF", "FALSE", "NO", "0"].contains(&&*value.to_uppercase()))
        };
        match cmake.is_some_and(|cache| cache.lines().any(is_static)) {
            true => {
                Err("it is configured with BUILD_SHARED_LIBS off, so its libllama is left from an earlier build".into())
            }
            false => Ok(library),
        }
    }

    /// The build's shared libraries, with links resolved.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let all = self
            .library_folders
            .iter()
            .flat_map(|folder| entries(folder))
            .filter(|path| libraries::is_of_llama_cpp(path));
        let mut libraries: Vec<PathBuf> = all.filter_map(|path| path.canonicalize().ok()).collect();
        libraries.sort();
        libraries.dedup();
        libraries
    }

    /// The files that hold llama-perplexity's code.
    pub fn code(&self) -> impl Iterator<Item = PathBuf> + use<> {
        self.libraries().into_iter().chain(self.tool.clone().map(|tool| tool.path))
    }

    fn current_stamp(&self) -> Stamp {
        self.code()
            .chain(self.server.clone().map(|server| server.path))
            .map(|path| (path.clone(), modified(&path)))
            .collect()
    }

    /// The build's own words, as llama.cpp's bug template asks for them.
    pub fn version(&self, scratch: &Path) -> Option<String> {
        let from_tool = self.tool.as_ref().or(self.server.as_ref()).and_then(|program| {
            let mut command = program.command();
            self.prepare(&mut command, &BTreeMap::new()).ok()?;
            command.arg("--version").stdin(std::process::Stdio::null());
            let mut child = Child::spawn(command, scratch).ok()?;
            child.wait_at_most(VERSION_TIME);
            let log = child.output(1 << 16);
            Some(log[log.find("version:")?..].trim().to_owned())
        });
        let from_cmake = || {
            let places = ["llama-config.cmake", "lib/cmake/llama/llama-config.cmake"];
            let config = places.iter().find_map(|place| std::fs::read_to_string(self.root.join(place)).ok())?;
            let value =
                |key| config.lines().find_map(|line| line.strip_prefix(key)).map(|v| v.trim_matches([' ', ')']));
            Some(format!("version: {} ({})", value("set(LLAMA_BUILD_NUMBER")?, value("set(LLAMA_BUILD_COMMIT")?))
        };
        from_tool.or_else(from_cmake)
    }

    pub fn sha256(&self) -> String {
        let mut hash = Sha256::new();
        for path in self.code() {
            let _ = std::fs::File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut hash));
        }
        hex::encode(hash.finalize())
    }

    /// Sets a command up to run this build's code with a side's variables. Fails if the build has changed meanwhile.
    pub fn prepare(&self, command: &mut Command, environment: &BTreeMap<String, String>) -> Result<()> {
        if self.current_stamp() != self.stamp {
            bad_input!("{} was rebuilt while pplfuzz was using it; start again", self.name);
        }
        process::set_environment(command, environment);
        // This outranks the run path of a copied build folder, and brings a conda prefix's own C++ runtime.
        let variable = libraries::SEARCH_PATH_VARIABLE;
        let inherited = environment.get(variable).map(Into::into).or(std::env::var_os(variable));
        let folders = self.library_folders.iter().cloned().chain(inherited.iter().flat_map(std::env::split_paths));
        command.env(variable, std::env::join_paths(folders).unwrap_or_default());
        Ok(())
    }

    /// Fails if a library in `mapped` stands in for one of this build's own.
    pub fn require_own(&self, mapped: &[PathBuf]) -> Result<()> {
        let (name, own) = (&self.name, self.libraries());
        let is_stranger = |path: &&PathBuf| {
            !own.contains(path) && own.iter().any(|library| libraries::stem(library) == libraries::stem(path))
        };
        match mapped.iter().find(is_stranger).map(|path| path.display()) {
            Some(stranger) => {
                bad_input!(
                    "{name} loads {stranger} instead of its own library; rebuild it in place, or unset LD_PRELOAD"
                )
            }
            None => Ok(()),
        }
    }
}
