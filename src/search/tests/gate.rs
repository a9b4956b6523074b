//! Which faults are new, which known and which fixed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rand::{Rng, SeedableRng};

use super::{Campaign, wrong_when};
use crate::case::{Knob, Model, Relation, Step};
use crate::generate::Random;
use crate::result::{Stage, Status};
use crate::target::fake::{Fake, Fault, Request};
use crate::triage::UNSETTLED;

const THREADS: &str = "MUL_MAT gives wrong values with several threads: ";

fn from_eight_threads(request: &Request) -> Option<Fault> {
    wrong_when(request.run.side.knobs.batch_threads() >= 8)
}

fn after_a_copy(request: &Request) -> Option<Fault> {
    wrong_when(request.run.route.steps.iter().any(|step| matches!(step, Step::Copy { .. })))
}

fn is_on(request: &Request, family: &str) -> bool {
    matches!(&request.run.model, Model::Generated(recipe) if recipe.family == family)
}

fn lacks_mamba2(request: &Request) -> Option<Fault> {
    is_on(request, "mamba2").then_some(Fault::Refuse(Stage::Load, "error loading model: unknown model architecture"))
}

fn long(mut campaign: Campaign) -> Campaign {
    campaign.search.runs = Some(800);
    campaign
}

#[test]
fn a_hit_that_is_cut_off_leaves_the_gate_undecided_only_if_the_base_has_not_shown_it() {
    for (base_has_it, undecided) in [(true, 0), (false, 1)] {
        let has_asked_base = Arc::new(AtomicBool::new(false));
        let is_confirming = has_asked_base.clone();
        let campaign = Campaign::new(move |request| {
            let fault = from_eight_threads(request)?;
            Some(if is_confirming.load(Ordering::Relaxed) { Fault::Hang } else { fault })
        });
        let mut campaign = campaign.varying(&[Relation::Threads]).for_seconds(2, 0);
        let base = Fake::build("base", campaign.builds[0].setup(), move |request| {
            let fault = from_eight_threads(request)?;
            has_asked_base.store(true, Ordering::Relaxed);
            base_has_it.then_some(fault)
        });
        // The space doesn't hear of it, so that it runs only on hits.
        campaign.options.base = Some(base);
        let totals = campaign.run().totals;
        assert_eq!((totals.findings.len(), totals.unconfirmed, totals.not_shown_again), (0, 1, 0));
        assert_eq!(totals.untried, undecided);
    }
}

#[test]
fn a_fault_is_new_known_or_fixed_by_the_builds_that_have_it() {
    let title = "llama_memory_seq_cp leads to wrong values";
    let listed = |campaign| long(campaign).run().listed();
    assert_eq!(listed(Campaign::new(after_a_copy).against_base(|_| None)), [format!("new: {title}")]);
    // These aren't shrunk, so their titles may name other steps of the route too.
    for (status, campaign) in [("known", Campaign::new(after_a_copy)), ("fixed", Campaign::healthy())] {
        let listed = listed(campaign.against_base(after_a_copy));
        assert!(matches!(&listed[..], [only] if only.starts_with(&format!("{status}: {title}"))), "{listed:?}");
    }
    assert!(listed(Campaign::healthy().against_base(|_| None)).is_empty());
}

#[test]
fn a_known_fault_is_not_shrunk_and_hides_no_new_one_in_the_same_operation() {
    let both = |request: &Request| from_eight_threads(request).or(wrong_when(request.run.batching().ubatch == 1));
    let ended = long(Campaign::new(both).against_base(from_eight_threads)).run();
    let states: Vec<_> = ended.totals.findings.iter().map(|it| (it.status, it.finding.fully_shrunk)).collect();
    assert!(
        states.len() == 2 && states.contains(&(Status::New, true)) && states.contains(&(Status::Known, false)),
        "{:?}",
        ended.listed()
    );
}

#[test]
fn a_fault_that_the_base_shows_in_one_run_of_three_is_never_called_new() {
    let flaky = |seed| {
        let random = Mutex::new(Random::seed_from_u64(seed));
        move |request: &Request| from_eight_threads(request).filter(|_| random.lock().unwrap().random_bool(0.33))
    };
    for seed in 1..=3 {
        let totals = long(Campaign::new(flaky(seed)).against_base(flaky(seed + 10))).run().totals;
        assert!(totals.count(Status::New) == 0 && totals.count(Status::Known) > 0, "seed {seed}");
    }
}

#[test]
fn a_change_that_both_builds_agree_on_with_themselves_is_new_until_known_accepts_it() {
    let mut campaign = Campaign::new(|_| wrong_when(true)).against_base(|_| None);
    let ended = campaign.run();
    assert_eq!(ended.only_finding().explanation.odd_one_out.as_deref(), Some(UNSETTLED));
    assert_eq!(ended.totals.count(Status::New), 1);
    (campaign.options.known, campaign.options.seed) = (campaign.options.findings.outlines(), 2);
    assert_eq!(campaign.run().listed(), ["known: MUL_MAT gives wrong values between two builds: "]);
}

