//! Softmax, flash attention and rotary positions.

use super::array::RowIndex;
use super::{BF16_UNIT, Checker, Exact, F16_STEP, F16_UNIT, F32_UNIT, Node, largest, sum_of_products, sum_slack};
use crate::model::TensorType;

/// Bits of ggml's mode of a rope.
const HALVES: i32 = 2;
const SECTIONS: i32 = 8;
const INTERLEAVED_SECTIONS: i32 = 40;
/// Devices divide the chances by this until their sum is taken, which keeps it inside F16 and makes tiny terms coarser.
const HEADROOM: f64 = 8.0;

/// The chance of each score, beside a sink that takes its share and gives nothing.
fn chances(scores: &[f64], sink: Option<f64>) -> Vec<f64> {
    let top = scores.iter().copied().chain(sink).fold(f64::NEG_INFINITY, f64::max);
    let weight = |score: &f64| if *score == f64::NEG_INFINITY { 0.0 } else { (score - top).exp() };
    let weights: Vec<f64> = scores.iter().map(weight).collect();
    let share = (weights.iter().sum::<f64>() + sink.as_ref().map_or(0.0, weight)).recip();
    weights.into_iter().map(|weight| weight * share).collect()
}

/// ALiBi's factor on the mask. The heads past a power of two take the slopes between those of the others.
fn slope(max_bias: f64, head: usize, heads: usize) -> f64 {
    let whole = 1 << heads.ilog2();
    let rank = if head < whole { head as f64 + 1.0 } else { (head - whole) as f64 + 0.5 };
    (-max_bias * rank / whole as f64).exp2()
}

pub fn soft_max(node: &Node, checker: &mut Checker) -> Option<()> {
    checker.rows(node, |index| soft_max_row(node, index))
}

pub fn flash(node: &Node, checker: &mut Checker) -> Option<()> {
    checker.rows(node, |index| flash_row(node, index))?;
    checker.worst.rounding = "bounded";
    Some(())
}

pub fn rope(node: &Node, checker: &mut Checker) -> Option<()> {
    let turns = Turns::of(node)?;
    checker.rows(node, |index| rope_row(node, &turns, index))
}

fn soft_max_row(node: &Node, index @ [_, head, _]: RowIndex) -> Option<Vec<Exact>> {
    let (scale, slope) = (node.float(0), slope(node.float(1), head, node.output.shape[2]));
    let mut scores: Vec<f64> = node.inputs[0].row(index).iter().map(|it| it * scale).collect();
    if let Some(mask) = node.inputs.get(1) {
        scores.iter_mut().zip(mask.row(index)).for_each(|(score, mask)| *score += slope * mask);
    }
    let largest = scores.iter().filter(|score| score.is_finite()).fold(0.0, |most, score| score.abs().max(most));
    // An error in a score is a relative one in its chance.
    let slack = sum_slack(scores.len()) + F32_UNIT * (256.0 + 16.0 * largest);
    let sink = node.inputs.get(2).map(|sinks| sinks.at([0; 3], head));
    Some(chances(&scores, sink).into_iter().map(|value| Exact { value, size: value, slack: value * slack }).collect())
}

fn flash_row(node: &Node, [head, token, sequence]: RowIndex) -> Option<Vec<Exact>> {
    let [queries, keys, values, mask, sinks @ ..] = &node.inputs[..] else { return None };
    let (scale, slope, cap) = (node.float(0), slope(node.float(1), head, queries.shape[2]), node.float(2));
    if mask.stored_as != TensorType::F16 || sinks.iter().any(|sinks| sinks.stored_as != TensorType::F32) {
        return None;
    }
    let query = queries.row([token, head, sequence]);
    let doubts: Vec<f64> = match keys.stored_as {
        TensorType::F32 if !node.is_coarse => query.iter().map(|it| it.abs() * sum_slack(query.len())).collect(),
        TensorType::F32 | TensorType::F16 => query.iter().map(|it| it.abs() * 2.0 * F16_UNIT + F16_STEP).collect(),
        TensorType::BF16 => query.iter().map(|it| it.abs() * BF16_UNIT).collect(),
        _ => query.chunks(32).flat_map(|block| vec![largest(block) / 127.0; block.len()]).collect(),
    };
    let shared = |cache: &super::Array, cell| {
        [cell, head * cache.shape[2] / queries.shape[2], sequence * cache.shape[3] / queries.shape[3]]
    };
    let mask = mask.row([token, head, sequence]);
    let cells: Vec<usize> = (0..keys.shape[1]).filter(|cell| mask[*cell] > f64::NEG_INFINITY).collect();
    let variances: Vec<f64> = doubts.iter().map(|doubt| doubt * doubt).collect();
    let score = |cell: &usize| {
        let mut key = keys.row(shared(keys, *cell));
        let (product, bias) = (scale * sum_of_products(&key, &query), slope * mask[*cell]);
        key.iter_mut().for_each(|key| *key *= *key);
        let doubt = 3.0 * scale * sum_of_products(&key, &variances).sqrt() + 4.0 * F16_UNIT * bias.abs();
        (bias + if cap == 0.0 { product } else { cap * (product / cap).tanh() }, doubt)
    };
    let (scores, doubts): (Vec<f64>, Vec<f64>) = cells.iter().map(score).unzip();
    let chances = chances(&scores, sinks.first().map(|sinks| sinks.at([0; 3], head)));
    // A running sum in F16 is rounded again whenever a higher score rescales it.
    let (sum, unit) = match values.stored_as {
        TensorType::BF16 if node.is_coarse => (4.0 * BF16_UNIT, 0.0),
        stored_as if node.is_coarse || stored_as == TensorType::F16 => {
            (F16_UNIT * (8.0 + cells.len() as f64 / 8.0), F16_UNIT)
        }
        _ => (8.0 * sum_slack(cells.len()), 0.0),
    };
    // The finest step of a chance, and of a term.
    let step = match values.stored_as {
        _ if node.is_coarse => HEADROOM * F16_STEP,
        TensorType::F16 => F16_STEP,
        _ => 0.0,
    };
    let floor = step * (cells.len() + sinks.len()) as f64;
    let usual_doubt: f64 = chances.iter().zip(&doubts).map(|(chance, doubt)| chance * doubt).sum();
    let mut row = vec![Exact { value: 0.0, size: 0.0, slack: floor }; values.shape[0]];
    // The least and the most that each sum has been. The sum of any stretch of cells is at most their distance.
    let mut spans = vec![(0.0, 0.0); row.len()];
    for ((cell, chance), doubt) in cells.into_iter().zip(chances).zip(doubts) {
        let slack = chance * (sum + (doubt + usual_doubt).exp_m1()) + chance.min(step);
        for ((exact, (least, most)), value) in row.iter_mut().zip(&mut spans).zip(values.row(shared(values, cell))) {
            exact.value += chance * value;
            exact.size += chance * value.abs();
            (*least, *most) = (exact.value.min(*least), exact.value.max(*most));
            // An addition loses up to half a step of the sum, and so all of a term that is smaller.
            exact.slack += slack * value.abs() + (unit * (*most - *least)).min(chance * value.abs());
        }
    }
    Some(row)
}

