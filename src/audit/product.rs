//! Matrix products, under each way in which a backend may round the activations.

use std::collections::HashMap;
use std::rc::Rc;

use half::{bf16, f16};

use super::{Array, Deviation, Exact, F16_STEP, F16_UNIT, Node, sum_slack};
use crate::case::fingerprint;
use crate::model::TensorType;

const SAMPLED_TOKENS: usize = 8;
const SAMPLED_WEIGHT_ROWS: usize = 8;
/// A value this near to halfway between two steps may go to either.
const TIE: f64 = 1e-4;

/// A row of weights, or a sum of all rows with random signs. The sum stands for every output of a token at once.
struct Weights {
    values: Vec<f64>,
    /// Errors with random signs add up as squares.
    sizes: Vec<f64>,
}

/// The sum of each matrix that has been met, by its weight's name, shape and place.
#[derive(Default)]
pub struct Projections(HashMap<(String, [usize; 4], [usize; 2]), Rc<Weights>>);

/// A token's activations, as a kernel sees them.
struct Rounded {
    values: Vec<f64>,
    /// How far each may be from that.
    doubts: Vec<f64>,
}

struct Rounding {
    name: &'static str,
    applies: fn(TensorType, &Node) -> bool,
    round: fn(&[f64]) -> Rounded,
    /// The relative slack beyond that of a sum in F32.
    slack: f64,
}

const ROUNDINGS: &[Rounding] = &[
    Rounding { name: "f32", applies: |_, _| true, round: |x| each(x, |x| x), slack: 0.0 },
    Rounding { name: "f16", applies: |weights, _| weights == TensorType::F16, round: |x| each(x, to_f16), slack: 0.0 },
    Rounding {
        name: "bf16",
        applies: |weights, _| weights == TensorType::BF16,
        round: |x| each(x, |x| bf16::from_f64(x).to_f64()),
        slack: 0.0,
    },
    Rounding {
        name: "q8_0",
        applies: |weights, _| weights.block > 1,
        round: |x| eight_bits(x, 32, to_f16),
        slack: 0.0,
    },
    Rounding {
        name: "q8_k",
        applies: |weights, _| weights.block == 256,
        round: |x| eight_bits(x, 256, |scale| scale),
        slack: 0.0,
    },
    // The weights' offset is multiplied by a block's sum, which is kept in F16.
    Rounding {
        name: "q8_1",
        applies: |weights, _| [TensorType::Q4_1, TensorType::Q5_1].contains(&weights),
        round: |x| eight_bits(x, 32, to_f16),
        slack: 2.0 * F16_UNIT,
    },
    // TF32 has as many bits, and a sum in F16 is as near as its largest partial sum allows.
    Rounding {
        name: "16-bit sums",
        applies: |_, node| node.is_coarse,
        round: |x| Rounded { values: x.to_vec(), doubts: vec![F16_STEP; x.len()] },
        slack: 8.0 * F16_UNIT,
    },
    Rounding {
        name: "any 8 bits",
        applies: |weights, node| node.is_coarse && weights != TensorType::F32 && weights != TensorType::F16,
        round: any_eight_bits,
        slack: 0.0,
    },
];

fn to_f16(value: f64) -> f64 {
    f16::from_f64(value).to_f64()
}

fn each(activations: &[f64], round: impl Fn(f64) -> f64) -> Rounded {
    Rounded { values: activations.iter().copied().map(round).collect(), doubts: vec![0.0; activations.len()] }
}

fn step_of(block: &[f64]) -> f64 {
    (block.iter().map(|value| value.abs()).fold(0.0, f64::max) as f32 / 127.0).into()
}

fn eight_bits(activations: &[f64], block: usize, stored: fn(f64) -> f64) -> Rounded {
    let (values, doubts) = (activations.chunks(block))
        .flat_map(|block| {
            let step = step_of(block);
            let scale = stored(step);
            block.iter().map(move |value| {
                let steps = if step > 0.0 { value / step } else { 0.0 };
                let is_tie = (steps.abs().fract() - 0.5).abs() < TIE;
                (steps.round() * scale, if is_tie { scale } else { 0.0 })
            })
        })
        .unzip();
    Rounded { values, doubts }
}

fn any_eight_bits(activations: &[f64]) -> Rounded {
    let doubts = activations.chunks(32).flat_map(|block| std::iter::repeat_n(step_of(block) + F16_STEP, block.len()));
    Rounded { values: activations.to_vec(), doubts: doubts.collect() }
}

