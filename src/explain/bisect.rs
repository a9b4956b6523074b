//! Binary search for the first bad one among builds in order, some of which can't be judged.

use std::fmt;
use std::ops::Range;

use serde::Serialize;

use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Good,
    Bad,
    Skipped,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            State::Good => "good",
            State::Bad => "bad",
            State::Skipped => "skipped",
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Bisection {
    pub last_good: Option<usize>,
    pub first_bad: Option<usize>,
    /// The builds between the two, which were all skipped.
    pub undecided: Range<usize>,
}

impl Bisection {
    /// Tests no build twice, and takes neither end on trust.
    pub fn search(count: usize, mut test: impl FnMut(usize) -> Result<State>) -> Result<Bisection> {
        let mut states = vec![None; count];
        let mut open = 0..count;
        loop {
            let untested = open.clone().filter(|place| states[*place].is_none());
            // The good end comes first: if it is bad, the order may be the wrong way round.
            let target = if open.start == 0 { 0 } else { open.start + open.len() / 2 };
            let Some(place) = untested.min_by_key(|place| place.abs_diff(target)) else { break };
            match states[place].insert(test(place)?) {
                State::Good => open.start = place + 1,
                State::Bad => open.end = place,
                State::Skipped => {}
            }
        }
        let first_bad = Some(open.end).filter(|end| *end < count);
        Ok(Bisection { last_good: open.start.checked_sub(1), first_bad, undecided: open })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn search(builds: &str) -> (Bisection, Vec<usize>) {
        let mut tested = Vec::new();
        let found = Bisection::search(builds.len(), |place| {
            tested.push(place);
            Ok(match builds.as_bytes()[place] {
                b'g' => State::Good,
                b'b' => State::Bad,
                _ => State::Skipped,
            })
        });
        (found.unwrap(), tested)
    }

    #[test]
    fn every_mix_of_skipped_builds_leaves_just_the_right_ones_undecided() {
        for (good, skips) in (0..=6).flat_map(|good| (0..64usize).map(move |skips| (good, skips))) {
            let letter = |place: usize| ['b', 'g', '?', '?'][usize::from(place < good) + ((skips >> place) & 1) * 2];
            let builds: String = (0..6).map(letter).collect();
            let (last_good, first_bad) = (builds.rfind('g'), builds.find('b'));
            let undecided = last_good.map_or(0, |place| place + 1)..first_bad.unwrap_or(6);
            assert_eq!(search(&builds).0, Bisection { last_good, first_bad, undecided }, "{builds}");
        }
    }

    #[test]
    fn a_thousand_builds_take_eleven_tests() {
        let (found, tested) = search(&("g".repeat(617) + &"b".repeat(383)));
        assert_eq!(found.first_bad, Some(617));
        assert!(tested.len() <= 11, "{tested:?}");
    }

    #[test]
    fn builds_in_the_wrong_order_stop_at_the_first() {
        assert_eq!(search("bbgg").1, [0]);
    }
}
