//! What a build can do. Code above `target` asks this, and never which engine reaches the build.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::case::{Knob, Side, rules};
use crate::model::WeightType;
use crate::result::Device;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capabilities {
    pub knobs: BTreeSet<Knob>,
    /// The strings in its code that may be environment variables.
    pub variables: BTreeSet<String>,
    /// Flags outside the knob table that it takes, or `None` where no flag can be passed on.
    pub other_flags: Option<BTreeSet<String>>,
    pub devices: Vec<Device>,
    /// The variants of its CPU backend that this processor runs, from the plainest to the usual one.
    pub cpu_variants: Vec<String>,
    pub is_older_fork: bool,
    pub max_sequences: u32,
    /// Whether every bit of the logits is seen.
    pub exact_logits: bool,
    /// Whether it takes routes and preludes.
    pub routes: bool,
    /// Whether the tensors of a run can be recorded.
    pub tracing: bool,
    /// Empty where it doesn't tell.
    pub architectures: Vec<String>,
    /// Whether it tells which tensors an architecture has.
    pub teaches: bool,
    /// All, where it doesn't tell.
    pub types: Vec<WeightType>,
}

impl Capabilities {
    pub fn has(&self, knob: Knob) -> bool {
        self.knobs.contains(&knob)
    }

    pub fn lacks_architecture(&self, name: &str) -> bool {
        !self.architectures.is_empty() && !self.architectures.iter().any(|known| known == name)
    }

    pub fn gpus(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.is_gpu)
    }

    pub fn has_gpu(&self) -> bool {
        self.gpus().next().is_some()
    }

    /// Whether a device compiles each kernel when it is first used. CUDA's and its like come compiled.
    pub fn compiles_shaders(&self) -> bool {
        self.gpus().any(|device| !["CUDA", "ROCm", "MUSA"].contains(&device.backend.as_str()))
    }

    /// On the device that has least.
    pub fn free_device_bytes(&self) -> Option<u64> {
        self.gpus().map(|device| device.free_bytes).min()
    }

    pub fn backends(&self) -> rules::Backends {
        let blas = self.devices.iter().any(|device| device.backend == "BLAS");
        rules::Backends { gpu: self.has_gpu(), blas, own_kernels: self.is_older_fork }
    }

    /// Whether any of the side's work may go to a device.
    pub fn uses_gpu(&self, side: &Side) -> bool {
        self.has_gpu() && !side.knobs.is(Knob::Devices, "none")
    }
}
