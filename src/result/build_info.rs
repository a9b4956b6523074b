//! What a finding records of the builds that it was made on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::sys::host::Hardware;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub description: String,
    pub backend: String,
    pub free_bytes: u64,
    /// Whether `-dev` takes it.
    pub is_gpu: bool,
}

/// What a finding records of a build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BuildInfo {
    /// As typed, or `builtin`.
    pub name: String,
    /// `builtin`, `library` or `tool`.
    pub engine: String,
    pub version: String,
    /// Of its libraries and tool; empty for the built-in one.
    pub sha256: String,
    pub devices: Vec<Device>,
    pub system: String,
    /// The variables that it reads, and that were set where pplfuzz ran.
    #[serde(default)]
    pub inherited: BTreeMap<String, String>,
    /// Where it ran, if that was behind a runner. The runner itself is never recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<Hardware>,
}
