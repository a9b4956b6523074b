//! What this machine has.

use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The rest of the first line that starts with `name`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    Some(text.lines().find_map(|line| line.strip_prefix(name))?.trim_start_matches([':', '\t', ' ']))
}

/// Hardware threads that this process may use.
pub fn cores() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

/// llama.cpp's default thread count: one a physical core.
pub fn default_threads() -> u32 {
    System::physical_core_count().map_or(cores(), |physical| cores().min(physical as u32).max(1))
}

/// Bytes that can still be used, within this control group too.
pub fn available_memory() -> u64 {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    // A batch job's limit lies in a nested group, which sysinfo doesn't read.
    let groups = read("/proc/self/cgroup");
    let own = Path::new(field(&groups, "0::").unwrap_or("/"));
    let limit = |group: &Path| read(&format!("/sys/fs/cgroup{}/memory.max", group.display())).trim().parse().ok();
    let group_limit = own.ancestors().filter_map(limit).min().unwrap_or(u64::MAX);
    system.available_memory().min(group_limit)
}

pub fn home() -> Option<PathBuf> {
    std::env::home_dir()
}

/// Does what a shell would have done to a word outside quotes, unless there is a file that is really named so.
pub fn expand_home(word: &str) -> String {
    match (word.strip_prefix('~'), home()) {
        (Some(rest), Some(home))
            if (rest.is_empty() || rest.starts_with(std::path::is_separator)) && !Path::new(word).exists() =>
        {
            format!("{}{rest}", home.display())
        }
        _ => word.to_owned(),
    }
}

/// Where layouts, generated models and scratch files go: the first of the usual places that can be written.
pub fn cache_folder() -> PathBuf {
    let named = std::env::var_os("PPLFUZZ_CACHE").filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual = etcetera::choose_base_strategy().ok().map(|folders| folders.cache_dir().join("pplfuzz"));
    let writable =
        |folder: &PathBuf| std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).is_ok();
    // What is read from here steers a worker, so the last resort is a folder that nobody else could have prepared.
    let private = || tempfile::Builder::new().prefix("pplfuzz-").tempdir().ok().map(tempfile::TempDir::keep);
    named.or(usual.filter(writable)).or_else(private).unwrap_or_else(std::env::temp_dir)
}

/// The machine, without anything that names it or its user.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub system: String,
    pub architecture: String,
    pub cpu: String,
    pub cores: u32,
}

impl Hardware {
    pub fn is_big_endian(&self) -> bool {
        self.architecture == "s390x" || self.architecture.ends_with("-be")
    }
}

pub fn hardware() -> Hardware {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let brand = system.cpus().first().map(sysinfo::Cpu::brand).filter(|brand| !brand.is_empty());
    // Such a name doesn't tell the byte order.
    let mark = if cfg!(all(target_endian = "big", not(target_arch = "s390x"))) { "-be" } else { "" };
    Hardware {
        system: std::env::consts::OS.into(),
        architecture: std::env::consts::ARCH.to_owned() + mark,
        cpu: brand.unwrap_or("unknown").into(),
        cores: cores(),
    }
}
