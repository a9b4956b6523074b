//! How often a fault shows, and how many runs it takes to be sure that it has gone.

use serde::{Deserialize, Serialize};

const MAX_REPEATS: u32 = 60;

/// How often a fault showed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub hits: u32,
    pub runs: u32,
}

impl Rate {
    pub fn record(&mut self, hit: bool) {
        self.hits += u32::from(hit);
        self.runs += 1;
    }

    pub fn share(self) -> f64 {
        f64::from(self.hits) / f64::from(self.runs.max(1))
    }

    pub fn is_flaky(self) -> bool {
        self.hits < self.runs
    }

    /// The chance that a fault with this rate shows in none of `runs` runs.
    pub fn chance_to_miss(self, runs: u32) -> f64 {
        // One imagined miss allows for the luck in a small sample.
        let share = f64::from(self.hits) / (f64::from(self.runs) + f64::from(u8::from(self.is_flaky())));
        (1.0 - share).powi(runs as i32)
    }

    /// Runs after which the chance to have missed the fault is below `risk`.
    pub fn repeats(self, risk: f64) -> u32 {
        (1..MAX_REPEATS).find(|runs| self.chance_to_miss(*runs) < risk).unwrap_or(MAX_REPEATS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rarer_faults_get_more_repeats() {
        let repeats = |hits| Rate { hits, runs: 10 }.repeats(0.05);
        assert_eq!([repeats(10), repeats(9), repeats(3), repeats(1), repeats(0)], [1, 2, 10, 32, MAX_REPEATS]);
    }
}
