//! Whether a fault shows again in fresh processes, and how often.

use std::time::Duration;

use super::{Harness, Mode, Which};
use crate::case::Case;
use crate::error::Result;
use crate::result::{Comparison, Rate, Verdict};
use crate::target::Timeout;

const MAX_RUNS: u32 = 10;
/// This many hits without a miss end a confirmation early.
const STEADY_RUNS: u32 = 5;
/// Where runs are so slow that this is over, two hits do.
const SLOW_CONFIRMATION: Duration = Duration::from_secs(5);
/// No search takes less than this for a hang.
const SHORTEST_HANG: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Confirmation {
    pub rate: Rate,
    /// The first hit, with its measured noise.
    pub hit: Option<Comparison>,
}

/// A failure, NaN or a wrong node is a fault whatever the other side gives, so that side can keep its worker.
fn only_side_at_fault(comparison: &Comparison) -> Option<Which> {
    match [&comparison.a, &comparison.b].map(|side| side.is_faulty() || side.wrong_node().is_some()) {
        [true, false] => Some(Which::A),
        [false, true] => Some(Which::B),
        _ => None,
    }
}

impl Harness {
    /// Runs the case up to 10 times, each in fresh processes. With `like`, only that kind of fault is a hit.
    pub fn confirm(&mut self, case: &Case, like: Option<&Comparison>) -> Result<Confirmation> {
        self.confirm_unless_slower(case, like, Duration::MAX)
    }

    /// For what a search took for a hang. `None` if it ends, and was only slower than the search cared to wait.
    pub fn confirm_hang(&mut self, case: &Case) -> Result<Option<Confirmation>> {
        let confirmation = self.confirm_unless_slower(case, None, SHORTEST_HANG)?;
        Ok(Some(confirmation).filter(|it| it.hit.is_some() || it.rate.runs > 1))
    }

    /// Gives up after a first run that shows nothing, if that has decoded for so long.
    fn confirm_unless_slower(
        &mut self,
        case: &Case,
        like: Option<&Comparison>,
        slow: Duration,
    ) -> Result<Confirmation> {
        let mut confirmation = Confirmation { rate: Rate::default(), hit: None };
        let (start, decoded) = (self.clock().now(), self.decode_time());
        self.set_timeout(Timeout::Full);
        while confirmation.rate.runs < MAX_RUNS {
            match confirmation.hit.as_ref().and_then(only_side_at_fault) {
                Some(which) => self.restart_side(which),
                None => self.restart(),
            }
            let comparison = match &confirmation.hit {
                None => self.compare(case, Mode::MeasureNoise)?,
                Some(first) => self.compare_again(case, first)?,
            };
            let alike = like.or(confirmation.hit.as_ref()).is_none_or(|like| comparison.matches(like));
            let hit = alike && self.is_finding(case, &comparison)?;
            confirmation.rate.record(hit);
            // Each run of a hang costs its whole time limit.
            let enough = match comparison.verdict {
                Verdict::Hang => 1,
                _ if self.clock().since(start) > SLOW_CONFIRMATION => 2,
                _ => STEADY_RUNS,
            };
            confirmation.hit = confirmation.hit.or(hit.then_some(comparison));
            if confirmation.rate == (Rate { hits: 0, runs: 1 }) && self.decode_time() - decoded > slow {
                break;
            }
            if !confirmation.rate.is_flaky() && confirmation.rate.runs >= enough {
                break;
            }
        }
        Ok(confirmation)
    }
}