/// Which of a token's four positions turns this pair.
fn section(node: &Node, pair: usize) -> usize {
    let sizes = [11, 12, 13, 14].map(|index| node.parameters[index] as usize);
    let place = pair % sizes.iter().sum::<usize>().max(1);
    match node.parameters[2] {
        INTERLEAVED_SECTIONS => Some(place % 3).filter(|section| place < 3 * sizes[*section]).unwrap_or(3),
        SECTIONS => (0..3).find(|section| place < sizes[..=*section].iter().sum()).unwrap_or(3),
        _ => 0,
    }
}

/// How a rope turns each pair of a row.
struct Turns {
    gain: f64,
    /// For each pair: which of a token's positions it takes, and its angle at position 1 before and after stretching.
    pairs: Vec<(usize, f64, f64)>,
    positions: Vec<f64>,
}

impl Turns {
    fn of(node: &Node) -> Option<Turns> {
        let [_, positions, divisors @ ..] = &node.inputs[..] else { return None };
        let [_, turned, mode, is_unrounded, trained, ..] = node.parameters;
        [0, HALVES, SECTIONS, INTERLEAVED_SECTIONS].contains(&mode).then_some(())?;
        let [base, stretch, extrapolation, gain, fast, slow] = [5, 6, 7, 8, 9, 10].map(|index| node.float(index));
        let (dimensions, divisors) = (f64::from(turned), divisors.first().map(|it| it.row([0; 3])));
        // YaRN leaves alone the pairs that turn often within the trained context, and stretches those that turn seldom.
        let pair_turning =
            |turns: f64| dimensions * (f64::from(trained) / (turns * std::f64::consts::TAU)).ln() / (2.0 * base.ln());
        let (first, last) = (pair_turning(fast), pair_turning(slow));
        let (first, last) = if is_unrounded == 0 { (first.floor(), last.ceil()) } else { (first, last) };
        let (first, last) = (first.max(0.0), last.min(dimensions - 1.0));
        let pair = |pair: usize| {
            let plain = base.powf(-2.0 * pair as f64 / dimensions) / divisors.as_ref().map_or(1.0, |it| it[pair]);
            let kept = match extrapolation {
                0.0 => 0.0,
                _ => extrapolation * (1.0 - ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0)),
            };
            (section(node, pair), plain, plain * (kept + (1.0 - kept) * stretch))
        };
        Some(Turns {
            gain: if extrapolation == 0.0 { gain } else { gain * (1.0 - 0.1 * stretch.ln()) },
            pairs: (0..turned as usize / 2).map(pair).collect(),
            positions: positions.row([0; 3]),
        })
    }
}

fn rope_row(node: &Node, turns: &Turns, index @ [_, token, _]: RowIndex) -> Option<Vec<Exact>> {
    let (Turns { gain, pairs, positions }, input) = (turns, &node.inputs[0]);
    let values = input.row(index);
    let mut row: Vec<Exact> = values.iter().copied().map(Exact::copied).collect();
    for (pair, (section, plain, stretched)) in pairs.iter().enumerate() {
        let position = positions.get(token + section * input.shape[2])?;
        let (sine, cosine) = (position * stretched).sin_cos();
        let [one, other] = if node.parameters[2] == 0 { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs.len()] };
        let size = gain.abs() * (values[one].abs() + values[other].abs());
        // The angle may be made by one multiplication for each earlier pair. A device's sine has fewer bits.
        let angle = (position * plain.max(*stretched)).abs() * (32 + 4 * pair) as f64;
        let slack = size * (F32_UNIT * (64.0 + angle) + if node.is_coarse { F16_UNIT } else { 0.0 });
        row[one] = Exact { value: gain * (values[one] * cosine - values[other] * sine), size, slack };
        row[other] = Exact { value: gain * (values[one] * sine + values[other] * cosine), size, slack };
    }
    Some(row)
}
