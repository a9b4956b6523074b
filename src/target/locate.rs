//! Finds the libraries and programs of whatever a user calls a build.

use std::path::{Path, PathBuf};

use super::parts::{Parts, Program, entries, modified};
use crate::case::{is_pasted_program, split_subcommand};
use crate::error::{Result, bad_input};
use crate::sys::libraries;

/// Where a build's files may lie below the folder that names it. The first place that has a file wins.
const PLACES: &[&str] = &[
    // A release archive, a container's /app, an install prefix.
    "",
    "bin",
    "lib",
    "lib64",
    // A CMake build folder, or a checkout with one.
    "src",
    "ggml/src",
    "bin/Release",
    "build/bin",
    "build/src",
    "build/ggml/src",
    "build/bin/Release",
    // Debian's packages.
    "lib/*-linux-gnu*",
    "lib/*-linux-gnu*/llama",
    "lib/*-linux-gnu*/ggml/backends*",
    // llama-cpp-python, from its site-packages or its environment.
    "llama_cpp/lib",
    "lib/python3*/site-packages/llama_cpp/lib",
    "Lib/site-packages/llama_cpp/lib",
    "lib/ollama",
    // Homebrew, which has ggml in a formula of its own, from its prefix and from llama.cpp's keg.
    "libexec",
    "opt/ggml/libexec",
    "../../../opt/ggml/lib",
    "../../../opt/ggml/libexec",
];
/// Below the root of a container, or of unpacked packages.
const PREFIXES: &[&str] = &["app", "usr/local", "usr"];

pub fn locate(build: &str) -> Result<Parts> {
    let typed = Path::new(split_subcommand(build).0);
    let path = resolve(build, typed)?;
    let name = typed.file_stem().unwrap_or_default().to_string_lossy();
    let is_of_build = name.starts_with("llama") || name == "ollama" || libraries::is_of_llama_cpp(typed);
    let folder = match path.parent() {
        Some(folder) if path.is_file() && is_of_build => folder,
        _ if path.is_file() => bad_input!("{build} is no build: name a folder, or a llama-* program"),
        _ => &path,
    };
    let found = Vec::from_iter(roots(folder).into_iter().map(|root| parts_below(build, root)));
    let Some(mut parts) = found.iter().find(|parts| parts.library.is_some() || parts.tool.is_some()).cloned() else {
        if found.iter().any(|parts| !parts.library_folders.is_empty()) {
            bad_input!(
                "{build} is no llama.cpp build: it holds ggml's libraries, but neither libllama nor llama-perplexity. \
                 Some releases of ollama compile llama.cpp into their own program; name a build of llama.cpp instead"
            );
        }
        bad_input!(
            "{build} is no llama.cpp build: it holds neither libllama nor llama-perplexity. Name a CMake build folder \
             (after `cmake --build`), an install prefix, an unpacked release or a llama-perplexity program"
        );
    };
    if path.is_file() && name.starts_with("llama-perplexity") {
        parts.tool = Some(Program { path, subcommand: None });
    }
    Ok(parts.stamped())
}

fn resolve(build: &str, typed: &Path) -> Result<PathBuf> {
    let error = match dunce::canonicalize(typed) {
        Ok(path) => return Ok(path),
        Err(error) => error,
    };
    // A program's path may lack the ending that Windows adds.
    match which::which(typed) {
        Ok(program) => Ok(dunce::canonicalize(&program).unwrap_or(program)),
        Err(_) if is_pasted_program(build) => bad_input!(
            "there is no {} here, or on the PATH; write the path of your own in its place, and keep the flags",
            typed.display()
        ),
        Err(_) if build.starts_with("llama-") && !build.contains('/') => {
            bad_input!("{build} is not on the PATH; name its build folder instead")
        }
        Err(_) => bad_input!("can't open the build {build}: {error}"),
    }
}

/// The folders that `PLACES` may start from, likeliest first.
fn roots(folder: &Path) -> Vec<PathBuf> {
    let is_one_of_the_places = |root: &&Path| *root != folder && places(root).contains(&folder.to_owned());
    let root = folder.ancestors().take(5).find(is_one_of_the_places);
    // A folder that merely has such a name, in a prefix or a checkout with a build of its own, stands for itself.
    let is_whole =
        |root: &&Path| library_in(&[folder.to_owned()]).is_none_or(|own| library_in(&places(root)) == Some(own));
    let root = root.filter(is_whole).unwrap_or(folder);
    // A release archive unpacks into one folder of its own.
    let is_release = |entry: &PathBuf| {
        entry.is_dir() && entry.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"llama-"))
    };
    let unpacked = Vec::from_iter(entries(root).filter(is_release));
    let unpacked = unpacked.first().filter(|_| unpacked.len() == 1).cloned();
    [root.to_owned()].into_iter().chain(unpacked).chain(PREFIXES.iter().map(|prefix| root.join(prefix))).collect()
}

