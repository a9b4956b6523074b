//! Operations that carry a state from token to token. Mamba's scan, RWKV-7 and the delta net are one recurrence.

use super::rows::{softplus, sum};
use super::{Checker, Exact, F16_STEP, F16_UNIT, F32_UNIT, Node, largest, sum_of_products, sum_slack};
use crate::model::TensorType;

const SAMPLED_HEADS: usize = 8;
const SAMPLED_CHANNELS: usize = 2;
/// A softplus that goes through a logarithm near 1 is this far off, however small it is.
const SOFTPLUS_DOUBT: f64 = 16.0 * F32_UNIT;

/// What one token does to a head. Each channel's state `s` becomes `s * decay + value * key + (probe . s) * eraser`,
/// and gives `s . query`.
#[derive(Default)]
struct Token {
    decay: Vec<f64>,
    key: Vec<f64>,
    /// One for each channel.
    values: Vec<f64>,
    probe: Vec<f64>,
    eraser: Vec<f64>,
    query: Vec<f64>,
    /// How far off the decay and the values may be before they are used, as shares of them.
    decay_doubt: f64,
    value_doubt: f64,
}

/// The output holds every token's channels, head by head, and then each sequence's last states.
struct Sizes {
    state: usize,
    channels: usize,
    heads: usize,
    tokens: usize,
    sequences: usize,
}

fn length(vector: &[f64]) -> f64 {
    sum_of_products(vector, vector).sqrt()
}

/// From their logarithms, of which one may stand for all.
fn decays(logarithms: impl Iterator<Item = f64>, state: usize) -> Vec<f64> {
    let decays = Vec::from_iter(logarithms.map(f64::exp));
    decays.repeat(state / decays.len())
}

/// `first_state` takes a sequence, a head and a channel; `token` a sequence, a head and a token.
fn check(
    node: &Node,
    checker: &mut Checker,
    Sizes { state, channels, heads, tokens, sequences }: Sizes,
    first_state: impl Fn(usize, usize, usize) -> Vec<f64>,
    token: impl Fn(usize, usize, usize) -> Token,
) -> Option<()> {
    let all_tokens = sequences * tokens * heads * channels;
    (node.output.rows() * node.output.shape[0] >= all_tokens + sequences * heads * channels * state).then_some(())?;
    // A device may work on many tokens at once, in matrices of F16.
    let (share, floor) = if node.is_coarse { (16.0 * F16_UNIT, F16_STEP * (state as f64).sqrt()) } else { (0.0, 0.0) };
    let per_head = channels * (tokens + state);
    for pair in checker.sample(node, sequences * heads, SAMPLED_HEADS, per_head) {
        let (sequence, head) = (pair / heads, pair % heads);
        let steps: Vec<Token> = (0..tokens).map(|at| token(sequence, head, at)).collect();
        let sizes = |it: &Token| {
            [length(&it.key), length(&it.probe), length(&it.eraser), length(&it.query), largest(&it.decay)]
        };
        let lengths: Vec<[f64; 5]> = steps.iter().map(sizes).collect();
        let mut chosen = checker.sample(node, channels, SAMPLED_HEADS, per_head * sequences * heads / channels);
        if checker.values.is_none() && chosen.len() > SAMPLED_CHANNELS {
            // Each head takes others of the samples, so that together they have both ends and a tile's edge.
            let count = chosen.len();
            chosen.rotate_left((pair + node.seed as usize) * SAMPLED_CHANNELS % count);
            chosen.truncate(SAMPLED_CHANNELS);
        }
        for channel in chosen {
            let mut held = first_state(sequence, head, channel);
            // Both are lengths of vectors. Decay shrinks them, and erasing doesn't make them grow.
            let mut before = length(&held);
            let (mut size, mut doubt) = (before, 0.0);
            for (at, (step, &[key, probe, eraser, query, decay])) in steps.iter().zip(&lengths).enumerate() {
                let (value, found) = (step.values[channel], sum_of_products(&step.probe, &held));
                for ((held, decay), key) in held.iter_mut().zip(&step.decay).zip(&step.key) {
                    *held = *held * decay + value * key;
                }
                held.iter_mut().zip(&step.eraser).for_each(|(held, eraser)| *held += found * eraser);
                let (kept, added) = (before * (decay + probe * eraser), value.abs() * key);
                let rounding = (kept + added) * sum_slack(state) + kept * step.decay_doubt + added * step.value_doubt;
                doubt = doubt * decay.max(probe * eraser).min(decay.max(1.0)) + rounding + floor * (1.0 + key);
                before = length(&held);
                size = (size * decay + added).max(before).max(kept);
                let slack = (doubt + size * (share + sum_slack(state))) * (query + floor) + size * floor;
                let exact = Exact { value: sum_of_products(&held, &step.query), size: size * query, slack };
                let place = ((sequence * tokens + at) * heads + head) * channels + channel;
                checker.hold(node, place, &[node.output.one(place * node.output.strides[0])], &mut [exact]);
            }
            let place = all_tokens + (pair * channels + channel) * state;
            let mut exact =
                Vec::from_iter(held.into_iter().map(|value| Exact { value, size, slack: doubt + size * share }));
            checker.hold(node, place, &node.output.flat(place, state), &mut exact);
        }
    }
    Some(())
}

