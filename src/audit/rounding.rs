//! The ways in which a backend may round the activations of a matrix product, and its sums.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{BF16_UNIT, F16_STEP, F16_UNIT, Node, largest};
use crate::model::TensorType;

/// A value this near to halfway between two steps may go to either.
const TIE: f64 = 1e-4;
/// The fewest values that share an offset in any quantized type.
pub const OFFSET_BLOCK: usize = 16;
/// Values of `ggml_prec`, by which a node allows coarser sums or activations.
const ALLOWS_BF16: i32 = 15;
pub const ALLOWS_FOUR_BITS: i32 = 40;
/// Of a weight in Q5_1.
const LARGEST_CODE: f64 = 31.0;

/// A token's activations, as a kernel sees them. An empty list stands for zeros.
#[derive(Default)]
pub struct Rounded {
    pub values: Vec<f64>,
    /// How far each may be from its value.
    pub doubts: Vec<f64>,
    /// The same for errors that fall either way, and so add up as squares.
    pub scatter: Vec<f64>,
    /// What rounding took from each block. A kernel may multiply the weights' offset by the unrounded sum.
    pub residues: Vec<f64>,
    /// How far a product with any row may be off, however small the row's weights are.
    pub underflow: f64,
}

pub struct Rounding {
    pub name: &'static str,
    pub applies: fn(TensorType, &Node) -> bool,
    pub round: fn(&[f64]) -> Rounded,
    /// The relative slack beyond that of a sum in F32.
    pub slack: f64,
}

/// TF32 has as many bits as F16, and a sum in F16 is as near as its largest partial sum allows.
const HALF_SUMS: f64 = 8.0 * F16_UNIT;

const fn rounding(
    name: &'static str,
    applies: fn(TensorType, &Node) -> bool,
    round: fn(&[f64]) -> Rounded,
    slack: f64,
) -> Rounding {
    Rounding { name, applies, round, slack }
}

fn is_quantized_on_device(weights: TensorType, node: &Node) -> bool {
    node.is_coarse && weights.block > 1
}

fn has_offset_in_f16(weights: TensorType) -> bool {
    [TensorType::Q4_1, TensorType::Q5_1].contains(&weights)
}

fn may_sum_in_bf16(weights: TensorType, node: &Node) -> bool {
    node.is_coarse && (weights == TensorType::BF16 || node.parameters[..4].contains(&ALLOWS_BF16))
}

/// The tight ones come first.
pub const ROUNDINGS: &[Rounding] = &[
    rounding("f32", |_, _| true, |x| exactly(x.to_vec()), 0.0),
    rounding("f16", |weights, _| weights == TensorType::F16, to_f16, 0.0),
    rounding("bf16", |weights, _| weights == TensorType::BF16, to_bf16, 0.0),
    rounding("q8_0", |weights, _| weights.block > 1, |x| eight_bits(x, 32, half_scale), 0.0),
    rounding("q8_k", |weights, _| weights.block == 256, |x| eight_bits(x, 256, |scale| scale), 0.0),
    // The weights' offset is multiplied by a block's sum, which is kept in F16.
    rounding(
        "q8_1",
        |weights, _| has_offset_in_f16(weights),
        |x| Rounded { scatter: sums_in_f16(x), ..eight_bits(x, 32, half_scale) },
        2.0 * F16_UNIT,
    ),
    rounding("16-bit sums", |_, node| node.is_coarse, near_f16, HALF_SUMS),
    rounding("8 bits by 32", is_quantized_on_device, |x| loose_eight_bits(x, 32), HALF_SUMS),
    rounding("8 bits by 64", is_quantized_on_device, |x| loose_eight_bits(x, 64), HALF_SUMS),
    rounding("scales in f16", |weights, node| node.is_coarse && has_offset_in_f16(weights), scales_in_f16, HALF_SUMS),
    rounding("any 8 bits", is_quantized_on_device, any_eight_bits, HALF_SUMS),
    rounding("bf16 sums", may_sum_in_bf16, near_f16, 4.0 * BF16_UNIT),
];

fn exactly(values: Vec<f64>) -> Rounded {
    Rounded { values, ..Rounded::default() }
}

