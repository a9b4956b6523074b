//! Compiles the adapter against a user's build, and caches the result by content.

use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use crate::error::{IoContext, Result};

use crate::sys::libraries;
use crate::worker::adapter_source;

const WRITE: &str = "write to the cache (PPLFUZZ_CACHE can name another) in";
/// More than a compiled adapter takes.
const ADAPTER_BYTES: usize = 256 << 10;

/// The compiled adapter, or why this build can have none. Trouble with the cache is no fault of the build, and an error.
pub fn compile_adapter(includes: &[PathBuf], cache: &Path) -> Result<Result<PathBuf, String>> {
    let folder = cache.join("adapters");
    let llama = match std::fs::read_to_string(includes[0].join("llama.h")) {
        Ok(header) => header,
        Err(error) => return Ok(Err(format!("llama.h can't be read: {error}"))),
    };
    let ggml = includes.iter().find_map(|include| std::fs::read_to_string(include.join("ggml.h")).ok());
    let source = adapter_source::for_headers(&(llama + &ggml.unwrap_or_default()));
    let adapter = folder.join(format!("{}.so", content_hash(&source, includes)));
    if adapter.is_file() {
        return Ok(Ok(adapter));
    }

    std::fs::create_dir_all(&folder).cannot(WRITE, &folder)?;
    let work = tempfile::tempdir_in(&folder).cannot(WRITE, &folder)?;
    std::fs::write(work.path().join("adapter.c"), &source).cannot(WRITE, &folder)?;
    let compiler = std::env::var("CC").ok().and_then(|line| shlex::split(&line)).filter(|words| !words.is_empty());
    let compiler = compiler.unwrap_or_else(|| vec!["cc".into()]);
    let mut command = Command::new(&compiler[0]);
    command.args(&compiler[1..]).args(["-O1", "-Werror=implicit-function-declaration"]).args(libraries::PLUG_IN_FLAGS);
    command.arg(work.path().join("adapter.c")).arg("-o").arg(work.path().join("adapter.so"));
    command.args(adapter_source::COMPILER_FLAGS);
    command.args(includes.iter().flat_map(|include| [Path::new("-I"), include]));
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => {
            return Ok(Err(format!("the C compiler `{}` can't be run ({error}); install one, or set CC", compiler[0])));
        }
    };
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        // A compiler words a full disk in its own way, so the disk is asked.
        std::fs::write(work.path().join("room"), vec![0; ADAPTER_BYTES]).cannot(WRITE, &folder)?;
        let cause = log.lines().find(|line| line.contains("error")).or(log.lines().next()).unwrap_or("no message");
        return Ok(Err(format!("the adapter doesn't compile against its headers ({})", cause.trim())));
    }
    // Synced first, so that a power cut can't leave half a library under the final name.
    let built = work.path().join("adapter.so");
    std::fs::File::open(&built).and_then(|file| file.sync_all()).cannot(WRITE, &folder)?;
    std::fs::rename(built, &adapter).cannot(WRITE, &folder)?;
    Ok(Ok(adapter))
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
