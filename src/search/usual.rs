//! How noisy the cases of each kind have been in this search.

use std::collections::{BTreeMap, VecDeque};

use crate::case::{Case, Relation};
use crate::result::{Comparison, Level, Precision, Verdict};

const REMEMBERED: usize = 64;
const FEWEST: usize = 8;
/// KL goes with the square of an error, so this is an error about five times the usual.
const FAR: f64 = 30.0;

#[derive(Default)]
pub struct UsualNoise(BTreeMap<(Relation, Precision), VecDeque<f64>>);

impl UsualNoise {
    /// Takes the case in, and says whether it was called `rounding` though it is far noisier than its like.
    pub fn stands_out(&mut self, case: &Case, comparison: &Comparison) -> bool {
        let (Verdict::Rounding, Some(difference), Some(noise)) =
            (comparison.verdict, &comparison.difference, &comparison.noise)
        else {
            return false;
        };
        let (kl, like) = (difference.median_kl, self.0.entry((case.relation, noise.precision)).or_default());
        let stands_out = like.len() >= FEWEST && kl > FAR * Level::of(like.iter().copied().collect()).median;
        like.extend((kl > 0.0).then_some(kl));
        like.drain(..like.len().saturating_sub(REMEMBERED));
        stands_out
    }
}
