//! A summary of every tensor that a traced run computed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Sketch;

/// Follows from a node's operation and inputs, back to the nearest products with weights. llama.cpp's own names
/// won't do: they repeat, change between builds, and number unnamed nodes by their place in the graph.
pub type NodeId = u64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub layer: Option<u32>,
    pub operation: String,
    pub element_type: String,
    /// In the first ubatch that has any of it.
    pub shape: [i64; 4],
    pub backend: String,
    /// A product with a weight, which any graph of the model has.
    pub is_landmark: bool,
    /// Its place in the pass that first computed it.
    pub order: usize,
    /// Each computed input after its place among the arguments. Passes with different graphs add to it.
    pub inputs: BTreeSet<(usize, NodeId)>,
    pub arguments: Vec<Argument>,
    pub sketch: Sketch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Argument {
    /// Its name in the GGUF, if it is a weight.
    pub weight: Option<String>,
    #[serde(rename = "type")]
    pub element_type: String,
    pub shape: [i64; 4],
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.shape.iter().rposition(|length| *length != 1).unwrap_or(0) + 1;
        let shape: Vec<String> = self.shape[..rank].iter().map(i64::to_string).collect();
        self.weight.iter().try_for_each(|name| write!(f, "{name} "))?;
        write!(f, "{}[{}]", self.element_type, shape.join(","))
    }
}

impl Node {
    pub fn is_view(&self) -> bool {
        is_view(&self.operation)
    }
}

pub fn is_view(operation: &str) -> bool {
    matches!(operation, "VIEW" | "RESHAPE" | "PERMUTE" | "TRANSPOSE")
}

/// The tensors of a run that depend on the tokens of their own ubatch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Graph {
    pub nodes: BTreeMap<NodeId, Node>,
    pub outputs: BTreeSet<NodeId>,
}

impl Graph {
    pub fn absorb(&mut self, other: Graph) {
        self.outputs.extend(other.outputs);
        for (id, node) in other.nodes {
            if let Some(known) = self.nodes.get_mut(&id) {
                known.sketch.absorb(&node.sketch);
                known.inputs.extend(node.inputs);
            } else {
                self.nodes.insert(id, node);
            }
        }
    }
}
