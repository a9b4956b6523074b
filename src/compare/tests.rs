//! Which runs a comparison makes, on a fake target whose clock moves only when one is made.

use std::time::Duration;

use super::{Harness, Mode};
use crate::case::{Case, Expect, Knob, Model, Relation, Run, Side};
use crate::model::{Dimension, Recipe, WeightType};
use crate::result::{Comparison, Condition, Verdict, conditions};
use crate::target::Setup;
use crate::target::fake::{Fake, Fault};

/// A harness on which `-ub 1` has this fault.
fn harness(folder: &tempfile::TempDir, fault: Fault) -> Harness {
    let build = Fake::build("fake", &Setup::for_test(folder.path()), move |request| {
        request.run.side.knobs.is(Knob::Ubatch, "1").then(|| fault.clone())
    });
    Harness::new([build.clone(), build])
}

/// One chunk of 8 tokens, whole against token by token.
fn case(weights: WeightType, text: &str) -> Case {
    let mut a = Run::new(Model::Generated(Recipe::new("llama", weights, 0).unwrap()), Side::default(), text.into());
    a.side.knobs = a.side.knobs.with(Knob::Chunk, 8).with(Knob::Batch, 8).with(Knob::Chunks, 1);
    let mut b = a.clone();
    b.side.knobs.set(Knob::Ubatch, 1);
    Case { a, b, relation: Relation::Ubatch, expect: Expect::Close }
}

fn timed(harness: &mut Harness, compare: impl FnOnce(&mut Harness) -> Comparison) -> (Comparison, Duration) {
    let before = harness.decode_time();
    (compare(harness), harness.decode_time() - before)
}

#[test]
fn a_steady_fault_is_run_again_only_where_a_decoded_token_has_changed() {
    let folder = tempfile::tempdir().unwrap();
    let mut harness = harness(&folder, Fault::Wrong("MUL_MAT"));
    let mut steady =
        |text| timed(&mut harness, |it| it.compare_steady(&case(WeightType::F32, text), Mode::FreshContext).unwrap());
    let (first, _) = steady("12345678 and a tail");
    let (cut, time) = steady("12345678");
    assert_eq!((cut.verdict, &cut.difference, time), (Verdict::Wrong, &first.difference, Duration::ZERO));
    assert_eq!((first.a.summary.tokens, cut.a.summary.tokens), (19, 8));
    assert!(steady("1234567x").1 > Duration::ZERO);
}

#[test]
fn a_confirmation_makes_every_run_of_the_sides_anew() {
    let folder = tempfile::tempdir().unwrap();
    let (mut harness, case) = (harness(&folder, Fault::Wrong("MUL_MAT")), case(WeightType::F32, "12345678"));
    let (_, once) = timed(&mut harness, |it| it.compare_steady(&case, Mode::FreshContext).unwrap());
    let (_, confirming) = timed(&mut harness, |it| it.confirm(&case, None).unwrap().hit.unwrap());
    assert!(once > Duration::ZERO && confirming >= 5 * once, "{once:?}, {confirming:?}");
}

#[test]
fn a_difference_too_faint_for_the_caller_gets_no_second_opinion() {
    let folder = tempfile::tempdir().unwrap();
    let (mut harness, case) = (harness(&folder, Fault::Faint), case(WeightType::Q8_0, "12345678"));
    let mut is_audited = |mode| harness.compare(&case, mode).unwrap().b.audit.is_some();
    assert_eq!([Mode::FreshContext, Mode::AtLeast(2.0)].map(&mut is_audited), [true, false]);
}

#[test]
fn a_model_that_grows_too_large_in_f32_is_not_compared_and_is_no_control() {
    let folder = tempfile::tempdir().unwrap();
    let mut recipe = Recipe::new("llama", WeightType::Q4_0, 0).unwrap();
    recipe.shape.extend([(Dimension::Width, 4096), (Dimension::FeedForward, 4096)]);
    recipe.validate().unwrap();
    let on = |recipe| case(WeightType::F32, "12345678").with_model(&Model::Generated(recipe));
    let (large, too_large) = (on(recipe.clone()), on(recipe.with_weights(WeightType::F32)));
    let comparison = harness(&folder, Fault::Faint).compare(&too_large, Mode::FreshContext).unwrap();
    assert!(comparison.verdict == Verdict::Skipped && comparison.remark.unwrap().contains("the limit is"));
    let weights = conditions(&large, &large).into_iter().find(|it| matches!(it, Condition::Weights(_))).unwrap();
    assert!(weights.removed_from(&large).is_none());
}
