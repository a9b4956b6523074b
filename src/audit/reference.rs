//! Holds a node against another run of it, where there is no exact one. Only the rows' sizes can set its limit.

use super::{Array, BF16_UNIT, Checker, Deviation, Exact, F16_STEP, F16_UNIT, Node, largest};
use crate::model::TensorType;

/// Where the other output came from.
#[derive(Clone, Copy, PartialEq)]
pub enum Reference {
    /// The build's own CPU backend, on one thread and its plainest paths.
    Cpu,
    /// The same backend, one node at a time. Fusing changes only the last bits of F32, or of a table in F16.
    Unfused,
}

/// Whether the CPU's answer is near enough to every right one. These round or choose in ways that are their own.
pub fn has_reference(node: &Node) -> bool {
    !["MUL_MAT", "FLASH_ATTN"].iter().any(|start| node.operation.starts_with(start))
        && ![TensorType::I32, TensorType::I64].contains(&node.output.stored_as)
}

fn slack(node: &Node, reference: Reference) -> f64 {
    match node.inputs.iter().map(|input| input.stored_as.bits).min() {
        _ if reference == Reference::Unfused => 8.0 * F16_UNIT,
        Some(..=8) => 32.0 * BF16_UNIT,
        Some(..=16) => 8.0 * BF16_UNIT,
        _ if node.is_coarse => 32.0 * F16_UNIT,
        // The CPU has tables in F16 for some functions.
        _ => 4.0 * F16_UNIT,
    }
}

impl Checker {
    /// `other` has the layout of the node's output.
    pub fn compare(&mut self, node: &Node, other: &Array, reference: Reference) -> Deviation {
        self.worst = Deviation::default();
        let rows = self.sample_rows(node, other.rows());
        let rows: Vec<(usize, Vec<f64>)> = rows.into_iter().map(|row| (row, other.row(other.index_of(row)))).collect();
        // A row may be small only because its terms cancel.
        let finite = |row: &[f64]| largest(&row.iter().copied().filter(|it| it.is_finite()).collect::<Vec<_>>());
        let size = rows.iter().map(|(_, values)| finite(values)).fold(0.0, f64::max);
        let slack = size * slack(node, reference) + if node.is_coarse { F16_STEP } else { 0.0 };
        for (row, values) in rows {
            let mut exact = Vec::from_iter(values.into_iter().map(|value| Exact { value, size, slack }));
            self.hold(node, row * other.shape[0], &node.output.row(other.index_of(row)), &mut exact);
        }
        Deviation { rounding: if reference == Reference::Cpu { "cpu" } else { "unfused" }, ..self.worst }
    }
}