#[test]
fn side_a_answers_for_an_architecture_that_the_base_lacks_and_for_losing_one() {
    let only_there = |request: &Request| from_eight_threads(request).filter(|_| is_on(request, "mamba2"));
    let listed = |campaign: Campaign| long(campaign.with_families(&["llama", "mamba2"])).run().listed();
    assert!(listed(Campaign::healthy().against_base(lacks_mamba2)).is_empty());
    assert_eq!(
        listed(Campaign::new(only_there).against_base(lacks_mamba2)),
        ["new: MUL_MAT gives wrong values on mamba2 with several threads: "]
    );
    let lost = listed(Campaign::new(lacks_mamba2).against_base(|_| None));
    assert!(lost.len() == 1 && lost[0].starts_with("new: Error while loading the model on mamba2"), "{lost:?}");
}

#[test]
fn known_accepts_its_own_bug_and_no_other() {
    let mut first = Campaign::new(from_eight_threads);
    first.run();
    first.options.known = first.options.findings.outlines();
    let in_attention = |request: &Request| {
        request.run.side.knobs.is(Knob::FlashAttention, "on").then_some(Fault::Wrong("FLASH_ATTN_EXT"))
    };
    let mut second = long(Campaign::new(move |request| from_eight_threads(request).or(in_attention(request))));
    second.options.known = first.options.known;
    let listed = second.run().listed();
    assert_eq!(listed, ["new: FLASH_ATTN_EXT gives wrong values with -fa on: ".into(), format!("known: {THREADS}")]);
    assert_eq!(second.saved(), 1);
}

#[test]
fn one_attention_bug_is_saved_once_however_many_families_and_relations_show_it() {
    let in_attention = |request: &Request| {
        let is_faulty = request.run.side.knobs.is(Knob::FlashAttention, "on") && request.run.batching().ubatch > 1;
        is_faulty.then_some(Fault::Wrong("FLASH_ATTN_EXT"))
    };
    let campaign = long(Campaign::new(in_attention).with_families(&["llama", "qwen3", "gemma3", "gpt-oss"]));
    let ended = campaign.run();
    assert!(ended.totals.repeats > 5, "{}", ended.totals.repeats);
    assert_eq!((ended.listed().len(), campaign.saved()), (1, 1));
}

#[test]
fn two_assertions_in_decode_are_two_findings() {
    let campaign = Campaign::new(|request| match request.run.side.knobs.batch_threads() {
        3 => Some(Fault::Abort(Stage::Decode, "ops.cpp:1: GGML_ASSERT(ith < 2) failed")),
        4.. => Some(Fault::Abort(Stage::Decode, "ops.cpp:2: GGML_ASSERT(nth < 4) failed")),
        _ => None,
    });
    let campaign = campaign.varying(&[Relation::Threads]);
    assert_eq!((campaign.run().listed().len(), campaign.saved()), (2, 2));
}

#[test]
fn a_build_that_crashes_on_a_whole_family_has_a_finding_and_one_that_lacks_it_has_none() {
    let crash = |request: &Request| {
        is_on(request, "mamba2").then_some(Fault::Abort(Stage::Load, "a.c:1: GGML_ASSERT(n) failed"))
    };
    let listed = Campaign::new(crash).with_families(&["llama", "mamba2"]).run().listed();
    assert_eq!(listed, ["new: Crash while loading the model on mamba2: a.c: GGML_ASSERT(n) failed"]);
    let totals = Campaign::new(lacks_mamba2).with_families(&["llama", "mamba2"]).run().totals;
    assert!(totals.findings.is_empty() && totals.unloadable["fake"].contains("mamba2"));
}

#[test]
fn known_accepts_no_other_bug_where_either_finding_is_unshrunk() {
    let in_small_ubatches = |request: &Request| wrong_when(request.run.batching().ubatch == 1);
    for (listed_time, time) in [(0, 60), (60, 0)] {
        let mut first = Campaign::new(from_eight_threads).varying(&[Relation::Threads]).for_seconds(5, listed_time);
        first.options.max_findings = 1;
        first.run();
        let mut second = Campaign::new(in_small_ubatches).varying(&[Relation::Ubatch]).for_seconds(5, time);
        second.options.known = first.options.findings.outlines();
        assert_eq!(
            (second.options.known.len(), second.run().totals.count(Status::New)),
            (1, 1),
            "{listed_time} {time}"
        );
    }
}

#[test]
fn another_assertion_on_the_base_does_not_make_a_crash_known() {
    let aborts = |line| move |request: &Request| from_eight_threads(request).map(|_| Fault::Abort(Stage::Decode, line));
    let new = |line| {
        let campaign = Campaign::new(aborts("a.c:1: GGML_ASSERT(n) failed")).varying(&[Relation::Threads]);
        campaign.against_base(aborts(line)).run().totals.count(Status::New)
    };
    assert_eq!([new("a.c:9: GGML_ASSERT(n) failed"), new("a.c:1: GGML_ASSERT(m) failed")], [0, 1]);
}

#[test]
fn a_crash_on_a_huge_text_is_new_where_the_base_lacks_the_pre_tokenizer() {
    let is_recent =
        |request: &Request| matches!(&request.run.model, Model::Generated(it) if it.pre_tokenizer != "gpt-2");
    let overflows = move |request: &Request| {
        (is_recent(request) && request.run.text.len() > 20_000).then_some(Fault::Abort(Stage::Tokenize, ""))
    };
    let lacks =
        move |request: &Request| is_recent(request).then_some(Fault::Refuse(Stage::Load, "unknown pre-tokenizer"));
    assert_eq!(long(Campaign::new(overflows).against_base(lacks)).run().listed(), ["new: Crash while tokenizing"]);
}
