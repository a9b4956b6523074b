//! How a search spends its time on a device, and how it presses for races.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::{Campaign, wrong_when};
use crate::case::{Knob, Model, Relation};
use crate::target::fake::{Fault, Request};

const FAST: Option<f64> = Some(5000.0);

/// Strikes once in so many of the chunks that `can_race`.
fn race(one_in: u64, can_race: fn(&Request) -> bool) -> impl Fn(&Request) -> Option<Fault> {
    let raced = AtomicU64::new(0);
    move |request| {
        let chunks = request.run.batching().chunks_in(request.run.text.len()) as u64 * u64::from(can_race(request));
        let first = raced.fetch_add(chunks, Relaxed);
        wrong_when((first..first + chunks).any(|chunk| crate::case::fingerprint(&chunk).is_multiple_of(one_in)))
    }
}

#[test]
fn short_cases_get_large_models_on_a_fast_device_and_seldom_on_a_slow_one() {
    let large_and_short = |speedup| {
        let count = Arc::new(AtomicU32::new(0));
        let seen = count.clone();
        let campaign = Campaign::on_device(Some(speedup), move |Request { run, .. }| {
            let Model::Generated(recipe) = &run.model else { unreachable!() };
            seen.fetch_add(
                u32::from(recipe.facts().active_parameters > 10_000_000 && run.batching().chunk < 100),
                Relaxed,
            );
            None
        });
        campaign.up_to_tokens(2000).varying(&[Relation::Ubatch]).for_seconds(60, 0).run();
        count.load(Relaxed)
    };
    // A slow device gets such a model only as a stretch, which has a share of the time to itself.
    let [fast, slow] = [5000.0, 0.2].map(large_and_short);
    assert!(fast > 5 * slow.max(1), "{fast} and {slow}");
}

#[test]
fn workers_that_are_slow_to_start_leave_most_of_the_time_to_decoding() {
    let campaign = Campaign::on_device(FAST, |_| None).varying(&[Relation::Switch, Relation::Split, Relation::Ubatch]);
    let totals = campaign.for_seconds(100, 0).run().totals;
    assert!(totals.decoding.div_duration_f64(totals.searching) > 0.75, "{:?}", totals.decoding);
    assert!(totals.relations["switch"] > 20 && totals.relations["split"] > 20, "{:?}", totals.relations);
}

#[test]
fn a_rare_race_under_partial_offload_is_found_with_its_rate() {
    let is_partial = |it: &Request| it.run.side.knobs.count(Knob::GpuLayers).is_some_and(|layers| layers < 999);
    let mut campaign = Campaign::on_device(FAST, race(1500, is_partial)).up_to_tokens(8192);
    campaign.options.max_findings = 1;
    let ended = campaign.varying(&[Relation::Repeat]).for_seconds(1000, 0).run();
    assert!(ended.totals.raced_chunks > 1000 && ended.totals.races.runs > 5);
    assert!(ended.only_finding().minimal.rate.is_flaky());
}

#[test]
fn a_hit_too_rare_for_ten_more_runs_is_confirmed_on_more_chunks() {
    let mut campaign = Campaign::new(race(600, |_| true)).varying(&[Relation::Repeat]).for_seconds(100, 5);
    campaign.options.max_findings = 1;
    let ended = campaign.run();
    assert!(ended.only_finding().minimal.case.b.batching().chunks > Some(7));
}
