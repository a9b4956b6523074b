//! Faults that only an extreme reaches, and settings that a build should refuse.

use super::{Campaign, wrong_when};
use crate::case::{Knob, Model, Relation, rules};
use crate::model::Dimension;
use crate::result::Stage;
use crate::target::fake::{Fault, Request};

fn shape(request: &Request, dimension: Dimension) -> u32 {
    if let Model::Generated(recipe) = &request.run.model { recipe.get(dimension) } else { 0 }
}

fn first_finding(mut campaign: Campaign) -> Campaign {
    campaign.options.max_findings = 1;
    campaign.varying(&[Relation::Threads, Relation::Ubatch]).for_seconds(600, 600)
}

#[test]
fn a_fault_of_hundreds_of_threads_on_one_token_is_found_and_shrunk_to_its_edge() {
    let is_hit = |request: &Request| request.run.side.knobs.threads() >= 200 && request.run.batching().ubatch == 1;
    let ended = first_finding(Campaign::new(move |request| wrong_when(is_hit(request)))).run();
    assert_eq!(ended.only_finding().minimal.case.b.side.knobs.threads(), 200);
}

#[test]
fn a_fault_that_needs_a_wide_model_and_a_long_ubatch_together_is_found() {
    let is_hit = |it: &Request| {
        shape(it, Dimension::Width) > 1000 && it.run.batching().ubatch.min(it.run.batching().chunk) >= 512
    };
    let ended = first_finding(Campaign::new(move |request| wrong_when(is_hit(request))).up_to_tokens(1024)).run();
    assert_eq!(ended.only_finding().minimal.case.chunk_tokens(), 512);
}

#[test]
fn a_search_goes_past_sixteen_bits_of_tokens_only_where_no_limit_is_in_the_way() {
    for (far_tokens, goes_far) in [(64, false), (1 << 20, true)] {
        let is_far = |request: &Request| request.run.batching().tokens() > 1 << 15;
        let campaign =
            Campaign::new(move |it| is_far(it).then_some(Fault::Abort(Stage::Decode, "far.c:1: ASSERT(far)")));
        let mut campaign = first_finding(campaign.with_families(&["mamba2"])).for_seconds(200, 1);
        campaign.search.space.far_tokens = far_tokens;
        assert_eq!(campaign.run().totals.findings.len(), usize::from(goes_far));
    }
}

#[test]
fn settings_that_should_be_refused_may_be_refused_in_any_words_and_are_one_bug_however_else_they_fail() {
    let listed = |fault: fn(&Request) -> Fault| {
        let is_invalid = |it: &Request| match &it.run.model {
            Model::Generated(recipe) => {
                rules::expected_refusal(it.run, &recipe.facts()).is_some_and(|rule| rule.contains("V cache"))
            }
            _ => false,
        };
        let ended = Campaign::new(move |it| is_invalid(it).then(|| fault(it))).varying(&[Relation::CacheType]).run();
        (ended.totals.skipped.len(), ended.listed())
    };
    assert_eq!(listed(|_| Fault::Refuse(Stage::Context, "no thanks")), (1, Vec::new()));
    let (_, findings) = listed(|it| match it.run.side.knobs.is(Knob::CacheV, "q8_0") {
        true => Fault::Abort(Stage::Decode, "view.c:1: ASSERT(fits)"),
        false => Fault::Wrong("MUL_MAT"),
    });
    assert!(findings.len() == 1 && findings[0].ends_with("a quantized V cache needs flash attention"), "{findings:?}");
}

#[test]
fn a_fault_that_needs_several_settings_and_a_long_cache_at_once_is_found_and_shrunk_to_them() {
    let is_hit = |Request { run, .. }: &Request| {
        let (knobs, batching) = (&run.side.knobs, run.batching());
        let is_served = knobs.is(Knob::FlashAttention, "on") && knobs.is(Knob::UnifiedCache, "on");
        is_served && batching.busy_sequences() > 2 && batching.chunk * batching.busy_sequences() > 600
    };
    let mut campaign =
        Campaign::new(move |it| wrong_when(is_hit(it))).up_to_tokens(1100).varying(&[Relation::Plainest]);
    campaign.options.max_findings = 1;
    let case = campaign.for_seconds(60, 600).run().only_finding().minimal.case.clone();
    assert_eq!(case.b.side.to_string(), "-c 201 -b 603 --chunks 3 -t 1 -fa on -kvu");
}

#[test]
fn a_crash_of_valid_settings_is_confirmed_though_the_other_side_is_rightly_refused() {
    let campaign = Campaign::new(|Request { run, .. }| {
        let Model::Generated(recipe) = &run.model else { return None };
        match rules::expected_refusal(run, &recipe.facts()) {
            Some(_) => Some(Fault::Refuse(Stage::Context, "no thanks")),
            None => Some(Fault::Abort(Stage::Decode, "view.c:1: ASSERT(fits)")),
        }
    });
    let ended = campaign.varying(&[Relation::CacheType]).run();
    assert_eq!(ended.totals.unconfirmed, 0);
    assert!(ended.only_finding().title().contains("ASSERT(fits)"));
}
