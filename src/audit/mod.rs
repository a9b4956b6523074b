//! What each ggml operation should give, in f64, from the inputs that it really had. docs/audit.md gives the limits.

mod array;
mod attention;
mod checker;
mod choice;
mod declarations;
mod export;
mod product;
mod recurrent;
mod reference;
mod rounding;
mod rows;
#[cfg(test)]
mod tests;

pub use array::Array;
pub use checker::{Checker, Deviation};
pub use reference::{Reference, has_reference};

use crate::case::fingerprint;

/// Half the gap between 1 and the next number of each type.
const F32_UNIT: f64 = 1.0 / (1 << 24) as f64;
const F16_UNIT: f64 = 1.0 / (1 << 11) as f64;
const BF16_UNIT: f64 = 1.0 / (1 << 8) as f64;
/// The gap between the smallest numbers of F16.
const F16_STEP: f64 = 1.0 / (1 << 24) as f64;
/// A few roundings, and a library's or a vector unit's exponential.
const FUNCTION_SLACK: f64 = 256.0 * F32_UNIT;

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

impl Exact {
    fn copied(value: f64) -> Exact {
        Exact { value, size: value.abs(), slack: 0.0 }
    }

    fn near(value: f64, size: f64) -> Exact {
        Exact { value, size, slack: size * FUNCTION_SLACK }
    }

    fn relative(value: f64) -> Exact {
        Exact::near(value, value.abs())
    }
}

impl Node<'_> {
    fn float(&self, index: usize) -> f64 {
        f32::from_bits(self.parameters[index] as u32).into()
    }

    /// The first, the last, both sides of a tile's edge, and some anywhere.
    fn sample(&self, count: usize, most: usize) -> Vec<usize> {
        if count <= most {
            return (0..count).collect();
        }
        let draw = |salt: usize| fingerprint(&(self.seed, count, salt)) as usize;
        let tile = 4 << (draw(0) % 6);
        let edge = draw(1) % count / tile * tile;
        let chosen = [0, count - 1, edge, edge.saturating_sub(1)].into_iter();
        let mut chosen: Vec<usize> = chosen.chain((4..most).map(|salt| draw(salt) % count)).collect();
        chosen.sort_unstable();
        chosen.dedup();
        chosen
    }
}

/// The relative slack of a sum in F32. Its errors grow with the root of its length, and mostly far less.
fn sum_slack(terms: usize) -> f64 {
    F32_UNIT * (32.0 + 4.0 * (terms as f64).sqrt())
}

/// The largest size among the values, of which NaN has none.
fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |most, value| if value.abs() > most { value.abs() } else { most })
}

fn sum_of_products(one: &[f64], other: &[f64]) -> f64 {
    sum_of_pairs(one, other, |one, other| one * other)
}

/// In lanes, so that it vectorises.
fn sum_of_pairs(one: &[f64], other: &[f64], term: impl Fn(f64, f64) -> f64) -> f64 {
    let ((blocks, rest), (other_blocks, other_rest)) = (one.as_chunks::<8>(), other.as_chunks::<8>());
    let mut lanes = [0.0; 8];
    for (one, other) in blocks.iter().zip(other_blocks) {
        for lane in 0..8 {
            lanes[lane] += term(one[lane], other[lane]);
        }
    }
    let [a, b, c, d, e, f, g, h] = lanes;
    rest.iter()
        .zip(other_rest)
        .fold((a + e) + (c + g) + ((b + f) + (d + h)), |sum, (one, other)| sum + term(*one, *other))
}