pub fn scan(node: &Node, checker: &mut Checker) -> Option<()> {
    let [states, x, steps, rates, keys, queries, ids] = &node.inputs[..] else { return None };
    let ([channels, heads, tokens, sequences], state) = (x.shape, states.shape[0]);
    let ids = ids.row([0; 3]);
    let first_state = |sequence: usize, head, channel| states.row([channel, head, ids[sequence] as usize]);
    check(node, checker, Sizes { state, channels, heads, tokens, sequences }, first_state, |sequence, head, at| {
        let (step, rates) = (softplus(steps.at([at, sequence, 0], head)), rates.row([head, 0, 0]));
        let (group, step_doubt) = (head / (heads / keys.shape[1]), SOFTPLUS_DOUBT * (1.0 + step));
        Token {
            decay: decays(rates.iter().map(|rate| step * rate), state),
            key: keys.row([group, at, sequence]),
            values: x.row([head, at, sequence]).into_iter().map(|x| x * step).collect(),
            query: queries.row([group, at, sequence]),
            decay_doubt: step_doubt * largest(&rates),
            value_doubt: step_doubt / step,
            ..Token::default()
        }
    })
}

pub fn wkv7(node: &Node, checker: &mut Checker) -> Option<()> {
    let [queries, decays, keys, values, probes, erasers, states] = &node.inputs[..] else { return None };
    let ([state, heads, all_tokens, _], sequences) = (keys.shape, states.shape[1]);
    let sizes = Sizes { state, channels: state, heads, tokens: all_tokens / sequences, sequences };
    let first_state =
        |sequence, head, channel| states.flat(((sequence * heads + head) * state + channel) * state, state);
    check(node, checker, sizes, first_state, |sequence, head, at| {
        let index = [head, sequence * (all_tokens / sequences) + at, 0];
        let [decay, key, values, probe, eraser, query] =
            [decays, keys, values, probes, erasers, queries].map(|input| input.row(index));
        Token { decay, key, values, probe, eraser, query, ..Token::default() }
    })
}

pub fn delta_net(node: &Node, checker: &mut Checker) -> Option<()> {
    let [queries, keys, values, gates, rates, states] = &node.inputs[..] else { return None };
    let [state, heads, tokens, sequences] = values.shape;
    // Builds without this parameter lay the state out in several ways, which its shape doesn't tell apart.
    (node.parameters[0] >= 1 && states.shape == [state, state, heads, sequences]).then_some(())?;
    let sizes = Sizes { state, channels: state, heads, tokens, sequences };
    let first_state = |sequence, head, channel| states.row([channel, head, sequence]);
    let scale = (state as f64).sqrt().recip();
    check(node, checker, sizes, first_state, |sequence, head, at| {
        let (own, shared) = ([head, at, sequence], [head, at, sequence * keys.shape[3] / sequences]);
        let (gate, rate, key) = (gates.row(own), rates.at(own, 0), keys.row(shared));
        let decay = decays(gate.iter().copied(), state);
        Token {
            values: values.row(own).into_iter().map(|value| value * rate).collect(),
            probe: key.iter().zip(&decay).map(|(key, decay)| key * decay).collect(),
            eraser: key.iter().map(|key| -rate * key).collect(),
            query: queries.row(shared).into_iter().map(|query| query * scale).collect(),
            decay_doubt: 8.0 * F32_UNIT * largest(&gate),
            value_doubt: 0.0,
            decay,
            key,
        }
    })
}

pub fn convolution(node: &Node, checker: &mut Checker) -> Option<()> {
    let [input, kernels] = &node.inputs[..] else { return None };
    let ([window, channels, ..], width) = (input.shape, kernels.shape[0]);
    let kernels = kernels.rows_from([0; 3], channels);
    (input.stored_as == TensorType::F32 && input.strides[0] == size_of::<f32>()).then_some(())?;
    checker.rows(node, |[token, sequence, _]| {
        (token + width <= window).then_some(())?;
        // One read, from the first channel's window to the last one's.
        let start = input.start_of([0, sequence, 0]) + token * input.strides[0];
        let bytes = (input.read)(start, (channels - 1) * input.strides[1] + width * input.strides[0]);
        let channel = |(bytes, kernel): (&[u8], &[f64])| {
            let values = bytes.as_chunks().0.iter().map(|value| f64::from(f32::from_ne_bytes(*value)));
            sum(kernel.iter().zip(values).map(|(weight, x)| weight * x))
        };
        Some(bytes.chunks(input.strides[1]).zip(kernels.chunks(width)).map(channel).collect())
    })
}
