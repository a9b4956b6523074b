//! How a campaign keeps to `--time` and `--shrink-time`.

use std::time::Duration;

use super::{Campaign, wrong_when};
use crate::case::Relation;

#[test]
fn a_search_uses_its_time_and_no_more() {
    let ended = Campaign::healthy().up_to_tokens(2000).for_seconds(20, 60).run();
    assert!((20.0..21.0).contains(&ended.time.as_secs_f64()), "{:?}", ended.time);
}

#[test]
fn however_short_the_time_something_is_compared() {
    assert_eq!(Campaign::healthy().for_seconds(0, 0).run().totals.comparisons, 1);
}

#[test]
fn a_shrink_that_was_cut_short_is_taken_up_by_the_next_run() {
    let mut campaign = Campaign::new(|request| wrong_when(request.run.side.knobs.batch_threads() >= 8));
    campaign = campaign.varying(&[Relation::Threads]).for_seconds(2, 0);
    assert!(!campaign.run().only_finding().fully_shrunk);
    campaign.options.shrink_time = Duration::from_secs(60);
    assert!(campaign.run().only_finding().fully_shrunk && campaign.saved() == 1);
}
