//! The rule that parts `rounding` from `wrong`. docs/verdicts.md gives its reasons and its error rates.

use serde::{Deserialize, Serialize};

use crate::case::{Knob, Run};
use crate::model::ModelFacts;

/// A difference is `wrong` when it is this many times the noise.
const MARGIN: f64 = 10.0;
/// The floor of the worst position, as a multiple of the median's.
const WORST_OVER_MEDIAN: f64 = 15.0;
/// However large the measured noise, it is taken as at most this many floors.
const MAX_FLOORS: f64 = 30.0;
const HARMLESS_HALF_SUM: f64 = 128.0;
const FEW_POSITIONS: f64 = 4.0;

/// KL at the median position, which survives a few wild ones, and at the worst, which sees a fault confined to a few.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Level {
    pub median: f64,
    pub worst: f64,
}

impl Level {
    pub fn of(mut kls: Vec<f64>) -> Level {
        kls.sort_by(f64::total_cmp);
        kls.last().map_or(Level::default(), |worst| Level { median: kls[(kls.len() - 1) / 2], worst: *worst })
    }

    fn each(self, other: Level, join: impl Fn(f64, f64) -> f64) -> Level {
        Level { median: join(self.median, other.median), worst: join(self.worst, other.worst) }
    }

    /// The lower middle of the changes that did anything, so that one faulty change can't inflate it.
    pub fn middle(levels: &[Level]) -> Level {
        let middle =
            |part: fn(&Level) -> f64| Level::of(levels.iter().map(part).filter(|kl| *kl > 0.0).collect()).median;
        Level { median: middle(|level| level.median), worst: middle(|level| level.worst) }
    }

    pub fn at_least(self, other: Level, times: f64) -> Level {
        self.each(other, |own, other| own.max(other * times))
    }

    pub fn at_most(self, other: Level) -> Level {
        self.each(other, f64::min)
    }
}

/// The coarsest rounding anywhere in a run, from fine to coarse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    F32,
    F16,
    /// Devices compute in F16 or TF32 whatever the weights are.
    Device,
    Bf16,
    Cache8,
    /// Activations are rounded to 8 bits before they meet such weights.
    QuantizedWeights,
    Cache5,
    Cache4,
}

impl Precision {
    pub fn of(run: &Run, model: &ModelFacts, uses_device: bool, exact: bool) -> Precision {
        let weights = match model.coarsest_bits {
            32.. => Precision::F32,
            16.. => Precision::F16,
            9.. => Precision::Bf16,
            _ => Precision::QuantizedWeights,
        };
        let knobs = &run.side.knobs;
        let cache = |knob| match knobs.get(knob).filter(|_| model.has_attention) {
            // Flash attention rounds even an F32 cache to F16.
            Some("f32") if knobs.is(Knob::FlashAttention, "off") => Precision::F32,
            None => Precision::F32,
            Some("f32" | "f16") => Precision::F16,
            Some("bf16") => Precision::Bf16,
            Some("q8_0") => Precision::Cache8,
            Some("q5_0" | "q5_1") => Precision::Cache5,
            Some(_) => Precision::Cache4,
        };
        let engine = if uses_device {
            Precision::Device
        } else if exact {
            Precision::F32
        } else {
            Precision::F16
        };
        weights.max(cache(Knob::CacheK)).max(cache(Knob::CacheV)).max(engine)
    }

    /// The median KL that harmless changes reach on healthy builds, at the high end.
    pub fn floor(self) -> f64 {
        match self {
            Precision::F32 => 1e-9,
            Precision::F16 => 1e-5,
            Precision::Device => 5e-5,
            Precision::Bf16 => 3e-4,
            Precision::Cache8 => 1e-3,
            Precision::QuantizedWeights => 6e-3,
            Precision::Cache5 => 2e-2,
            Precision::Cache4 => 6e-2,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Noise {
    pub precision: Precision,
    pub floor: Level,
    /// What harmless changes did to the same case, where that was measured.
    #[serde(rename = "yardstick")]
    pub measured: Option<Level>,
    /// A difference above either figure is more than rounding explains.
    pub limit: Level,
}

/// What sets the floor of a case's noise.
#[derive(Clone, Copy, Debug)]
pub struct NoiseSources {
    pub precision: Precision,
    /// The longest sum that flash attention keeps in F16, or 0.
    pub half_sum: u32,
    /// Positions that the KL figures cover.
    pub positions: usize,
}

impl NoiseSources {
    /// Flash attention adds a chunk's values up in F16: on devices always, and on the CPU where the cache is F16, or
    /// F32, which it casts to F16.
    pub fn half_sum(run: &Run, model: &ModelFacts, uses_device: bool) -> u32 {
        let knobs = &run.side.knobs;
        let sums = model.has_attention
            && !knobs.is(Knob::FlashAttention, "off")
            && (uses_device || matches!(knobs.get(Knob::CacheV), Some("f16" | "f32")));
        if sums { run.batching().chunk } else { 0 }
    }

    fn floor(self) -> Level {
        // Over a repetitive text each term is rounded the same way, so the error grows with the sum's length.
        let long_sum = Precision::F16.floor() * (f64::from(self.half_sum) / HARMLESS_HALF_SUM).powi(2);
        let floor = self.precision.floor().max(long_sum);
        // The median of a few positions is nearly as wild as one.
        Level { median: floor * (1.0 + FEW_POSITIONS / self.positions.max(1) as f64), worst: floor * WORST_OVER_MEDIAN }
    }
}

impl Noise {
    pub fn new(sources: NoiseSources, measured: Option<Level>) -> Noise {
        let floor = sources.floor();
        let limit =
            floor.each(measured.unwrap_or(floor), |floor, measured| MARGIN * measured.clamp(floor, floor * MAX_FLOORS));
        Noise { precision: sources.precision, floor, measured, limit }
    }

    /// Over 1 is more than rounding explains.
    pub fn excess(&self, level: Level) -> f64 {
        let ratio = level.each(self.limit, |kl, limit| kl / limit);
        ratio.median.max(ratio.worst)
    }

    /// Whether no measured noise could explain this.
    pub fn is_beyond_doubt(sources: NoiseSources, level: Level) -> bool {
        Noise::new(sources, None).excess(level) > MAX_FLOORS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HALF: NoiseSources = NoiseSources { precision: Precision::F16, half_sum: 0, positions: 1000 };

    #[test]
    fn no_measured_noise_gives_the_floor_and_wild_noise_is_capped() {
        let limit = |kl| Noise::new(HALF, Some(Level { median: kl, worst: kl })).limit.median;
        assert_eq!(limit(0.0), MARGIN * HALF.floor().median);
        assert_eq!(limit(5.0), MARGIN * (HALF.floor().median * MAX_FLOORS));
    }

    #[test]
    fn one_faulty_change_does_not_move_the_measured_noise() {
        let levels = [1e-6, 0.0, 3.0, 2e-6].map(|kl| Level { median: kl, worst: kl });
        assert_eq!(Level::middle(&levels).median, 2e-6);
    }

    #[test]
    fn a_fault_at_one_position_in_a_thousand_is_seen() {
        let mut kls = vec![1e-6; 1000];
        let noise = Noise::new(HALF, None);
        assert!(noise.excess(Level::of(kls.clone())) < 1.0);
        kls[700] = 0.05;
        assert!(noise.excess(Level::of(kls)) > 1.0);
    }
}
