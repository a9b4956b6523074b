//! How far each kind of operation was from exact arithmetic.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Audit {
    /// By operation, and the type of its weights or cache.
    pub checked: BTreeMap<(String, String), Checked>,
    /// The number of nodes of each operation that nothing could check.
    pub unchecked: BTreeMap<String, u64>,
}

/// The worst node of its kind.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checked {
    pub op: String,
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

impl Checked {
    /// Over 1 is wrong.
    pub fn excess(&self) -> f64 {
        self.error / self.limit
    }
}

impl Audit {
    pub fn add(&mut self, node: Checked) {
        let worst = self.checked.entry((node.op.clone(), node.element_type.clone())).or_default();
        let nodes = worst.nodes + 1;
        if worst.nodes == 0 || node.excess() > worst.excess() {
            *worst = node;
        }
        worst.nodes = nodes;
    }
}
