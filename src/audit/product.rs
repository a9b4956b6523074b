//! Matrix products. Every token's outputs are checked as one sum with random signs, and some of them alone.

use std::collections::BTreeMap;

use super::array::RowIndex;
use super::rounding::{ALLOWS_FOUR_BITS, OFFSET_BLOCK, ROUNDINGS, Rounded, Rounding};
use super::{Array, Checker, Deviation, Exact, F16_UNIT, Node, largest, sum_of_pairs, sum_of_products, sum_slack};
use crate::case::fingerprint;

const SAMPLED_TOKENS: usize = 8;
const SAMPLED_WEIGHT_ROWS: usize = 8;
/// A thorough check takes whole tokens for about this many multiplications, and this many of the wrong ones beside.
const THOROUGH_PRODUCTS: usize = 1 << 27;
const THOROUGH_WRONG_TOKENS: usize = 32;
/// Rows are read in pieces of about this many values.
const PIECE_VALUES: usize = 1 << 13;
/// A sum with random signs stays within this many times the root of its squares.
const DEVIATIONS: f64 = 7.0;
/// As a share of its block's largest. The offset is about that large, but is rounded only a few times.
const LEAST_CODED_SIZE: f64 = 0.25;

/// A row of weights, or a sum of all rows with random signs.
struct Weights {
    values: Vec<f64>,
    /// Errors with random signs add up as squares.
    sizes: Vec<f64>,
    /// A bound on the offset of each quantized block, where a rounding asks for it.
    offsets: Vec<f64>,
    /// The rows that it is the sum of.
    rows: usize,
}

/// A matrix's place among the planes of its tensor, which is its expert where there are any.
type Plane = [usize; 2];

/// Which weight it is, its shape, the plane, and whether offsets are kept.
type ProjectionKey = (Option<u64>, [usize; 4], Plane, bool);

#[derive(Default)]
pub struct Projections {
    of_weights: BTreeMap<ProjectionKey, Weights>,
    signs: Vec<f64>,
}

/// An offset is one of the values that its block can hold, and near to one that it does.
fn offsets_of(row: &[f64]) -> impl Iterator<Item = f64> {
    row.chunks(2 * OFFSET_BLOCK).flat_map(|block| [2.0 * largest(block); 2])
}

/// A quantized weight is a code less an offset. Kernels sum the two apart, so even a zero leaves rounding behind.
fn sizes_of(weights: &[f64], matrix: &Array) -> Vec<f64> {
    let block = matrix.stored_as.block as usize;
    let mut sizes = Vec::from_iter(weights.iter().map(|weight| weight.abs()));
    for sizes in sizes.chunks_mut(block).filter(|_| block > 1) {
        let least = LEAST_CODED_SIZE * largest(sizes);
        sizes.iter_mut().for_each(|size| *size = size.max(least));
    }
    sizes
}

impl Weights {
    fn of_row(matrix: &Array, index: RowIndex, has_offsets: bool) -> Weights {
        let values = matrix.row(index);
        let offsets = if has_offsets { offsets_of(&values).collect() } else { Vec::new() };
        Weights { sizes: sizes_of(&values, matrix), values, offsets, rows: 1 }
    }

    fn of_all_rows(matrix: &Array, [second, third]: Plane, signs: &[f64], has_offsets: bool) -> Weights {
        let [length, rows, ..] = matrix.shape;
        let (mut values, mut squares) = (vec![0.0; length], vec![0.0; length]);
        let mut offsets = vec![0.0; if has_offsets { length / OFFSET_BLOCK } else { 0 }];
        let piece = PIECE_VALUES.div_ceil(length);
        for first in (0..rows).step_by(piece) {
            let read = matrix.rows_from([first, second, third], piece.min(rows - first));
            for (row, sign) in read.chunks(length).zip(&signs[first..]) {
                for ((sum, square), value) in values.iter_mut().zip(&mut squares).zip(row) {
                    *sum += sign * value;
                    *square += value * value;
                }
                offsets.iter_mut().zip(offsets_of(row)).for_each(|(square, offset)| *square += offset * offset);
            }
        }
        let offsets = offsets.into_iter().map(|square| DEVIATIONS / 2.0 * square.sqrt()).collect();
        let sizes = Vec::from_iter(squares.into_iter().zip(&values).map(|(square, sum)| square.sqrt().max(sum.abs())));
        Weights { sizes: sizes_of(&sizes, matrix), values, offsets, rows }
    }

    /// `drift` is the share of its largest partial sum that a long sum may lose. None is over that of the terms of one sign.
    fn times(&self, rounded: &Rounded, slack: f64, drift: f64) -> Exact {
        let (value, size) = (
            sum_of_products(&self.values, &rounded.values),
            sum_of_pairs(&self.sizes, &rounded.values, |size, it| size * it.abs()),
        );
        let scattered: f64 = self.sizes.iter().zip(&rounded.scatter).map(|(size, step)| (size * step).powi(2)).sum();
        let along =
            |sizes: &[f64], doubts: &[f64]| if doubts.is_empty() { 0.0 } else { sum_of_products(sizes, doubts) };
        let doubt = along(&self.sizes, &rounded.doubts) + along(&self.offsets, &rounded.residues) + scattered.sqrt();
        // Each row's loss is at most that, and falls either way.
        let underflow = rounded.underflow * (self.rows as f64).min(DEVIATIONS / 2.0 * (self.rows as f64).sqrt());
        Exact {
            value,
            size,
            slack: doubt
                + underflow
                + size * (slack + sum_slack(self.values.len()))
                + drift * size.midpoint(value.abs()),
        }
    }
}

