//! Sizes drawn toward the boundaries where kernels and batching change their ways.

use rand::Rng;
use rand::seq::IndexedRandom;

const PRIMES: &[u32] = &[3, 5, 7, 11, 13, 17, 23, 31, 37, 53, 61, 97, 127, 191, 251, 509, 769, 1021, 2039, 4093, 6143];

/// Classes of chunk length, whose costs differ by orders of magnitude.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Length {
    Tiny,
    Short,
    Medium,
    Long,
    /// A tiny chunk of a huge text, which tests the tokenizer.
    HugeText,
}

impl Length {
    pub const ALL: [Length; 5] = [Length::Tiny, Length::Short, Length::Medium, Length::Long, Length::HugeText];

    /// The least and most tokens in a chunk. The cache grows in steps of 256 cells, and the last token isn't scored.
    pub fn range(self) -> (u32, u32) {
        match self {
            Length::Tiny => (3, 32),
            Length::Short => (33, 257),
            Length::Medium => (258, 1100),
            Length::Long => (1101, u32::MAX),
            Length::HugeText => (4, 8),
        }
    }

    pub fn of_chunk(tokens: u32) -> Length {
        Length::ALL.into_iter().find(|length| tokens <= length.range().1).unwrap_or(Length::Long)
    }

    pub fn name(self) -> &'static str {
        ["3-32", "33-257", "258-1100", "over 1100", "huge text"][self as usize]
    }
}

/// As likely in each octave.
pub fn spread(least: u32, most: u32, random: &mut impl Rng) -> u32 {
    let (least, most) = (least.max(1), most.max(least).max(1));
    let octave = random.random_range(least.ilog2()..=most.ilog2());
    random.random_range(least.max(1 << octave)..=most.min(u32::MAX >> (31 - octave)))
}

/// One either side of a multiple of `step`. Two past it leaves a last ubatch whose first token is still scored.
pub fn near_multiple(step: u32, around: u32, random: &mut impl Rng) -> u32 {
    ((around / step).max(1) * step).saturating_add_signed(random.random_range(-1..=2))
}

/// An end of the range, a prime, a power of two or its neighbour, or sometimes anything.
pub fn boundary(least: u32, most: u32, random: &mut impl Rng) -> u32 {
    let any = spread(least, most, random);
    let value = match random.random_range(0..10u32) {
        0 => least + random.random_range(0..3),
        1 => most.saturating_sub(random.random_range(0..2)),
        2 => PRIMES.iter().copied().find(|prime| *prime >= any).unwrap_or(any),
        3..8 => near_multiple(1 << (any + any / 2).ilog2(), 0, random),
        _ => any,
    };
    value.clamp(least, most.max(least))
}

/// Many are the sizes that generation and speculation use, which have kernels of their own.
pub fn ubatch(most: u32, random: &mut impl Rng) -> u32 {
    match random.random_range(0..10u32) {
        // Over a long chunk those take thousands of passes, so the sizes that prompts use get more of the draws.
        0..8 if most > Length::Medium.range().1 => boundary(8, most / 4, random),
        0..2 => 1,
        2..4 => random.random_range(2..=9).min(most),
        _ if most > Length::Medium.range().1 && random.random_bool(0.5) => random.random_range(1..=8),
        _ => boundary(1, most, random),
    }
}

/// Goes well past the core count.
pub fn threads(cores: u32, random: &mut impl Rng) -> u32 {
    let counts = [2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 33, cores, cores + 1, 2 * cores + 1];
    counts.choose(random).map_or(2, |count| (*count).min(crate::case::limits::MAX_THREADS))
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn boundaries_stay_in_range_and_crowd_around_powers_of_two() {
        let random = &mut crate::generate::Random::seed_from_u64(1);
        let values: Vec<u32> = (0..2000).map(|_| boundary(33, 600, random)).collect();
        assert!(values.iter().all(|value| (33..=600).contains(value)));
        for edge in [63, 64, 65, 255, 256, 257, 258, 511, 513] {
            assert!(values.iter().filter(|value| **value == edge).count() > 15, "{edge}");
        }
    }
}
