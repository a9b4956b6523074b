//! One wrong node, with all that it takes to run it alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Checked;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Operation {
    pub node: Checked,
    /// Its name and number in the build's `ggml_op`, where all activations are one `UNARY` or `GLU`.
    pub ggml_op: String,
    pub ggml_op_number: u32,
    pub parameters: [i32; 16],
    pub inputs: Vec<Layout>,
    pub output: Layout,
    /// The input whose memory the output is.
    pub overwrites: Option<usize>,
    /// The counts that its run had, for one token and for a batch.
    pub threads: Vec<u32>,
    pub variables: BTreeMap<String, String>,
    /// `None` where only a sum of many values is over its limit.
    pub errors: Option<ErrorMap>,
    /// The bytes of each input, and then each [`Expected`] value. Empty where that is too much, or once it is stored.
    #[serde(skip)]
    pub data: Arc<[u8]>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    #[serde(rename = "type")]
    pub element_type: String,
    pub shape: [i64; 4],
    /// In bytes.
    pub strides: [usize; 4],
    pub buffer: String,
    /// Whether the operation's data holds it. What the operation only writes is left out.
    pub is_saved: bool,
}

/// Where in an output its wrong values lie. A column is a place in the first dimension, and a row one in the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ErrorMap {
    pub checked: usize,
    pub wrong: usize,
    /// The first and last that hold a wrong value.
    pub columns: [usize; 2],
    pub rows: [usize; 2],
    /// The columns and rows of the output.
    pub size: [usize; 2],
    pub regions: Vec<Region>,
}

/// A rectangle of cells that each hold a wrong value, by its first and last column and row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Region {
    pub columns: [usize; 2],
    pub rows: [usize; 2],
    /// How many times its limit the worst value is.
    pub excess: f32,
}

pub struct Expected {
    pub row: usize,
    pub column: usize,
    pub value: f64,
    pub slack: f64,
}

impl Expected {
    /// As the reproducer reads it, in the byte order of the inputs. Rounding the bounds to F32 shuts out no F32 value.
    pub fn to_bytes(&self) -> impl Iterator<Item = u8> + use<> {
        let [least, most] = [self.value - self.slack, self.value + self.slack].map(|bound| (bound as f32).to_bits());
        [self.row as u32, self.column as u32, least, most].into_iter().flat_map(u32::to_ne_bytes)
    }
}
