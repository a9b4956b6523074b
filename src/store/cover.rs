//! Which entries of a corpus are enough.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use crate::result::{Match, Signature};

/// Starts the cause of an entry that `corpus add -f` made.
pub const GIVEN_CASE: &str = "given case";

/// What a stored finding is of.
#[derive(Clone, Debug)]
pub struct Fault {
    pub signature: Signature,
    pub build_hashes: [String; 2],
    /// A user put it there for its own sake.
    pub is_given: bool,
}

impl Fault {
    /// A stored finding gives way to another only where there is no doubt.
    pub fn is_surely(&self, other: &Fault) -> bool {
        !self.is_given
            && !other.is_given
            && self.build_hashes == other.build_hashes
            && self.signature.compare(&other.signature) == Match::Certain
    }
}

/// Of two entries that could stand for each other, the lower is the better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub unshrunk: bool,
    pub tokens: u64,
}

#[derive(Clone, Debug)]
pub struct Coverage {
    pub features: BTreeSet<u64>,
    /// Equal for findings of one fault, and `None` for a pool case.
    pub fault: Option<usize>,
    pub rank: Rank,
}

/// The indices of the best entry of every fault, and of few others that together cover all the features.
///
/// The true minimum is NP-hard. This is the greedy cover, less any entry that later choices made needless.
pub fn cover(candidates: &[Coverage]) -> BTreeSet<usize> {
    let mut by_rank: Vec<usize> = (0..candidates.len()).collect();
    by_rank.sort_by_key(|&index| candidates[index].rank);
    let mut faults = BTreeSet::new();
    by_rank.retain(|&index| candidates[index].fault.as_ref().is_some_and(|fault| faults.insert(fault)));
    let mut kept: BTreeSet<usize> = by_rank.into_iter().collect();
    let mut covered: BTreeSet<u64> = kept.iter().flat_map(|&index| &candidates[index].features).copied().collect();

    // A gain only ever falls, so the one in the queue is a bound that is checked when its turn comes.
    let entry = |index: usize, gain| (gain, Reverse(candidates[index].rank), Reverse(index));
    let mut queue: BinaryHeap<_> = (0..candidates.len()).map(|index| entry(index, usize::MAX)).collect();
    let mut chosen = Vec::new();
    while let Some((bound, _, Reverse(index))) = queue.pop() {
        match candidates[index].features.difference(&covered).count() {
            0 => {}
            gain if gain < bound => queue.push(entry(index, gain)),
            _ => {
                covered.extend(&candidates[index].features);
                chosen.push(index);
            }
        }
    }
    kept.extend(&chosen);
    for index in chosen {
        let is_elsewhere =
            |feature| kept.iter().any(|&other| other != index && candidates[other].features.contains(feature));
        if candidates[index].features.iter().all(is_elsewhere) {
            kept.remove(&index);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn candidate(features: BTreeSet<u64>, cause: Option<u8>, tokens: u64) -> Coverage {
        let fault = cause.map(usize::from);
        Coverage { features, fault, rank: Rank { unshrunk: false, tokens } }
    }

    #[test]
    fn of_two_entries_that_stand_for_each_other_the_smaller_stays() {
        for cause in [None, Some(1)] {
            assert_eq!(cover(&[9, 3, 5].map(|tokens| candidate([1, 2].into(), cause, tokens))), [1].into());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_properties(256))]

        #[test]
        fn all_features_and_every_fault_stay_and_nothing_needless(
            entries in proptest::collection::vec(
                (proptest::collection::btree_set(0..20u64, 0..6), proptest::option::weighted(0.2, 0..3u8), 0..9u64),
                0..30,
            ),
        ) {
            let all: Vec<_> = entries.into_iter().map(|(features, cause, tokens)| candidate(features, cause, tokens)).collect();
            let worth = |indices: &BTreeSet<usize>| -> (BTreeSet<_>, BTreeSet<_>) {
                let each = || indices.iter().map(|&index| &all[index]);
                (each().flat_map(|one| &one.features).collect(), each().flat_map(|one| &one.fault).collect())
            };
            let kept = cover(&all);
            prop_assert_eq!(worth(&kept), worth(&(0..all.len()).collect()));
            for &index in kept.iter().filter(|&&index| all[index].fault.is_none()) {
                prop_assert_ne!(worth(&(&kept - &[index].into())), worth(&kept));
            }
        }
    }
}
