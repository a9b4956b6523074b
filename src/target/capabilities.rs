//! What a build can do. Code above `target` asks this, and never which engine reaches the build.

use std::collections::BTreeSet;

use super::locate::Parts;
use crate::case::{Kind, Knob, Side, rules};
use crate::model::WeightType;
use crate::result::Device;

#[derive(Clone, Debug)]
pub struct Capabilities {
    pub knobs: BTreeSet<Knob>,
    /// Flags outside the knob table that it takes, or `None` where no flag can be passed on.
    pub other_flags: Option<BTreeSet<String>>,
    pub devices: Vec<Device>,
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

    pub fn backends(&self) -> rules::Backends {
        rules::Backends { gpu: self.has_gpu(), blas: self.devices.iter().any(|device| device.backend == "BLAS") }
    }

    /// Whether any of the side's work may go to a device.
    pub fn uses_gpu(&self, side: &Side) -> bool {
        self.has_gpu() && !side.knobs.is(Knob::Devices, "none")
    }
}

/// The switches whose backend is present and, in a user's build, whose name is in its code.
pub(super) fn switches(devices: &[Device], parts: Option<&Parts>) -> Vec<Knob> {
    let has_backend = |wanted: &str| {
        // The HIP and MUSA backends are the CUDA one, compiled differently.
        let is = |name: &str| name == wanted || matches!((wanted, name), ("CUDA", "ROCm" | "MUSA") | ("Metal", "MTL"));
        wanted == "CPU" || devices.iter().any(|device| is(&device.backend))
    };
    let possible = |knob: &Knob| matches!(knob.spec().kind, Kind::Switch { backend } if has_backend(backend));
    let possible: Vec<Knob> = Knob::ALL.iter().copied().filter(possible).collect();
    let Some(parts) = parts else { return possible };
    let mut found = Vec::new();
    for (path, _) in parts.stamp() {
        let Ok(mut file) = std::fs::File::open(path) else { continue };
        // Blocks overlap, so that a name across two is seen too.
        let mut block = Vec::new();
        while std::io::copy(&mut std::io::Read::take(&mut file, 1 << 20), &mut block).is_ok_and(|read| read > 0) {
            found.extend(
                possible.iter().filter(|knob| memchr::memmem::find(&block, knob.spelling().as_bytes()).is_some()),
            );
            block.drain(..block.len().saturating_sub(64));
        }
    }
    found
}
