//! How far each kind of operation was from exact arithmetic.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Operation;

/// What an audit looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Auditing {
    /// Each node alone, against exact arithmetic.
    Nodes,
    /// The same, and the first wrong node is exported.
    Export,
    /// Stretches of nodes that the backend is free to fuse, against the same nodes one at a time.
    Fusion,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Audit {
    /// One for each operation and type.
    pub checked: Vec<Checked>,
    /// The number of nodes of each operation that nothing could check.
    pub unchecked: BTreeMap<String, u64>,
    pub first_wrong: Option<Checked>,
    /// With its [data](Operation::data), which serde leaves out of it.
    pub export: Option<(Operation, serde_bytes::ByteBuf)>,
}

/// The worst node of its kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checked {
    pub op: String,
    /// Of its weights or cache, or else of its output.
    #[serde(rename = "type")]
    pub element_type: String,
    /// The name of its weight, or else its own.
    pub name: String,
    /// Relative to the sum of the sizes of the terms that make the value.
    pub error: f64,
    pub limit: f64,
    /// The way of rounding that it comes nearest to.
    pub rounding: String,
    pub operands: String,
    pub backend: String,
    pub nodes: u64,
}

/// What a comparison keeps of one side's audit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditSummary {
    pub checked: u64,
    pub unchecked: u64,
    /// The first wrong node, or else the one nearest to its limit.
    pub worst: Option<Checked>,
    /// The operations of which a node was checked.
    #[serde(default)]
    pub ops: BTreeSet<String>,
    /// Each operation and type of which a node was wrong.
    #[serde(default)]
    pub wrong: BTreeSet<(String, String)>,
}

impl Checked {
    /// Over 1 is wrong.
    pub fn excess(&self) -> f64 {
        self.error / self.limit
    }

    pub fn is_wrong(&self) -> bool {
        self.excess() > 1.0
    }

    pub fn kernel(&self) -> (String, String) {
        (self.op.clone(), self.element_type.clone())
    }
}

impl AuditSummary {
    /// Whether this node's kernel is wrong here too, first or not.
    pub fn faults(&self, node: &Checked) -> bool {
        self.wrong.contains(&node.kernel())
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Checked { op, operands, backend, error, limit, .. } = self;
        write!(f, "{op} of {operands} on {backend} has an error of {error:.1e}, where rounding explains {limit:.1e}")
    }
}

impl Audit {
    /// Counts a node. `describe` is called only if the node is worth keeping.
    pub fn add(&mut self, op: &str, element_type: &str, excess: f64, describe: impl FnOnce() -> Checked) {
        let place = self.checked.iter().position(|it| it.op == op && it.element_type == element_type);
        if let Some(worst) = place.map(|place| &mut self.checked[place]).filter(|worst| excess <= worst.excess()) {
            worst.nodes += 1;
            return;
        }
        let node = Checked { nodes: 1, ..describe() };
        if node.is_wrong() {
            self.first_wrong.get_or_insert_with(|| node.clone());
        }
        let earlier = place.map_or(0, |place| self.checked.swap_remove(place).nodes);
        self.checked.push(Checked { nodes: earlier + 1, ..node });
    }

    pub fn operations(&self) -> impl Iterator<Item = &str> {
        self.checked.iter().map(|it| &it.op).chain(self.unchecked.keys()).map(String::as_str)
    }

    pub fn summary(&self) -> AuditSummary {
        let nearest = self.checked.iter().max_by(|one, other| one.excess().total_cmp(&other.excess()));
        AuditSummary {
            ops: self.checked.iter().map(|it| it.op.clone()).collect(),
            wrong: self.checked.iter().filter(|it| it.is_wrong()).map(Checked::kernel).collect(),
            checked: self.checked.iter().map(|it| it.nodes).sum(),
            unchecked: self.unchecked.values().sum(),
            worst: self.first_wrong.as_ref().or(nearest).cloned(),
        }
    }
}
