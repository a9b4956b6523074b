//! Softmax, flash attention and rotary positions.

use super::array::RowIndex;
use super::{BF16_UNIT, Exact, F16_STEP, F16_UNIT, F32_UNIT, Node, sum_slack};
use crate::model::TensorType;

/// Bits of ggml's mode of a rope.
const HALVES: i32 = 2;
const SECTIONS: i32 = 8;
const INTERLEAVED_SECTIONS: i32 = 40;

/// The chance of each score, beside a sink that takes its share and gives nothing.
fn chances(scores: &[f64], sink: Option<f64>) -> Vec<f64> {
    let top = scores.iter().copied().chain(sink).fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().copied().chain(sink).map(|score| (score - top).exp()).sum();
    scores.iter().map(|score| (score - top).exp() / total).collect()
}

pub fn soft_max(node: &Node, index @ [_, head, _]: RowIndex) -> Option<Vec<Exact>> {
    let (scale, has_alibi) = (node.float(0), node.float(1) != 0.0);
    let mut scores: Vec<f64> =
        node.inputs.first().filter(|_| !has_alibi)?.row(index).iter().map(|it| it * scale).collect();
    if let Some(mask) = node.inputs.get(1) {
        scores.iter_mut().zip(mask.row(index)).for_each(|(score, mask)| *score += mask);
    }
    let largest = scores.iter().filter(|score| score.is_finite()).fold(0.0, |most, score| score.abs().max(most));
    // An error in a score is a relative one in its chance.
    let slack = sum_slack(scores.len()) + F32_UNIT * (256.0 + 16.0 * largest);
    let sink = node.inputs.get(2).map(|sinks| sinks.row([0; 3])[head]);
    Some(chances(&scores, sink).into_iter().map(|value| Exact { value, size: value, slack: value * slack }).collect())
}

pub fn flash(node: &Node, [head, token, sequence]: RowIndex) -> Option<Vec<Exact>> {
    let [queries, keys, values, mask, sinks @ ..] = &node.inputs[..] else { return None };
    let (scale, cap) = (node.float(0), node.float(2));
    if node.float(1) != 0.0 || mask.stored_as != TensorType::F16 || sinks.len() > 1 {
        return None;
    }
    let query = queries.row([token, head, sequence]);
    let doubts: Vec<f64> = match keys.stored_as {
        TensorType::F32 if !node.is_coarse => query.iter().map(|it| it.abs() * sum_slack(query.len())).collect(),
        TensorType::F32 | TensorType::F16 => query.iter().map(|it| it.abs() * 2.0 * F16_UNIT + F16_STEP).collect(),
        TensorType::BF16 => query.iter().map(|it| it.abs() * BF16_UNIT).collect(),
        _ => query
            .chunks(32)
            .flat_map(|block| vec![block.iter().fold(0.0, |most, it| it.abs().max(most)) / 127.0; block.len()])
            .collect(),
    };
    let shared = |cache: &super::Array, cell| {
        [cell, head * cache.shape[2] / queries.shape[2], sequence * cache.shape[3] / queries.shape[3]]
    };
    let mask = mask.row([token, head, sequence]);
    let cells: Vec<usize> = (0..keys.shape[1]).filter(|cell| mask[*cell] > f64::NEG_INFINITY).collect();
    let score = |cell: &usize| {
        let key = keys.row(shared(keys, *cell));
        let product = scale * key.iter().zip(&query).map(|(key, query)| key * query).sum::<f64>();
        let doubt = 3.0 * scale * key.iter().zip(&doubts).map(|(key, doubt)| (key * doubt).powi(2)).sum::<f64>().sqrt();
        (mask[*cell] + if cap == 0.0 { product } else { cap * (product / cap).tanh() }, doubt)
    };
    let (scores, doubts): (Vec<f64>, Vec<f64>) = cells.iter().map(score).unzip();
    let chances = chances(&scores, sinks.first().map(|sinks| sinks.row([0; 3])[head]));
    // A running sum in F16 stops taking in terms that are small beside it, so its error grows with their number.
    let (sum, floor) = match values.stored_as {
        TensorType::BF16 if node.is_coarse => (4.0 * BF16_UNIT, F16_STEP),
        stored_as if node.is_coarse || stored_as == TensorType::F16 => {
            (F16_UNIT * (8.0 + cells.len() as f64 / 8.0), F16_STEP * cells.len() as f64)
        }
        _ => (8.0 * sum_slack(cells.len()), 0.0),
    };
    let usual_doubt: f64 = chances.iter().zip(&doubts).map(|(chance, doubt)| chance * doubt).sum();
    let mut row = vec![Exact { value: 0.0, size: 0.0, slack: floor }; values.shape[0]];
    for ((cell, chance), doubt) in cells.into_iter().zip(chances).zip(doubts) {
        for (exact, value) in row.iter_mut().zip(values.row(shared(values, cell))) {
            exact.value += chance * value;
            exact.size += chance * value.abs();
            exact.slack += chance * value.abs() * (sum + (doubt + usual_doubt).exp_m1());
        }
    }
    Some(row)
}

