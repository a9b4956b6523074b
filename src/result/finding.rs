//! A case whose verdict broke its expectation, and all that is known about it. `store` writes it and `report` shows it.

use serde::{Deserialize, Serialize};

use super::{BuildInfo, Comparison, Rate};
use crate::case::Case;
use crate::sys::host::{self, Hardware};

/// A case, and what it showed.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    pub case: Case,
    pub comparison: Comparison,
    pub rate: Rate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// The smallest case. Its text is long enough for the stock tool, which wants two chunks.
    pub minimal: Evidence,
    /// Where the smallest case is faint: a short one whose difference shows in the stock tool's four decimals.
    pub amplified: Option<Evidence>,
    /// Where the smallest case is on a twin: the case on the user's own model.
    pub original: Option<Evidence>,
    /// Findings with equal causes are one finding.
    pub cause: String,
    /// False while shrinking has yet to start or finish.
    pub fully_shrunk: bool,
    /// Side A's, then side B's.
    pub builds: [BuildInfo; 2],
    /// Whether the sides ran on different builds.
    pub two_builds: bool,
    pub hardware: Hardware,
    pub origin: Origin,
    /// The text of each token that side A decodes in the smallest case; empty where the engine can't tell.
    pub pieces: Vec<String>,
    pub explanation: Explanation,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub pplfuzz: String,
    pub seed: u64,
    /// Comparisons and seconds into the campaign at which the fault first showed.
    pub comparisons: u64,
    pub seconds: f64,
}

/// What the fault needs, and where it starts. Every part is optional, since finding out takes time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    /// Each knob and switch, changed alone.
    pub flips: Vec<Flip>,
    /// Such as "passes at 4,750 tokens, fails at 4,751".
    pub edges: Vec<String>,
    /// Which side departs from a plain CPU reference, in a sentence.
    pub odd_one_out: Option<String>,
    pub trace: Option<Trace>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flip {
    /// As it would be typed, such as `-ub 1` or `GGML_CUDA_DISABLE_GRAPHS=1`, or `F16 weights`.
    pub change: String,
    /// `both`, `a` or `b`.
    pub sides: String,
    pub verdict: crate::result::Verdict,
    /// `None` where the change couldn't be run, or can't tell.
    pub fault_stays: Option<bool>,
    /// Why it can't tell, such as "it makes both sides the same", or that the case has this setting already.
    #[serde(default)]
    pub remark: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trace {
    /// Tracing forces synchronisation and stops fusion, so a fault that goes away under it is a clue.
    pub vanished: bool,
    /// The first tensor that differs beyond its inputs.
    pub culprit: Option<Tensor>,
    /// The largest relative difference in each layer, among its products with weights and the culprit.
    pub by_layer: Vec<f64>,
    /// Sentences on how far to trust the culprit, or why there is none.
    #[serde(default)]
    pub remark: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    pub name: String,
    pub layer: Option<u32>,
    pub operation: String,
    #[serde(rename = "type")]
    pub element_type: String,
    pub shape: [i64; 4],
    pub backend: String,
    pub relative_difference: f64,
}

/// One of a finding's cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Minimal,
    Amplified,
    Original,
}

impl Variant {
    pub const ALL: [Variant; 3] = [Variant::Minimal, Variant::Amplified, Variant::Original];

    pub fn of(self, finding: &Finding) -> Option<&Evidence> {
        match self {
            Variant::Minimal => Some(&finding.minimal),
            Variant::Amplified => finding.amplified.as_ref(),
            Variant::Original => finding.original.as_ref(),
        }
    }
}

impl Finding {
    /// Not shrunk or explained as yet.
    pub fn new(minimal: Evidence, builds: [BuildInfo; 2], two_builds: bool) -> Finding {
        Finding {
            minimal,
            amplified: None,
            original: None,
            cause: String::new(),
            fully_shrunk: false,
            builds,
            two_builds,
            hardware: host::hardware(),
            origin: Origin { pplfuzz: env!("CARGO_PKG_VERSION").into(), ..Origin::default() },
            pieces: Vec::new(),
            explanation: Explanation::default(),
        }
    }

    pub fn evidence_mut(&mut self) -> impl Iterator<Item = &mut Evidence> {
        [&mut self.minimal].into_iter().chain(&mut self.amplified).chain(&mut self.original)
    }
}
