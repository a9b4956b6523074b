//! What becomes of a hit.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use rand::{Rng, SeedableRng};

use super::{Campaign, wrong_when};
use crate::case::{Knob, Pattern, Relation, Step};
use crate::generate::Random;
use crate::result::{Stage, Verdict};
use crate::target::fake::Fault;

fn broken_from_eight_threads() -> Campaign {
    Campaign::new(|request| wrong_when(request.run.side.knobs.batch_threads() >= 8))
}

#[test]
fn a_fault_is_found_unaided_shrunk_to_its_edge_and_traced_whatever_the_seed() {
    for seed in 1..=3 {
        let mut campaign = broken_from_eight_threads();
        campaign.options.seed = seed;
        let ended = campaign.run();
        let finding = ended.only_finding();
        assert!(finding.fully_shrunk && finding.minimal.case.chunk_tokens() == 3);
        assert!(finding.explanation.edges[0].starts_with("passes at 7 threads"), "{:?}", finding.explanation.edges);
        assert_eq!(finding.explanation.trace.as_ref().unwrap().culprit.as_ref().unwrap().operation, "MUL_MAT");
    }
}

#[test]
fn a_finding_that_moves_to_another_family_is_never_saved_with_the_trace_of_the_first() {
    let (out, states) = (Arc::new(OnceLock::<PathBuf>::new()), Arc::new(Mutex::new(Vec::new())));
    let (watched, seen) = (out.clone(), states.clone());
    // An interruption would leave whatever is saved while a run goes on.
    let campaign = Campaign::new(move |request| {
        for folder in watched.get().unwrap().read_dir().into_iter().flatten() {
            let Ok(text) = std::fs::read(folder.unwrap().path().join("finding.json")) else { continue };
            let saved: serde_json::Value = serde_json::from_slice(&text).unwrap();
            let family = &saved["minimal"]["case"]["a"]["model"]["generated"]["recipe"]["family"];
            let is_traced = !saved["explanation"]["trace"].is_null();
            seen.lock().unwrap().push((family.as_str().unwrap().to_owned(), is_traced));
        }
        wrong_when(request.run.side.knobs.batch_threads() >= 8)
    });
    out.set(campaign.folder.path().join("out")).unwrap();
    campaign.with_families(&["qwen3"]).run();
    let mut states = states.lock().unwrap();
    states.dedup();
    assert_eq!(*states, [("qwen3".into(), true), ("llama".into(), false), ("llama".into(), true)]);
}

#[test]
fn a_later_run_meets_a_saved_fault_again_and_does_not_save_it_twice() {
    let mut campaign = broken_from_eight_threads();
    let path = campaign.run().totals.findings[0].path.clone();
    campaign.options.seed = 2;
    assert_eq!((&campaign.run().totals.findings[0].path, campaign.saved()), (&path, 1));
}

#[test]
fn a_refusal_above_4750_tokens_is_shrunk_to_4751() {
    let refusal = Fault::Refuse(Stage::Decode, "no slot");
    let campaign = Campaign::new(move |request| (request.run.batching().chunk > 4750).then(|| refusal.clone()));
    let mut campaign = campaign.up_to_tokens(8192).varying(&[Relation::Ubatch]).for_seconds(600, 3600);
    campaign.options.max_findings = 1;
    assert_eq!(campaign.run().only_finding().explanation.edges[0], "passes at 4,750 tokens, fails at 4,751");
}

#[test]
fn a_long_route_is_shrunk_to_the_few_steps_that_its_fault_needs() {
    let has = |steps: &[Step], call| steps.iter().any(|step| step.cache_call() == Some(call));
    let needs_both =
        move |steps: &[Step]| has(steps, "llama_state_seq_set_data_ext") && has(steps, "llama_memory_seq_cp");
    let mut campaign = Campaign::new(move |request| wrong_when(needs_both(&request.run.route.steps)));
    campaign.search.space.relations = vec![Relation::Slots];
    let ended = campaign.run();
    let minimal = &ended.only_finding().minimal.case.b;
    assert!(minimal.route.steps.len() <= 6 && minimal.liberties().is_empty(), "{}", minimal.route);
}

#[test]
fn a_fault_in_a_step_is_shrunk_to_the_smallest_route_that_has_it() {
    let undoes_two =
        |pair: &[Step]| matches!(pair, [Step::Draft(draft), Step::Remove { from: None, .. }] if draft.tokens >= 2);
    let ended = Campaign::new(move |request| wrong_when(request.run.route.steps.windows(2).any(undoes_two))).run();
    assert_eq!(ended.only_finding().minimal.case.b.route, Pattern::Redo { at: 1, count: 2 }.into());
}

#[test]
fn rounding_is_a_finding_only_where_no_bit_may_differ() {
    let rounds_by =
        |knob| Campaign::new(move |request| (!request.run.side.knobs.is(knob, "1")).then_some(Fault::Rounding));
    let close = rounds_by(Knob::Ubatch).varying(&[Relation::Ubatch]).run().totals;
    assert!(close.findings.is_empty() && close.verdicts["rounding"] > 10);
    let identical = rounds_by(Knob::Threads).varying(&[Relation::Threads]).run();
    assert_eq!(identical.only_finding().minimal.comparison.verdict, Verdict::Rounding);
}

#[test]
fn a_fault_that_needs_a_used_process_gets_the_runs_before_it_as_its_prelude() {
    let abort = Fault::Abort(Stage::Decode, "pool.c:1: GGML_ASSERT(free > 0) failed");
    let campaign = Campaign::new(move |request| (request.earlier_runs >= 5).then(|| abort.clone()));
    let mut campaign = campaign.varying(&[Relation::Future]);
    campaign.options.max_findings = 1;
    assert_eq!(campaign.run().only_finding().minimal.case.runs().count(), 2 + 5);
}

#[test]
fn a_fault_that_never_shows_again_is_kept_as_unconfirmed_and_is_no_finding() {
    let calls = AtomicU32::new(0);
    let abort = Fault::Abort(Stage::Load, "a cosmic ray");
    let campaign = Campaign::new(move |_| (calls.fetch_add(1, Ordering::Relaxed) == 100).then(|| abort.clone()));
    let totals = campaign.run().totals;
    assert_eq!((totals.comparisons, totals.unconfirmed, totals.findings.len()), (200, 1, 0));
    assert_eq!(std::fs::read_dir(campaign.folder.path().join("out/unconfirmed")).unwrap().count(), 1);
}

#[test]
fn a_fault_that_shows_in_three_runs_of_ten_is_shrunk_to_within_twice_its_minimum() {
    let random = Mutex::new(Random::seed_from_u64(1));
    let shows = move |chunk| wrong_when(chunk >= 20 && random.lock().unwrap().random_bool(0.3));
    let mut campaign = Campaign::new(move |request| shows(request.run.batching().chunk)).varying(&[Relation::Ubatch]);
    campaign.options.max_findings = 1;
    let ended = campaign.run();
    let minimal = &ended.only_finding().minimal;
    assert!((20..=40).contains(&minimal.case.chunk_tokens()) && minimal.rate.is_flaky(), "{minimal:?}");
}