/// Which of a token's four positions turns this pair.
fn section(node: &Node, pair: usize) -> usize {
    let sizes: Vec<usize> = node.parameters[11..15].iter().map(|size| *size as usize).collect();
    let place = pair % sizes.iter().sum::<usize>().max(1);
    match node.parameters[2] {
        INTERLEAVED_SECTIONS => Some(place % 3).filter(|section| place < 3 * sizes[*section]).unwrap_or(3),
        SECTIONS => (0..3).find(|section| place < sizes[..=*section].iter().sum()).unwrap_or(3),
        _ => 0,
    }
}

pub fn rope(node: &Node, index @ [_, token, _]: RowIndex) -> Option<Vec<Exact>> {
    let [input, positions, divisors @ ..] = &node.inputs[..] else { return None };
    let [_, turned, mode, _, trained, .., offset] = node.parameters;
    if ![0, HALVES, SECTIONS, INTERLEAVED_SECTIONS].contains(&mode) || offset != 0 {
        return None;
    }
    let [base, stretch, extrapolation, gain, fast, slow] = [5, 6, 7, 8, 9, 10].map(|index| node.float(index));
    let (pairs, dimensions) = (turned as usize / 2, f64::from(turned));
    // YaRN leaves alone the pairs that turn often within the trained context, and stretches those that turn seldom.
    let pair_turning =
        |turns: f64| dimensions * (f64::from(trained) / (turns * std::f64::consts::TAU)).ln() / (2.0 * base.ln());
    let (first, last) = (pair_turning(fast).floor().max(0.0), pair_turning(slow).ceil().min(dimensions - 1.0));
    let gain = if extrapolation == 0.0 { gain } else { gain * (1.0 - 0.1 * stretch.ln()) };
    let (values, positions, divisors) =
        (input.row(index), positions.row([0; 3]), divisors.first().map(|it| it.row([0; 3])));
    let mut row: Vec<Exact> = values.iter().map(|&value| Exact { value, size: value.abs(), slack: 0.0 }).collect();
    for pair in 0..pairs {
        let position = positions.get(token + section(node, pair) * input.shape[2])?;
        let plain =
            position * base.powf(-2.0 * pair as f64 / dimensions) / divisors.as_ref().map_or(1.0, |it| it[pair]);
        let kept = match extrapolation {
            0.0 => 0.0,
            _ => extrapolation * (1.0 - ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0)),
        };
        let (sine, cosine) = (plain * (kept + (1.0 - kept) * stretch)).sin_cos();
        let [one, other] = if mode == 0 { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] };
        let size = gain.abs() * (values[one].abs() + values[other].abs());
        // The angle may be made by one multiplication for each earlier pair. A device's sine has fewer bits.
        let slack = size
            * (F32_UNIT * (64.0 + plain.abs() * (32 + 4 * pair) as f64) + if node.is_coarse { F16_UNIT } else { 0.0 });
        row[one] = Exact { value: gain * (values[one] * cosine - values[other] * sine), size, slack };
        row[other] = Exact { value: gain * (values[one] * sine + values[other] * cosine), size, slack };
    }
    Some(row)
}