struct Product<'a, 'b> {
    node: &'a Node<'b>,
    matrix: &'a Array<'b>,
    /// The one that explained the last token comes first.
    roundings: Vec<&'static Rounding>,
    has_offsets: bool,
}

impl Product<'_, '_> {
    fn weight_row(&self, row: usize, [second, third]: Plane) -> Weights {
        Weights::of_row(self.matrix, [row, second, third], self.has_offsets)
    }

    fn exact(&self, weights: &Weights, rounding: &Rounding, rounded: &Rounded) -> Exact {
        // Attention adds many like terms, and a running sum in F16 stops taking them in.
        let is_long_sum = self.node.is_coarse && rounding.slack > 0.0 && self.matrix.weight.is_none();
        let drift = if is_long_sum { F16_UNIT * weights.values.len() as f64 / 8.0 } else { 0.0 };
        weights.times(rounded, rounding.slack, drift)
    }

    /// Under the first rounding that explains the values. If none does, under the nearest.
    fn nearest<'w>(
        &mut self,
        activations: &[f64],
        pairs: impl Iterator<Item = (&'w Weights, f64)> + Clone,
    ) -> Option<Deviation> {
        let mut tried = Vec::new();
        for (place, rounding) in self.roundings.iter().enumerate() {
            let rounded = (rounding.round)(activations);
            let each = pairs.clone().map(|(weights, value)| self.exact(weights, rounding, &rounded).deviation(value));
            let deviation = Deviation { rounding: rounding.name, ..each.fold(Deviation::default(), Deviation::worse) };
            if deviation.excess() <= 1.0 {
                self.roundings[..=place].rotate_right(1);
                return Some(deviation);
            }
            tried.push(deviation);
        }
        tried.into_iter().min_by(|one, other| one.excess().total_cmp(&other.excess()))
    }

    /// A token's outputs, each with room for all roundings, since a mended kernel may take another.
    fn whole_token(&self, activations: &[f64], plane: Plane) -> Vec<Exact> {
        let all: Vec<(&Rounding, Rounded)> = self.roundings.iter().map(|it| (*it, (it.round)(activations))).collect();
        let of_row = |row: usize| {
            let weights = self.weight_row(row, plane);
            let each = all.iter().map(|(rounding, rounded)| self.exact(&weights, rounding, rounded));
            let (least, most, size) = each.fold((f64::INFINITY, f64::NEG_INFINITY, 0.0), |(least, most, _), it| {
                (least.min(it.value - it.slack), most.max(it.value + it.slack), it.size)
            });
            Exact { value: least.midpoint(most), size, slack: (most - least) / 2.0 }
        };
        (0..self.matrix.shape[1]).map(of_row).collect()
    }
}

pub fn check(node: &Node, checker: &mut Checker) -> Option<()> {
    let [matrix, activations, experts @ ..] = &node.inputs[..] else { return None };
    // Four bits leave too little of an activation to hold a product to.
    (!node.is_coarse || node.parameters[3] != ALLOWS_FOUR_BITS).then_some(())?;
    let roundings = ROUNDINGS.iter().filter(|it| (it.applies)(matrix.stored_as, node)).collect();
    let mut product = Product { node, matrix, roundings, has_offsets: node.is_coarse && matrix.stored_as.block > 1 };
    let ([length, rows, ..], tokens) = (matrix.shape, node.output.rows());
    let signs = &mut checker.projections.signs;
    signs.extend((signs.len()..rows).map(|row| if fingerprint(&row) & 1 == 0 { 1.0 } else { -1.0 }));

    let (sampled_tokens, sampled_rows) = (node.sample(tokens, SAMPLED_TOKENS), node.sample(rows, SAMPLED_WEIGHT_ROWS));
    let (mut of_this_node, mut last_rows) = (BTreeMap::new(), None::<(Plane, Vec<Weights>)>);
    let (thorough_step, mut wrong_tokens) = ((tokens * rows * length.max(128)).div_ceil(THOROUGH_PRODUCTS), 0);
    for token in 0..tokens {
        let index @ [slot, second, third] = node.output.index_of(token);
        let plane = match experts.first() {
            Some(experts) => [experts.at([second, 0, 0], slot) as usize, 0],
            None => [second * matrix.shape[2] / activations.shape[2], third * matrix.shape[3] / activations.shape[3]],
        };
        let Projections { of_weights, signs } = &mut checker.projections;
        let known = if matrix.weight.is_some() { of_weights } else { &mut of_this_node };
        let projection = known
            .entry((matrix.weight, matrix.shape, plane, product.has_offsets))
            .or_insert_with(|| Weights::of_all_rows(matrix, plane, signs, product.has_offsets));
        let (computed, activations) = (node.output.row(index), activations.row(index));
        let projected = (&*projection, sum_of_products(&computed, &signs[..rows]));
        let mut weights: &[Weights] = &[];
        if sampled_tokens.contains(&token) {
            last_rows.take_if(|(last, _)| *last != plane);
            let read = || (plane, sampled_rows.iter().map(|row| product.weight_row(*row, plane)).collect());
            weights = &last_rows.get_or_insert_with(read).1;
        }
        let pairs = weights.iter().zip(sampled_rows.iter().map(|row| computed[*row])).chain([projected]);
        let deviation = product.nearest(&activations, pairs)?;
        checker.worst = checker.worst.worse(deviation);
        let is_wrong = deviation.excess() > 1.0 && wrong_tokens < THOROUGH_WRONG_TOKENS;
        wrong_tokens += usize::from(is_wrong);
        if checker.values.is_some() && (is_wrong || token % thorough_step == 0) {
            checker.keep(node, token * rows, &computed, &product.whole_token(&activations, plane));
        }
    }
    Some(())
}