fn sign(row: usize) -> f64 {
    if fingerprint(&row) & 1 == 0 { 1.0 } else { -1.0 }
}

impl Weights {
    fn of_row(matrix: &Array, row: usize, [second, third]: [usize; 2]) -> Weights {
        let values = matrix.row([row, second, third]);
        Weights { sizes: values.iter().map(|value| value.abs()).collect(), values }
    }

    fn of_all_rows(matrix: &Array, [second, third]: [usize; 2]) -> Weights {
        let (mut values, mut squares) = (vec![0.0; matrix.shape[0]], vec![0.0; matrix.shape[0]]);
        for row in 0..matrix.shape[1] {
            let sign = sign(row);
            for ((sum, square), value) in values.iter_mut().zip(&mut squares).zip(matrix.row([row, second, third])) {
                *sum += sign * value;
                *square += value * value;
            }
        }
        Weights { values, sizes: squares.into_iter().map(f64::sqrt).collect() }
    }

    fn times(&self, rounded: &Rounded, slack: f64) -> Exact {
        let (mut value, mut size, mut doubt) = (0.0, 0.0, 0.0);
        for ((weight, weight_size), (x, x_doubt)) in
            self.values.iter().zip(&self.sizes).zip(rounded.values.iter().zip(&rounded.doubts))
        {
            value += weight * x;
            size += weight_size * x.abs();
            doubt += weight_size.max(weight.abs()) * x_doubt;
        }
        Exact { value, size, slack: doubt + size * (slack + sum_slack(self.values.len())) }
    }
}

pub fn check(node: &Node, Projections(of_weights): &mut Projections) -> Option<Deviation> {
    let [matrix, activations, rest @ ..] = &node.inputs[..] else { return None };
    let (mut of_this_node, mut worst) = (HashMap::new(), Deviation::NONE);
    let mut roundings: Vec<&Rounding> = ROUNDINGS.iter().filter(|it| (it.applies)(matrix.stored_as, node)).collect();
    let sampled = node.sample(node.output.rows(), SAMPLED_TOKENS);
    for token in 0..node.output.rows() {
        let index @ [slot, second, third] = node.output.index_of(token);
        let place = match rest.first() {
            Some(experts) => [experts.row([second, 0, 0])[slot] as usize, 0],
            None => [second * matrix.shape[2] / activations.shape[2], third * matrix.shape[3] / activations.shape[3]],
        };
        let known = if matrix.weight.is_some() { &mut *of_weights } else { &mut of_this_node };
        let key = (matrix.weight.clone().unwrap_or_default(), matrix.shape, place);
        let projection = known.entry(key).or_insert_with(|| Rc::new(Weights::of_all_rows(matrix, place))).clone();
        let (computed, activations) = (node.output.row(index), activations.row(index));
        let mut pairs = vec![(projection, computed.iter().enumerate().map(|(row, value)| sign(row) * value).sum())];
        let rows =
            if sampled.contains(&token) { node.sample(matrix.shape[1], SAMPLED_WEIGHT_ROWS) } else { Vec::new() };
        pairs.extend(rows.into_iter().map(|row| (Rc::new(Weights::of_row(matrix, row, place)), computed[row])));
        worst = worst.worse(nearest(&mut roundings, &activations, &pairs)?);
    }
    Some(worst)
}

/// Under the first rounding that explains the values, which is then tried first. If none does, under the nearest.
fn nearest(roundings: &mut [&Rounding], activations: &[f64], pairs: &[(Rc<Weights>, f64)]) -> Option<Deviation> {
    let mut tried = Vec::new();
    for (place, rounding) in roundings.iter().enumerate() {
        let (rounded, slack) = ((rounding.round)(activations), rounding.slack);
        let deviations = pairs.iter().map(|(weights, computed)| weights.times(&rounded, slack).deviation(*computed));
        let deviation = Deviation { rounding: rounding.name, ..deviations.fold(Deviation::NONE, Deviation::worse) };
        if deviation.excess() <= 1.0 {
            roundings[..=place].rotate_right(1);
            return Some(deviation);
        }
        tried.push(deviation);
    }
    tried.into_iter().min_by(|one, other| one.excess().total_cmp(&other.excess()))
}
