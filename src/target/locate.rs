//! Finds the library, headers and stock tool of whatever a user calls a build.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use super::process;
use crate::case::is_pasted_program;
use crate::error::{Result, bad_input};
use crate::sys::{Child, libraries};

/// Below a CMake build folder, an install prefix, a release archive, or a checkout with a `build` folder.
const PLACES: &[&str] =
    &["", "bin", "lib", "lib64", "src", "bin/Release", "build/bin", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"];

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
    pub tool: Option<PathBuf>,
    pub server: Option<PathBuf>,
    /// Include folders, or why there are none to trust.
    pub headers: Result<Vec<PathBuf>, String>,
    /// The CMake build folder or prefix.
    pub root: PathBuf,
}

pub fn locate(build: &str) -> Result<Parts> {
    let typed = Path::new(build);
    let path = match typed.canonicalize() {
        Ok(path) => path,
        Err(error) => match which::which(build).ok().filter(|_| !build.contains('/')) {
            Some(program) => program.canonicalize().unwrap_or(program),
            None if is_pasted_program(build) => bad_input!(
                "there is no {build} here, or on the PATH; write the path of your own in its place, and keep the flags"
            ),
            None if build.starts_with("llama-") && !build.contains('/') => {
                bad_input!("{build} is not on the PATH; name its build folder instead")
            }
            None => bad_input!("can't open the build {build}: {error}"),
        },
    };
    let name = typed.file_name().unwrap_or_default().to_string_lossy();
    let mut root = match path.parent() {
        Some(folder) if path.is_file() && name.starts_with("llama-") => folder.to_owned(),
        _ if path.is_file() => bad_input!("{build} is no build: name a folder, or a llama-* program"),
        _ => path.clone(),
    };
    if root.ends_with("bin") || root.ends_with("lib") {
        root.pop();
    }
    // A release archive unpacks into one folder of its own.
    let unpacked = entries(&root).filter(|entry| file_name(entry).starts_with("llama-") && entry.is_dir());
    let unpacked: Vec<PathBuf> = unpacked.collect();
    let mut places: Vec<PathBuf> = PLACES.iter().map(|place| root.join(place)).collect();
    places.extend(unpacked.first().filter(|_| unpacked.len() == 1).cloned());
    let find = |names: &[&str]| {
        places.iter().flat_map(|place| names.iter().map(move |name| place.join(name))).find(|path| path.is_file())
    };

    let named_tool = (path.is_file() && name.starts_with("llama-perplexity")).then_some(path);
    let tool = named_tool.or_else(|| find(&["llama-perplexity"]));
    let server = find(&["llama-server"]);
    let library = find(libraries::LLAMA_NAMES);
    if library.is_none() && tool.is_none() {
        bad_input!(
            "{build} is no llama.cpp build: it holds neither libllama nor llama-perplexity. Name a CMake build folder \
             (after `cmake --build`), an install prefix, an unpacked release or a llama-perplexity program"
        );
    }
    places.push(root.join("ggml/src"));
    let library_folders =
        places.into_iter().filter(|place| entries(place).any(|entry| libraries::is_of_llama_cpp(&entry))).collect();
    let headers = library.as_deref().map_or(Err("it has no shared libllama".into()), find_headers);
    let parts =
        Parts { name: build.into(), stamp: Stamp::new(), library, library_folders, tool, server, headers, root };
    Ok(Parts { stamp: parts.current_stamp(), ..parts })
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}

fn find_headers(library: &Path) -> Result<Vec<PathBuf>, String> {
    for folder in library.ancestors().skip(1).take(3) {
        if let Ok(cache) = std::fs::read_to_string(folder.join("CMakeCache.txt")) {
            return source_headers(&cache, library);
        }
        let include = folder.join("include");
        if include.join("llama.h").is_file() && (library.parent() == Some(folder) || is_lib_folder_of(folder, library))
        {
            // Homebrew keeps ggml in a package of its own.
            let shared =
                folder.ancestors().map(|above| above.join("include")).find(|path| path.join("ggml.h").is_file());
            return Ok([include].into_iter().chain(shared).collect());
        }
    }
    Err("it has no llama.h".into())
}

fn is_lib_folder_of(prefix: &Path, library: &Path) -> bool {
    ["lib", "lib64", "bin"].iter().any(|folder| library.starts_with(prefix.join(folder)))
}

/// A build folder's headers are its checkout's, which may have moved on to another commit since.
fn source_headers(cmake_cache: &str, library: &Path) -> Result<Vec<PathBuf>, String> {
    let value = |key: &str| cmake_cache.lines().find_map(|line| Some(line.strip_prefix(key)?.split_once('=')?.1));
    if value("BUILD_SHARED_LIBS:").is_some_and(|shared| ["OFF", "FALSE", "NO", "0"].contains(&&*shared.to_uppercase()))
    {
        return Err("it is configured with BUILD_SHARED_LIBS off, so its libllama is left from an earlier build".into());
    }
    let source = Path::new(value("llama.cpp_SOURCE_DIR:").or(value("CMAKE_HOME_DIRECTORY:")).unwrap_or_default());
    let folders = vec![source.join("include"), source.join("ggml/include")];
    for header in [folders[0].join("llama.h"), folders[1].join("ggml.h"), folders[1].join("ggml-backend.h")] {
        if !header.is_file() {
            return Err(format!("its header {} is gone", header.display()));
        }
        if modified(&header) > modified(library) {
            return Err(format!("{} changed after it was built, so rebuild it", header.display()));
        }
    }
    Ok(folders)
}

impl Parts {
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
        self.libraries().into_iter().chain(self.tool.clone())
    }

    fn current_stamp(&self) -> Stamp {
        self.code().chain(self.server.clone()).map(|path| (path.clone(), modified(&path))).collect()
    }

    /// The build's own words, as llama.cpp's bug template asks for them.
    pub fn version(&self, scratch: &Path) -> Option<String> {
        let from_tool = self.tool.as_ref().and_then(|tool| {
            let mut command = Command::new(tool);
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
        let stem = |path: &Path| file_name(path).split('.').next().map(String::from);
        let is_stranger =
            |path: &&PathBuf| !own.contains(path) && own.iter().any(|library| stem(library) == stem(path));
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
