//! How noisy the cases of each kind have been in this search.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, PoisonError};

use crate::case::Relation;
use crate::result::{Comparison, Level, Precision, Verdict};

const REMEMBERED: usize = 64;
const FEWEST: usize = 8;
/// KL goes with the square of an error, so this is an error about five times the usual.
const FAR: f64 = 30.0;

/// What a case's rounding depends on.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub uses_device: bool,
    pub relation: Option<Relation>,
    pub weights: Option<String>,
}

impl Kind {
    /// From the closest to the widest. On the CPU, relations differ in their noise by many orders of magnitude.
    fn and_wider(self) -> Vec<Kind> {
        let of_relation = Kind { weights: None, ..self };
        let of_device = self.uses_device.then_some(Kind { relation: None, weights: None, ..self });
        [self, of_relation].into_iter().chain(of_device).collect()
    }
}

/// All jobs share it.
#[derive(Default)]
pub struct UsualNoise(Mutex<BTreeMap<(Kind, Precision), VecDeque<f64>>>);

impl UsualNoise {
    /// Takes the case in, and says whether it was called `rounding` though it is far noisier than its like.
    pub fn stands_out(&self, kind: Kind, comparison: &Comparison) -> bool {
        let (Verdict::Rounding, Some(difference), Some(noise)) =
            (comparison.verdict, &comparison.difference, &comparison.noise)
        else {
            return false;
        };
        let (kl, mut usual) = (difference.median_kl, None);
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for kind in kind.and_wider() {
            let like = all.entry((kind, noise.precision)).or_default();
            usual = usual.or_else(|| (like.len() >= FEWEST).then(|| Level::of(like.iter().copied().collect()).median));
            like.extend((kl > 0.0).then_some(kl));
            like.drain(..like.len().saturating_sub(REMEMBERED));
        }
        usual.is_some_and(|usual| kl > FAR * usual)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::result::{Difference, Noise, NoiseSources};

    #[test]
    fn a_type_is_held_to_its_own_noise_once_that_is_known_and_until_then_to_its_device_s() {
        let usual = UsualNoise::default();
        let stands_out = |uses_device, relation, weights: &str, median_kl| {
            let sources = NoiseSources { precision: Precision::QuantizedWeights, half_sum: 0, positions: 100 };
            let comparison = Comparison {
                difference: Some(Difference { median_kl, ..Difference::default() }),
                noise: Some(Noise::new(sources, None)),
                ..Comparison::new(Verdict::Rounding, Default::default(), Default::default())
            };
            usual.stands_out(Kind { uses_device, relation: Some(relation), weights: Some(weights.into()) }, &comparison)
        };
        for _ in 0..FEWEST {
            assert!(!stands_out(true, Relation::Device, "q8_0", 1e-5));
            stands_out(true, Relation::Device, "q4_0", 1e-3);
        }
        assert!(stands_out(true, Relation::Device, "q8_0", 1e-3) && !stands_out(true, Relation::Device, "q4_0", 1e-3));
        assert!(stands_out(true, Relation::Ubatch, "q5_0", 0.05) && !stands_out(false, Relation::Device, "q8_0", 0.05));
    }
}