fn to_f16(activations: &[f64]) -> Rounded {
    let mut singles: Vec<f32> = activations.iter().map(|value| *value as f32).collect();
    let mut halves = vec![f16::ZERO; singles.len()];
    halves.convert_from_f32_slice(&singles);
    halves.convert_to_f32_slice(&mut singles);
    exactly(singles.into_iter().map(f64::from).collect())
}

fn to_bf16(activations: &[f64]) -> Rounded {
    exactly(activations.iter().map(|value| bf16::from_f32(*value as f32).to_f32().into()).collect())
}

fn near_f16(activations: &[f64]) -> Rounded {
    // However small they are, each weight and each term may be rounded to a whole step.
    let underflow = F16_STEP * activations.iter().map(|activation| activation.abs() + 1.0).sum::<f64>();
    Rounded { doubts: vec![F16_STEP; activations.len()], underflow, ..exactly(activations.to_vec()) }
}

fn half_scale(scale: f64) -> f64 {
    f16::from_f32(scale as f32).to_f64()
}

fn step_of(block: &[f64]) -> f64 {
    (largest(block) as f32 / 127.0).into()
}

fn eight_bits(activations: &[f64], block: usize, stored: fn(f64) -> f64) -> Rounded {
    // Adding this rounds to a whole number, with no call of a library.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let mut rounded = exactly(vec![0.0; activations.len()]);
    for (start, block) in (0..).step_by(block).zip(activations.chunks(block)) {
        let step = step_of(block);
        let (scale, inverse) = (stored(step), if step > 0.0 { step.recip() } else { 0.0 });
        for (at, value) in (start..).zip(block) {
            let steps = value * inverse + ROUNDER - ROUNDER;
            rounded.values[at] = steps * scale;
            if (value * inverse - steps).abs() > 0.5 - TIE {
                rounded.doubts.resize(activations.len(), 0.0);
                rounded.doubts[at] = scale;
            }
        }
    }
    rounded
}

/// The sum is taken with the unrounded scale, and a block with one large value has all of its weights' offset in it.
fn sums_in_f16(activations: &[f64]) -> Vec<f64> {
    let doubt = |block: &[f64]| {
        let step = step_of(block);
        let relative = F16_UNIT + if step > 0.0 { (half_scale(step) / step - 1.0).abs() } else { 0.0 };
        vec![(block.iter().sum::<f64>().abs() + 16.0 * step) * relative + F16_STEP; block.len()]
    };
    activations.chunks(32).flat_map(doubt).collect()
}

/// A device may keep the scale in F16 or in F32, and take a block's sum before or after rounding.
fn loose_eight_bits(activations: &[f64], block: usize) -> Rounded {
    let mut rounded = eight_bits(activations, block, |scale| scale);
    rounded.doubts.resize(activations.len(), 0.0);
    rounded.doubts.iter_mut().for_each(|doubt| *doubt += 64.0 * F16_STEP);
    let residue = |((exact, rounded), doubts): ((&[f64], &[f64]), &[f64])| {
        (exact.iter().sum::<f64>() - rounded.iter().sum::<f64>()).abs()
            + 2.0 * F16_UNIT * exact.iter().sum::<f64>().abs()
            + doubts.iter().sum::<f64>()
    };
    let blocks = activations.chunks(OFFSET_BLOCK).zip(rounded.values.chunks(OFFSET_BLOCK));
    Rounded { residues: blocks.zip(rounded.doubts.chunks(OFFSET_BLOCK)).map(residue).collect(), ..rounded }
}

/// CUDA multiplies the scales of two blocks in F16, which keeps few bits of a tiny product. The codes' sum multiplies that.
fn scales_in_f16(activations: &[f64]) -> Rounded {
    let loss = |block: &[f64]| {
        let codes = block.iter().map(|value| value.abs()).sum::<f64>() / step_of(block).max(f64::MIN_POSITIVE);
        F16_STEP / 2.0 * LARGEST_CODE * codes
    };
    let underflow = activations.chunks(32).map(|block| loss(block).powi(2)).sum::<f64>().sqrt();
    Rounded { underflow, ..loose_eight_bits(activations, 32) }
}

/// Two steps are seven standard deviations of a rounding error.
fn any_eight_bits(activations: &[f64]) -> Rounded {
    let scatter = activations.chunks(256).flat_map(|block| std::iter::repeat_n(2.0 * step_of(block), block.len()));
    Rounded { scatter: scatter.collect(), ..near_f16(activations) }
}