fn places(root: &Path) -> Vec<PathBuf> {
    let is_keg = root.ancestors().nth(2).is_some_and(|above| above.ends_with("Cellar"));
    let below = |place: &&str| {
        let expand =
            |folders: Vec<PathBuf>, part: &str| match glob::Pattern::new(part).ok().filter(|_| part.contains('*')) {
                Some(pattern) => {
                    let matches =
                        |entry: &PathBuf| entry.file_name().is_some_and(|it| pattern.matches_path(it.as_ref()));
                    let mut all = Vec::from_iter(folders.iter().flat_map(|folder| entries(folder)).filter(matches));
                    all.sort();
                    all
                }
                None => folders.iter().map(|folder| folder.join(part)).collect(),
            };
        place.split_terminator('/').fold(vec![root.to_owned()], expand)
    };
    PLACES.iter().filter(|place| is_keg || !place.starts_with("..")).flat_map(below).filter(|it| it.is_dir()).collect()
}

/// Of several versions in one folder, the link without one wins, and then the newest.
fn library_in(places: &[PathBuf]) -> Option<PathBuf> {
    places.iter().find_map(|place| {
        let all = entries(place).filter(|file| libraries::stem(file) == Some("llama") && file.is_file());
        all.min_by_key(|file| (file.as_os_str().len(), std::cmp::Reverse(modified(file))))
    })
}

fn parts_below(build: &str, root: PathBuf) -> Parts {
    let places = places(&root);
    let file = |name: &str| {
        let name = format!("{name}{}", std::env::consts::EXE_SUFFIX);
        places.iter().map(|place| place.join(&name)).find(|path| path.is_file())
    };
    let program = |own, subcommand| {
        let own = file(own).map(|path| Program { path, subcommand: None });
        own.or_else(|| file("llama").map(|path| Program { path, subcommand: Some(subcommand) }))
    };
    let (tool, server) = (program("llama-perplexity", "perplexity"), program("llama-server", "serve"));
    let library = library_in(&places);
    // A second libllama is another build's, and so is all that lies beside it.
    let is_own = |place: &PathBuf| {
        library_in(std::slice::from_ref(place)).is_none_or(|other| Some(other) == library)
            && entries(place).any(|entry| libraries::is_of_llama_cpp(&entry))
    };
    let library_folders = places.iter().filter(|place| is_own(place)).cloned().collect();
    Parts { name: build.into(), stamp: Vec::new(), library, library_folders, tool, server, root }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The build's library, and each of its folders, when it is named in each of these ways.
    #[track_caller]
    fn assert_located(files: &[&str], names: &[&str], folders: &[&str]) -> Parts {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        for file in files.iter().map(|file| root.join(file)) {
            std::fs::create_dir_all(file.parent().unwrap()).and_then(|()| std::fs::write(file, "")).unwrap();
        }
        let located = names.iter().map(|name| locate(root.join(name).to_str().unwrap()).unwrap());
        let checked = located.inspect(|parts| {
            assert_eq!(parts.library, Some(root.join(files[0])), "{}", parts.name);
            let found = Vec::from_iter(parts.library_folders.iter().map(|it| it.canonicalize().unwrap()));
            assert_eq!(found, Vec::from_iter(folders.iter().map(|it| root.join(it))), "{}", parts.name);
        });
        Vec::from_iter(checked).remove(0)
    }

    #[test]
    fn debian_s_and_homebrew_s_backends_are_found_in_their_own_folders() {
        let lib = |rest: &str| format!("usr/lib/s390x-linux-gnu/{rest}");
        let files = [
            &lib("llama/libllama.so.0")[..],
            &lib("libggml.so.0"),
            &lib("ggml/backends0/libggml-cpu-z15.so"),
            "usr/bin/llama-cli",
        ];
        let folders = [&lib("")[..], &lib("llama"), &lib("ggml/backends0")];
        assert_located(&files, &["", "usr", "usr/bin/llama-cli", files[0]], &folders);
        let files = [
            "Cellar/llama.cpp/9/lib/libllama.0.dylib",
            "opt/ggml/lib/libggml.dylib",
            "opt/ggml/libexec/libggml-cpu-apple_m1.so",
        ];
        assert_located(
            &files,
            &["Cellar/llama.cpp/9"],
            &["Cellar/llama.cpp/9/lib", "opt/ggml/lib", "opt/ggml/libexec"],
        );
    }

    #[test]
    fn a_fork_s_older_build_folder_has_its_libraries_beside_their_sources() {
        let files = ["build/src/libllama.so", "build/ggml/src/libggml.so", "build/bin/llama-cli"];
        assert_located(&files, &["", "build", "build/bin/llama-cli"], &["build/src", "build/ggml/src"]);
    }

    #[test]
    fn a_folder_that_is_named_is_not_mixed_with_another_build_around_it() {
        let files = ["lib/ollama/libllama.so", "lib/libllama.so", "lib/libggml.so", "bin/llama-server"];
        assert!(assert_located(&files, &["lib/ollama"], &["lib/ollama"]).server.is_none());
        assert_located(&[files[1], files[0]], &[""], &["lib"]);
    }

    #[test]
    fn the_llama_program_stands_in_for_those_that_an_image_lacks() {
        let files = ["app/libllama.so.1", "app/llama", "app/llama-server"];
        let parts = assert_located(&files, &["", "app", "app/llama serve"], &["app"]);
        assert_eq!([parts.tool, parts.server].map(|it| it.unwrap().subcommand), [Some("perplexity"), None]);
    }
}
