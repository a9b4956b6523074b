//! A case whose verdict broke its expectation, and all that is known about it. `store` writes it and `report` shows it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Argument, BuildInfo, Comparison, Operation, Rate};
use crate::case::{Case, Knob};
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
    /// The text and flags of `original` on a twin, where they show the fault and the smallest case has others.
    pub stand_in: Option<Evidence>,
    /// The symptom in words. It is the [signature](Finding::signature) that tells one bug from another.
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

impl Origin {
    pub fn now() -> Origin {
        Origin { pplfuzz: env!("CARGO_PKG_VERSION").into(), ..Origin::default() }
    }
}

/// What the fault needs, and where it starts. Every part is optional, since finding out takes time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    /// Each knob and switch, changed alone.
    pub flips: Vec<Flip>,
    /// Such as "passes at 4,750 tokens, fails at 4,751".
    pub edges: Vec<String>,
    /// Which side departs from a plain CPU reference or from exact arithmetic, in words.
    pub odd_one_out: Option<String>,
    /// Whether each side's logits depart from the plain CPU reference.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub departs: Option<[bool; 2]>,
    pub trace: Option<Trace>,
    /// The first node that an audit finds wrong.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<Operation>,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<Argument>,
}

/// One of a finding's cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Minimal,
    Amplified,
    Original,
    StandIn,
}

impl Variant {
    pub const ALL: [Variant; 4] = [Variant::Minimal, Variant::Amplified, Variant::Original, Variant::StandIn];

    pub fn of(self, finding: &Finding) -> Option<&Evidence> {
        match self {
            Variant::Minimal => Some(&finding.minimal),
            Variant::Amplified => finding.amplified.as_ref(),
            Variant::Original => finding.original.as_ref(),
            Variant::StandIn => finding.stand_in.as_ref(),
        }
    }
}

impl Finding {
    /// Not shrunk or explained as yet.
    pub fn new(minimal: Evidence, builds: [BuildInfo; 2], two_builds: bool) -> Finding {
        let elsewhere = builds[0].machine.clone().filter(|_| builds[0].machine == builds[1].machine);
        Finding {
            minimal,
            amplified: None,
            original: None,
            stand_in: None,
            cause: String::new(),
            fully_shrunk: false,
            builds,
            two_builds,
            hardware: elsewhere.unwrap_or_else(host::hardware),
            origin: Origin::now(),
            pieces: Vec::new(),
            explanation: Explanation::default(),
        }
    }

    /// A trace stands in for the smaller case's own until that is made, but not one of another family's graph.
    pub(crate) fn shrink_to(&mut self, smaller: Evidence) {
        let [before, after] = [&self.minimal, &smaller].map(|it| it.case.recipe().map(|recipe| &recipe.family));
        self.explanation.trace.take_if(|_| before != after);
        self.minimal = smaller;
    }

    /// The one that each side ran on.
    pub fn machines(&self) -> impl Iterator<Item = &Hardware> {
        self.builds.iter().map(|build| build.machine.as_ref().unwrap_or(&self.hardware))
    }

    pub fn is_of_windows(&self) -> bool {
        self.machines().any(|machine| machine.system == "windows")
    }

    /// The smallest case on the model that the fault was found with.
    pub fn own_evidence(&self) -> &Evidence {
        self.original.as_ref().unwrap_or(&self.minimal)
    }

    /// Whether the smallest case, on a twin, has another text or other flags than the case on the user's model.
    pub fn has_smaller_twin_case(&self) -> bool {
        let twin = &self.minimal.case;
        self.original.as_ref().is_some_and(|original| original.case.with_model(&twin.a.model) != *twin)
    }

    pub fn evidence_mut(&mut self) -> impl Iterator<Item = &mut Evidence> {
        [&mut self.minimal].into_iter().chain(&mut self.amplified).chain(&mut self.original).chain(&mut self.stand_in)
    }
}

impl Explanation {
    /// The flips of both sides under which the fault goes away, switches first.
    pub fn cures(&self) -> Vec<&Flip> {
        let is_switch =
            |flip: &Flip| Knob::ALL.iter().any(|knob| knob.is_switch() && flip.change.contains(knob.spelling()));
        let mut cures: Vec<&Flip> =
            self.flips.iter().filter(|flip| flip.sides == Flip::BOTH && flip.fault_stays == Some(false)).collect();
        cures.sort_by_key(|flip| !is_switch(flip));
        cures
    }
}

impl Flip {
    pub const BOTH: &str = "both";
}

impl Tensor {
    /// Stands for the operation where the sides take different steps, so that one fault keeps one name.
    pub const SEVERAL: &str = "several operations";

    pub fn weight(&self) -> Option<&Argument> {
        self.arguments.iter().find(|argument| argument.weight.is_some())
    }
}

/// What a finding means for the build under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    New,
    /// The base has it too, or `--known` lists it.
    Known,
    /// Only the base has it.
    Fixed,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["new", "known", "fixed"][*self as usize])
    }
}
