//! What each ggml operation should give, in f64, from the inputs that it really had. docs/audit.md gives the limits.

mod array;
mod attention;
mod product;
mod rows;
#[cfg(test)]
mod tests;

pub use array::Array;
use array::RowIndex;
pub use product::Projections;

use crate::case::fingerprint;
use crate::model::TensorType;

/// Half the gap between 1 and the next number of each type.
const F32_UNIT: f64 = 1.0 / (1 << 24) as f64;
const F16_UNIT: f64 = 1.0 / (1 << 11) as f64;
const BF16_UNIT: f64 = 1.0 / (1 << 8) as f64;
/// The gap between the smallest numbers of F16.
const F16_STEP: f64 = 1.0 / (1 << 24) as f64;
/// Below this, F32 results may be flushed to zero.
const NEGLIGIBLE: f64 = 1e-30;
const SAMPLED_ROWS: usize = 12;

/// One computed node of a graph.
pub struct Node<'a> {
    pub operation: &'a str,
    pub inputs: Vec<Array<'a>>,
    pub output: Array<'a>,
    pub parameters: [i32; 16],
    /// Whether its backend may sum in F16, or round in ways that can only be bounded.
    pub is_coarse: bool,
    /// Varies the samples from node to node.
    pub seed: u64,
}

/// What one value should be.
#[derive(Clone, Copy)]
struct Exact {
    value: f64,
    /// The sum of the sizes of its terms.
    size: f64,
    /// How far rounding can move it.
    slack: f64,
}

/// The value of a node that is furthest over, or nearest to, its limit.
#[derive(Clone, Copy, Debug)]
pub struct Deviation {
    pub error: f64,
    pub limit: f64,
    pub rounding: &'static str,
}

impl Node<'_> {
    fn float(&self, index: usize) -> f64 {
        f32::from_bits(self.parameters[index] as u32).into()
    }

    /// The first, the last, both sides of a tile's edge, and some anywhere.
    fn sample(&self, count: usize, most: usize) -> Vec<usize> {
        let draw = |salt: usize| fingerprint(&(self.seed, count, salt)) as usize;
        let tile = 4 << (draw(0) % 6);
        let edge = draw(1) % count.max(1) / tile * tile;
        let chosen = [0, count.saturating_sub(1), edge, edge.saturating_sub(1)].into_iter();
        if count <= most {
            (0..count).collect()
        } else {
            chosen.chain((4..most).map(|salt| draw(salt) % count)).collect()
        }
    }

    /// Holds some rows of the output against `exact`.
    fn check_rows(&self, exact: impl Fn(RowIndex) -> Option<Vec<Exact>>) -> Option<Deviation> {
        let rows = self.sample(self.output.rows(), SAMPLED_ROWS).into_iter().map(|row| self.output.index_of(row));
        rows.map(|index| Some(self.compare(&self.output.row(index), &exact(index)?)))
            .try_fold(Deviation::NONE, |worst, row| Some(worst.worse(row?)))
    }

    /// Allows for the type that the output is stored in.
    fn compare(&self, computed: &[f64], exact: &[Exact]) -> Deviation {
        let stored_as = self.output.stored_as;
        let blocks = computed.chunks(stored_as.block as usize).zip(exact.chunks(stored_as.block as usize));
        let deviations = blocks.flat_map(|(computed, exact)| {
            let largest = exact.iter().map(|it| it.value.abs()).fold(0.0, f64::max);
            let storing = match stored_as {
                TensorType::F16 => 2.0 * F16_UNIT * largest + F16_STEP,
                TensorType::BF16 => 2.0 * BF16_UNIT * largest,
                // One step of its grid, which need not be even or reach both ends, and whose scale is an F16.
                _ if stored_as.block > 1 => largest / f64::from(1 << (stored_as.bits - 2)) + 256.0 * F16_STEP,
                _ => 0.0,
            };
            let widened =
                move |exact: &Exact| Exact { slack: exact.slack + storing, size: exact.size.max(largest), ..*exact };
            computed.iter().zip(exact).map(move |(computed, exact)| widened(exact).deviation(*computed))
        });
        deviations.fold(Deviation::NONE, Deviation::worse)
    }
}

impl Exact {
    fn deviation(self, computed: f64) -> Deviation {
        // What is infinite or NaN in exact arithmetic is the fault of an earlier node.
        if computed == self.value || !(self.value as f32).is_finite() || !self.slack.is_finite() {
            return Deviation::NONE;
        }
        let size = self.size + NEGLIGIBLE;
        let error = ((computed - self.value).abs() / size).min(f64::from(f32::MAX));
        Deviation { error, limit: (self.slack + NEGLIGIBLE) / size, ..Deviation::NONE }
    }
}

impl Deviation {
    const NONE: Deviation = Deviation { error: 0.0, limit: F32_UNIT, rounding: "f32" };

    pub fn excess(self) -> f64 {
        self.error / self.limit
    }

    fn worse(self, other: Deviation) -> Deviation {
        if other.excess() > self.excess() { other } else { self }
    }
}

/// The relative slack of a sum in F32. Its errors grow with the root of its length, and mostly far less.
fn sum_slack(terms: usize) -> f64 {
    F32_UNIT * (32.0 + 4.0 * (terms as f64).sqrt())
}

/// `None` for an operation, or a form of one, that has no declaration.
pub fn check(node: &Node, projections: &mut Projections) -> Option<Deviation> {
    match node.operation {
        "MUL_MAT" | "MUL_MAT_ID" => product::check(node, projections),
        "FLASH_ATTN_EXT" => {
            node.check_rows(|row| attention::flash(node, row)).map(|it| Deviation { rounding: "bounded", ..it })
        }
        "SOFT_MAX" => node.check_rows(|row| attention::soft_max(node, row)),
        "ROPE" => node.check_rows(|row| attention::rope(node, row)),
        "SET_ROWS" => rows::set_rows(node),
        _ => node.check_rows(|row| rows::exact(node, row)),
    }
}
