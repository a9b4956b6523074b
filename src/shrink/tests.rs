//! The shrinker against made-up faults.

use proptest::prelude::*;
use rand::{Rng, SeedableRng};

use super::made_up::Fault;
use super::text::plain_text;
use super::*;
use crate::case::{Expect, Knob, Model, Relation, Side, Text};
use crate::generate::{Random, arbitrary_case};
use crate::model::{Recipe, WeightType};

const STEADY: Rate = Rate { hits: 5, runs: 5 };

fn shrunk(case: Case, rate: Rate, mut shows: impl FnMut(&Case) -> Option<Hit>) -> Case {
    let hit = shows(&case).unwrap_or_default();
    let mut fault = Fault::new(&case, u32::MAX, shows);
    assert!(shrink(case, rate, hit, &mut fault).unwrap());
    fault.smallest()
}

fn when(condition: bool) -> Option<Hit> {
    condition.then(Hit::default)
}

fn case(a: &str, b: &str, text: Text) -> Case {
    let model = Model::Generated(Recipe::new("gemma3", WeightType::Q8_0, 0).unwrap());
    let [a, b] = [a, b].map(|own| {
        let line = format!("-c 900 -b 2700 --chunks 5 -ub 37 -t 5 -fa on -ctk q8_0 -kvu --swa-full {own}");
        Run::new(model.clone(), Side::parse(&line).unwrap().side, text.clone())
    });
    Case { a, b, relation: Relation::Given, expect: Expect::Identical }
}

fn odd_text() -> Text {
    "{42} É!\t".repeat(600).as_str().into()
}

#[test]
fn a_fault_with_thresholds_is_shrunk_to_them() {
    let start = case("-t 2", "-t 32 --no-repack", odd_text());
    let small = shrunk(start, STEADY, |case| {
        when(case.chunk_tokens() > 257 && case.b.side.knobs.threads() >= 8 && case.a.side.knobs.threads() < 8)
    });
    assert_eq!(small.a.side.to_string(), "-c 258 -b 258 --chunks 1 -t 1 -fa off");
    assert_eq!(small.b.side.to_string(), "-c 258 -b 258 --chunks 1 -t 8 -fa off");
    assert_eq!(small.a.text, plain_text(258));
    assert_eq!(small.recipe().map(|recipe| (recipe.family.as_str(), recipe.weights)), Some(("llama", WeightType::F32)));
}

#[test]
fn a_high_edge_is_closed_in_on_once() {
    let sizes = "-c 8000 -b 8000 --chunks 1";
    let mut passes_near_the_edge = 0;
    let small = shrunk(case(sizes, sizes, plain_text(9000)), STEADY, |case| {
        passes_near_the_edge += u32::from((4200..4750).contains(&case.chunk_tokens()) && case.a.text.len() < 5000);
        when(case.chunk_tokens() > 4750)
    });
    // The text is cut to the edge after the first round.
    assert_eq!((small.chunk_tokens(), passes_near_the_edge), (4751, 0));
}

#[test]
fn a_fault_on_one_token_keeps_that_token_alone() {
    let mut text = odd_text().to_vec();
    text[3 * 900 + 700] = b'@';
    let small = shrunk(case("", "", text.into()), STEADY, |case| {
        let batching = case.a.batching();
        let is_scored =
            |at: &usize| (batching.first_scored()..batching.chunk - 1).contains(&(*at as u32 % batching.chunk));
        (0..batching.tokens() as usize)
            .filter(is_scored)
            .find(|at| case.a.text[*at] == b'@')
            .map(|at| Hit { focus: Some(at) })
    });
    assert_eq!((small.chunk_tokens(), small.a.text.len(), small.a.text[1]), (3, 3, b'@'));
}

#[test]
fn ubatches_shrink_along_with_the_chunk() {
    let second_ubatch_is_scored = |run: &Run| run.batching().ubatch + 2 <= run.batching().chunk;
    let small = shrunk(case("-ub 512", "-ub 300", odd_text()), STEADY, |case| {
        when(second_ubatch_is_scored(&case.b) && case.a.batching().ubatch != case.b.batching().ubatch)
    });
    assert_eq!((small.chunk_tokens(), small.b.batching().ubatch), (3, 1));
}

#[test]
fn a_fault_that_shows_in_three_runs_of_ten_is_shrunk_all_the_same() {
    for seed in 0..10 {
        let mut random = Random::seed_from_u64(seed);
        let small = shrunk(case("", "", odd_text()), Rate { hits: 3, runs: 10 }, |case| {
            when(case.chunk_tokens() >= 40 && random.random_bool(0.3))
        });
        assert!((40..=44).contains(&small.a.batching().tokens()), "seed {seed}: {}", small.a.side);
    }
}

#[test]
fn a_step_that_makes_the_fault_much_rarer_is_undone() {
    let mut random = Random::seed_from_u64(1);
    let small = shrunk(case("", "", odd_text()), Rate { hits: 6, runs: 10 }, |case| {
        when(random.random_bool(if case.chunk_tokens() >= 100 { 0.6 } else { 0.01 }))
    });
    assert!((100..110).contains(&small.chunk_tokens()), "{}", small.a.side);
}

#[test]
fn padding_reaches_two_chunks_and_keeps_the_decoded_tokens() {
    let short = shrunk(case("", "", odd_text()), STEADY, |case| when(case.chunk_tokens() >= 10));
    let long = padded(&short, &mut |run| Ok(Some(run.text.iter().map(|byte| i32::from(*byte)).collect()))).unwrap();
    assert!(long.a.text.starts_with(&short.a.text) && (20..30).contains(&long.a.text.len()));
}

proptest! {
    #![proptest_config(crate::seeded_properties(48))]

    #[test]
    fn any_case_shrinks_to_the_known_minimum_and_keeps_its_fault(
        bytes in proptest::collection::vec(any::<u8>(), 0..100),
        share in 0.0..1.0f64,
    ) {
        let start = arbitrary_case(&mut arbitrary::Unstructured::new(&bytes));
        let least = ((f64::from(start.chunk_tokens()) * share) as u32).max(3);
        let needs_flash = start.b.side.knobs.is(Knob::FlashAttention, "on");
        let shows = |case: &Case| when(case.chunk_tokens() >= least && case.b.side.knobs.is(Knob::FlashAttention, "on") >= needs_flash);
        let small = shrunk(start.clone(), STEADY, shows);
        prop_assert!(shows(&small).is_some() && Size::of(&small) <= Size::of(&start));
        prop_assert_eq!(small.a.batching().tokens(), u64::from(least));
        prop_assert!(small.relation == start.relation || small.a == small.b);
    }
}

#[test]
fn a_huge_count_that_the_fault_needs_is_kept_and_the_search_for_it_ends() {
    let start = case("", "", odd_text()).with_knob(Knob::YarnOrigCtx, Some("4000000000"));
    let small = shrunk(start, STEADY, |case| {
        when(case.a.side.knobs.is(Knob::YarnOrigCtx, "4000000000") && case.a.side == case.b.side)
    });
    assert_eq!(small.a.side.knobs.count(Knob::YarnOrigCtx), Some(4_000_000_000));
}
