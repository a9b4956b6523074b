//! Which cases a search runs.

use std::collections::BTreeSet;

use rand::SeedableRng;

use super::Campaign;
use crate::case::Relation;
use crate::generate::Random;
use crate::model::{Family, families};
use crate::search::models::{ModelTurns, Purpose};

#[test]
fn a_search_covers_every_relation_and_family_and_finds_nothing_on_a_healthy_build() {
    for seed in 1..=3 {
        let mut campaign = Campaign::healthy();
        campaign.search.families = Family::all_written().collect();
        (campaign.search.runs, campaign.options.seed) = (Some(600), seed);
        let totals = campaign.run().totals;
        let offered = campaign.search.space.relations.len();
        assert_eq!((totals.relations.len(), totals.families.len()), (offered, families().len()), "seed {seed}");
        assert_eq!((totals.verdicts["identical"], totals.findings.len(), totals.unconfirmed), (600, 0, 0));
    }
}

#[test]
fn a_new_family_loses_its_turn_to_cases_that_fail_and_not_to_draws_that_never_ran() {
    let (campaign, mut random) = (Campaign::healthy(), Random::seed_from_u64(1));
    let mut turns = ModelTurns::new(&campaign.search, 0.0);
    turns.introduce(Family::written("qwen3").unwrap());
    for _ in 0..64 {
        assert_eq!(turns.next(None, Purpose::Audits, &mut random).unwrap().family, "qwen3");
        turns.note_miss("llama");
    }
    (0..64).for_each(|_| turns.note_miss("qwen3"));
    assert_eq!(turns.next(None, Purpose::Audits, &mut random).unwrap().family, "llama");
}

#[test]
fn a_seed_gives_the_same_cases_and_another_seed_others() {
    let [first, again, other] = [5, 5, 6].map(|seed| {
        let mut campaign = Campaign::healthy();
        campaign.options.seed = seed;
        campaign.run().cases
    });
    assert!(first.len() == 200 && first == again && first != other);
}

#[test]
fn two_shards_share_no_case_even_where_there_are_few() {
    let [first, second] = [0, 1].map(|shard| {
        let mut campaign = Campaign::healthy().up_to_tokens(3).varying(&[Relation::Sync]);
        campaign.search.shard = (shard, 2);
        BTreeSet::from_iter(campaign.run().cases)
    });
    assert!(first.len() > 100 && second.len() > 100 && first.is_disjoint(&second));
}

#[test]
fn several_jobs_stop_together_at_the_number_of_runs() {
    let mut campaign = Campaign::healthy();
    campaign.search.jobs = 3;
    assert_eq!(campaign.run().totals.comparisons, 200);
}

#[test]
fn every_rare_tokenizer_gets_a_text_within_the_first_half_minute() {
    let met = std::sync::Arc::new(std::sync::Mutex::new(std::collections::BTreeSet::new()));
    let seen = met.clone();
    let campaign = Campaign::new(move |request| {
        let crate::case::Model::Generated(recipe) = &request.run.model else { unreachable!() };
        seen.lock().unwrap().insert(recipe.pre_tokenizer.clone());
        None
    });
    campaign.for_seconds(30, 0).run();
    let met = met.lock().unwrap();
    assert_eq!(crate::model::rare_tokenizers().find(|name| !met.contains(*name)), None);
}
