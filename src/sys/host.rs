//! What this machine has, and what its processes are doing. Where there is no /proc, the answers are cautious.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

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
    let siblings = |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings")).ok();
    let physical = (0..).map_while(siblings).collect::<BTreeSet<_>>().len() as u32;
    if physical == 0 { cores() } else { physical.min(cores()) }
}

/// Bytes that can still be used, within this control group too.
pub fn available_memory() -> u64 {
    let kilobytes = field(&read("/proc/meminfo"), "MemAvailable").and_then(|n| n.trim_end_matches(" kB").parse().ok());
    let groups = read("/proc/self/cgroup");
    let own = Path::new(field(&groups, "0::").unwrap_or("/"));
    let limit = |group: &Path| read(&format!("/sys/fs/cgroup{}/memory.max", group.display())).trim().parse().ok();
    let group_limit = own.ancestors().filter_map(limit).min().unwrap_or(u64::MAX);
    kilobytes.map_or(8 << 30, |kilobytes: u64| kilobytes << 10).min(group_limit)
}

/// Processes that the kernel has killed for lack of memory since it started.
pub fn memory_kills() -> u64 {
    field(&read("/proc/vmstat"), "oom_kill").and_then(|count| count.parse().ok()).unwrap_or(0)
}

pub struct Activity {
    pub cpu_time: Duration,
    /// It could run, or is waiting for the disk.
    pub waits_for_machine: bool,
}

pub fn activity(process: u32) -> Option<Activity> {
    let status = read(&format!("/proc/{process}/stat"));
    let fields: Vec<&str> = status.rsplit_once(')')?.1.split_whitespace().collect();
    let ticks = fields.get(11)?.parse::<u64>().ok()? + fields.get(12)?.parse::<u64>().ok()?;
    // Linux counts in hundredths of a second on every architecture that llama.cpp runs on.
    Some(Activity { cpu_time: Duration::from_millis(ticks * 10), waits_for_machine: matches!(fields[0], "R" | "D") })
}

pub fn home() -> Option<PathBuf> {
    std::env::home_dir()
}

/// Where adapters, generated models and scratch files go: the first of the usual places that can be written.
pub fn cache_folder() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let usual =
        variable("XDG_CACHE_HOME").or(home().map(|home| home.join(".cache"))).map(|cache| cache.join("pplfuzz"));
    let writable =
        |folder: &PathBuf| std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).is_ok();
    // Adapters are loaded from here, so the last resort is a folder that nobody else could have prepared.
    let private = || tempfile::Builder::new().prefix("pplfuzz-").tempdir().ok().map(tempfile::TempDir::keep);
    variable("PPLFUZZ_CACHE").or(usual.filter(writable)).or_else(private).unwrap_or_else(std::env::temp_dir)
}

/// The machine, without anything that names it or its user.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    pub system: String,
    pub architecture: String,
    pub cpu: String,
    pub cores: u32,
}

pub fn hardware() -> Hardware {
    Hardware {
        system: std::env::consts::OS.into(),
        architecture: std::env::consts::ARCH.into(),
        cpu: field(&read("/proc/cpuinfo"), "model name").unwrap_or("unknown").into(),
        cores: cores(),
    }
}
