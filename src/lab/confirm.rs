//! Whether a fault shows again in fresh processes, and how often.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Care, Lab};
use crate::case::Case;
use crate::engine::Patience;
use crate::error::Result;
use crate::verdict::{Comparison, Verdict};

const MAX_RUNS: u32 = 10;
/// This many hits without a miss end a confirmation early.
const STEADY_RUNS: u32 = 5;
/// Where runs are so slow that this is over, two hits do.
const PATIENCE: Duration = Duration::from_secs(5);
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

#[derive(Clone, Debug)]
pub struct Confirmation {
    pub rate: Rate,
    /// The first hit, with its yardstick.
    pub hit: Option<Comparison>,
}

impl Lab {
    /// Runs the case up to 10 times, each in fresh processes. With `like`, only that kind of fault is a hit.
    pub fn confirm(&mut self, case: &Case, like: Option<&Comparison>) -> Result<Confirmation> {
        let mut confirmation = Confirmation { rate: Rate::default(), hit: None };
        let start = Instant::now();
        self.set_patience(Patience::Full);
        while confirmation.rate.runs < MAX_RUNS {
            self.restart();
            let comparison = self.compare(case, if confirmation.hit.is_none() { Care::Full } else { Care::Fresh })?;
            let alike = like.or(confirmation.hit.as_ref()).is_none_or(|like| comparison.matches(like));
            let hit = alike && self.is_finding(case, &comparison)?;
            confirmation.rate.record(hit);
            // Each run of a hang costs its whole time limit.
            let enough = match comparison.verdict {
                Verdict::Hang => 1,
                _ if start.elapsed() > PATIENCE => 2,
                _ => STEADY_RUNS,
            };
            confirmation.hit = confirmation.hit.or(hit.then_some(comparison));
            if !confirmation.rate.is_flaky() && confirmation.rate.runs >= enough {
                break;
            }
        }
        Ok(confirmation)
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
