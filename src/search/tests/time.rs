//! How a campaign keeps to `--time` and `--shrink-time`.

use std::time::Duration;

use super::{Campaign, wrong_when};
use crate::case::{Model, Relation};
use crate::result::Stage;
use crate::target::fake::Fault;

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

#[test]
fn a_build_that_always_hangs_keeps_no_search_past_its_bound() {
    for (time, shrink_time, findings) in [(20, 60, 1), (1, 0, 0), (12, 0, 0)] {
        let ended = Campaign::new(|_| Some(Fault::Hang)).for_seconds(time, shrink_time).run();
        assert!(ended.time < Duration::from_secs(time + shrink_time + 10), "{:?}", ended.time);
        // What there was no time to confirm is kept.
        assert_eq!(
            (ended.totals.findings.len(), ended.totals.findings.len() + ended.totals.untried.min(1) as usize > 0),
            (findings, true)
        );
        assert_eq!(ended.totals.with_logits, 0);
    }
}

#[test]
fn a_long_shrink_that_starts_late_ends_with_the_campaign() {
    let slow =
        Campaign::new(|request| wrong_when(request.run.batching().chunk > 3000 && request.run.batching().ubatch > 512));
    let ended = slow.up_to_tokens(8192).varying(&[Relation::Ubatch]).for_seconds(300, 5).run();
    assert!(ended.time < Duration::from_secs(315) && !ended.totals.findings.is_empty(), "{:?}", ended.time);
}

#[test]
fn a_case_that_is_only_slower_than_a_search_waits_is_run_once_more_and_dropped() {
    let is_slow = |chunk| chunk == 32;
    let campaign = Campaign::new(move |request| is_slow(request.run.batching().chunk).then_some(Fault::Slow));
    let totals = campaign.varying(&[Relation::Repeat]).run().totals;
    assert!(totals.verdicts["hang"] > 0 && totals.findings.is_empty() && totals.unconfirmed == 0);
}

#[test]
fn a_costly_case_that_fails_at_once_makes_the_next_ones_look_no_cheaper() {
    let campaign = Campaign::new(|request| {
        let is_recurrent = matches!(&request.run.model, Model::Generated(recipe) if recipe.facts().recurrent);
        let is_far = request.run.batching().tokens() > 1 << 15;
        (is_recurrent && is_far).then_some(Fault::Abort(Stage::Context, "far.c:1: ASSERT(far)"))
    });
    let mut campaign = campaign.with_families(&["mamba2", "llama"]).varying(&[Relation::Ubatch]).for_seconds(200, 1);
    campaign.search.space.far_tokens = 1 << 20;
    let ended = campaign.run();
    assert_eq!(ended.totals.findings.len(), 1);
    assert!(ended.slowest < 16.0, "{}", ended.slowest);
}
