//! The Kullback-Leibler divergence between two rows of logits.

const LANES: usize = 8;
/// Past this gap, a token too unlikely to count on one side can matter on the other.
const MAX_QUICK_GAP: f32 = 20.0;
/// Reported where one side gives a token no chance at all, so that sums and JSON stay finite.
const MAX_KL: f64 = 1e6;

/// KL(a || b), and the largest gap between two logits.
pub fn divergence(a: &[f32], b: &[f32]) -> (f64, f32) {
    let (top, gap) = (fold(a, b, f32::MIN, larger, |a, _| a), fold(a, b, 0.0, larger, |a, b| gap(a, b).abs()));
    let kl = if gap < MAX_QUICK_GAP { quick(a, b, top) } else { careful(a, b) };
    (if kl.is_finite() { kl.clamp(0.0, MAX_KL) } else { MAX_KL }, gap.min(f32::MAX))
}

/// Zero for a token that both sides ban.
fn gap(a: f32, b: f32) -> f32 {
    if a == b { 0.0 } else { b - a }
}

fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Works on the gaps between logits, since subtracting two log-softmaxes would drown a KL of 1e-13 in f32 rounding:
/// KL = ln(1 + E[e^x - 1 - x]), where x is the gap less its mean, and E is under a's distribution.
fn quick(a: &[f32], b: &[f32], top: f32) -> f64 {
    let add = |sum: f32, value: f32| sum + value;
    let total = fold(a, b, 0.0, add, |a, _| exp(a - top));
    let mean = fold(a, b, 0.0, add, |a, b| exp(a - top) * gap(a, b)) / total;
    let curvature = fold(a, b, 0.0, add, |a, b| {
        let x = gap(a, b) - mean;
        let series = x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0))));
        exp(a - top) * if x.abs() < 0.25 { series } else { exp(x) - 1.0 - x }
    });
    f64::from(curvature / total).ln_1p()
}

fn careful(a: &[f32], b: &[f32]) -> f64 {
    let log_total = |row: &[f32]| {
        let top = f64::from(row.iter().copied().fold(f32::MIN, f32::max));
        top + row.iter().map(|logit| (f64::from(*logit) - top).exp()).sum::<f64>().ln()
    };
    let (total_a, total_b) = (log_total(a), log_total(b));
    let logs = a.iter().zip(b).map(|(a, b)| (f64::from(*a) - total_a, f64::from(*b) - total_b));
    logs.filter(|(a, _)| a.exp() > 0.0).map(|(a, b)| a.exp() * (a - b)).sum()
}

/// Folds in lanes, so that it vectorises.
#[inline(always)]
fn fold(a: &[f32], b: &[f32], start: f32, join: impl Fn(f32, f32) -> f32, term: impl Fn(f32, f32) -> f32) -> f32 {
    let ((blocks_a, rest_a), (blocks_b, rest_b)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in blocks_a.iter().zip(blocks_b) {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(a[lane], b[lane]));
        }
    }
    rest_a.iter().zip(rest_b).map(|(a, b)| term(*a, *b)).chain(lanes).fold(start, join)
}

/// e^x to a few parts in a million, for x below 80, with no branch or library call.
#[inline(always)]
fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let x = larger(-80.0, x);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let r = x - (shifted - ROUNDER) * std::f32::consts::LN_2;
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0)))));
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quick_way_agrees_with_f64_from_faint_to_gross() {
        let a: Vec<f32> = (0..403).map(|i| (i as f32 * 1.7).sin() * 4.0).collect();
        for size in [1e-5, 1e-3, 0.1, 0.3, 3.0, 15.0] {
            let b: Vec<f32> = (0..).zip(&a).map(|(i, a)| a + (i as f32 * 0.9).cos() * size).collect();
            let ratio = divergence(&a, &b).0 / careful(&a, &b);
            assert!((ratio - 1.0).abs() < 2e-3, "at {size}, the ratio is {ratio}");
        }
    }

    #[test]
    fn a_known_pair_has_its_known_divergence() {
        let (kl, gap) = divergence(&[0.0, 0.0, f32::NEG_INFINITY], &[3f32.ln(), 0.0, f32::NEG_INFINITY]);
        assert!((kl - 0.5 * (4f64 / 3.0).ln()).abs() < 1e-5);
        assert_eq!(gap, 3f32.ln());
    }

    #[test]
    fn garbage_gives_a_finite_figure() {
        assert_eq!(divergence(&[1.0, 2.0], &[f32::NEG_INFINITY, 3e38]).0, MAX_KL);
    }
}
