//! Compiles the adapter against a user's build, and caches the result by content.

use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use crate::sys::libraries;
use crate::worker::adapter_source;

/// The compiled adapter, or why there is none.
pub fn compile_adapter(includes: &[PathBuf], cache: &Path) -> Result<PathBuf, String> {
    let folder = cache.join("adapters");
    let io_error = |error: std::io::Error| format!("the adapter can't be written to {}: {error}", folder.display());
    let llama =
        std::fs::read_to_string(includes[0].join("llama.h")).map_err(|e| format!("llama.h can't be read: {e}"))?;
    let ggml = includes.iter().find_map(|include| std::fs::read_to_string(include.join("ggml.h")).ok());
    let source = adapter_source::for_headers(&(llama + &ggml.unwrap_or_default()));
    let adapter = folder.join(format!("{}.so", content_hash(&source, includes)));
    if adapter.is_file() {
        return Ok(adapter);
    }

    std::fs::create_dir_all(&folder).map_err(io_error)?;
    let work = tempfile::tempdir_in(&folder).map_err(io_error)?;
    std::fs::write(work.path().join("adapter.c"), &source).map_err(io_error)?;
    let compiler = std::env::var("CC").ok().and_then(|line| shlex::split(&line)).filter(|words| !words.is_empty());
    let compiler = compiler.unwrap_or_else(|| vec!["cc".into()]);
    let mut command = Command::new(&compiler[0]);
    command.args(&compiler[1..]).args(["-O1", "-Werror=implicit-function-declaration"]).args(libraries::PLUG_IN_FLAGS);
    command.arg(work.path().join("adapter.c")).arg("-o").arg(work.path().join("adapter.so"));
    command.args(adapter_source::COMPILER_FLAGS);
    command.args(includes.iter().flat_map(|include| [Path::new("-I"), include]));
    let output = command
        .output()
        .map_err(|error| format!("the C compiler `{}` can't be run ({error}); install one, or set CC", compiler[0]))?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        let cause = log.lines().find(|line| line.contains("error")).or(log.lines().next()).unwrap_or("no message");
        return Err(format!("the adapter doesn't compile against its headers ({})", cause.trim()));
    }
    // Synced first, so that a power cut can't leave half a library under the final name.
    let built = work.path().join("adapter.so");
    std::fs::File::open(&built).and_then(|file| file.sync_all()).map_err(io_error)?;
    std::fs::rename(built, &adapter).map_err(io_error)?;
    Ok(adapter)
}

fn content_hash(source: &str, includes: &[PathBuf]) -> String {
    let is_llama_header = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ["llama", "ggml", "gguf"].iter().any(|start| name.starts_with(start))
    };
    let entries = includes.iter().flat_map(std::fs::read_dir).flatten().flatten();
    let mut headers: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(is_llama_header).collect();
    headers.sort();
    let mut hash = Sha256::new_with_prefix(source);
    hash.update(std::env::consts::ARCH);
    hash.update(adapter_source::COMPILER_FLAGS.concat());
    headers.iter().flat_map(std::fs::read).for_each(|content| hash.update(content));
    hex::encode(&hash.finalize()[..12])
}
