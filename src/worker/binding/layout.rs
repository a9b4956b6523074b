//! Where one build keeps each field of its parameters, as the probe found it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::case::{Knob, Scope};
use crate::model::TensorType;
use crate::result::Stage;

/// Fields go by their names in llama.h.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub offsets: BTreeMap<String, Place>,
    /// Fields that can have no effect on this build and machine, so that a value for one is taken and not written.
    pub idle: BTreeSet<String>,
    /// The numbers behind llama.h's constants.
    pub constants: BTreeMap<String, i32>,
    /// Where even the defaults failed. No field that shows only from there on could be found.
    pub failed: Option<Stage>,
    pub had_gpu: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub is_of_model: bool,
    pub offset: usize,
    pub size: usize,
}

/// No run can be made without these.
pub const ESSENTIAL: [&str; 6] = ["n_ctx", "n_batch", "n_ubatch", "n_seq_max", "n_threads", "n_threads_batch"];

/// The fields that a knob can be set through. A build has at most one of them.
pub fn fields_of(knob: Knob) -> Vec<&'static str> {
    match knob {
        Knob::FlashAttention => vec!["flash_attn_type", "flash_attn"],
        Knob::NoMmap => vec!["load_mode", "use_mmap"],
        Knob::Devices => vec!["devices"],
        Knob::TensorSplit => vec!["tensor_split"],
        Knob::OverrideTensor | Knob::CpuExperts | Knob::CpuExpertLayers => vec!["tensor_buft_overrides"],
        Knob::OverrideKv => vec!["kv_overrides"],
        _ => Vec::from_iter(knob.spec().field.map(|(field, _)| field)),
    }
}

impl Layout {
    pub fn has_field(&self, field: &str) -> bool {
        self.offsets.contains_key(field) || self.idle.contains(field)
    }

    pub fn has_type(&self, stored_as: TensorType) -> bool {
        self.constants.contains_key(&format!("GGML_TYPE_{}", stored_as.name.to_uppercase()))
    }

    /// A build that makes no context at all is given every knob, so that its runs get as far as that failure.
    pub fn is_of_broken_build(&self) -> bool {
        matches!(self.failed, Some(Stage::Load | Stage::Context))
    }

    pub fn has(&self, knob: Knob) -> bool {
        let can_set = |field: &&str| self.has_field(field) || self.is_of_broken_build();
        knob.spec().scope == Scope::Run || fields_of(knob).iter().any(can_set)
    }
}
