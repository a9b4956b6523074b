//! Draws cases, and changes them into others. Nothing here runs llama.cpp.

mod bytes;
mod history;
mod knobs;
mod numbers;
mod relations;
mod slots;
mod space;
mod stretch;
mod text;

use rand::Rng;
use rand::seq::IndexedRandom;

#[cfg(any(test, feature = "fuzzing"))]
pub use bytes::arbitrary_case;
pub use numbers::Length;
pub use relations::add_texts;
pub use space::{Space, Testbed};
pub use stretch::{Stretch, racing_relations};
pub use text::{SEEDS, Texts};

use crate::case::{Case, Knobs, Model, Relation, Run, Text, rules};
use crate::model::ModelFacts;

/// One in this many of the draws that llama.cpp should refuse is kept, to see that it does.
const REFUSED_DRAWS: u32 = 2;

const AUDITS_A_ROUTE: u32 = 10;

/// The same seed gives the same numbers on every machine.
pub type Random = rand_chacha::ChaCha8Rng;

/// What a draw is made for.
#[derive(Clone, Copy)]
pub struct Constraints<'a> {
    pub models: &'a [Model; 2],
    pub facts: &'a ModelFacts,
    pub relation: Relation,
    pub length: Length,
    /// Knobs under which the model is loaded already, to be kept where a change would load it again.
    pub loaded: Option<&'a Knobs>,
    pub stretch: Option<Stretch>,
}

/// A fresh case without its texts, or `None` where this draw broke a rule or would show nothing.
pub fn draw(space: &Space, wanted: Constraints, random: &mut impl Rng) -> Option<Case> {
    let shaped = with_route(space, wanted, random);
    let mut knobs = knobs::draw(space, shaped, random);
    wanted.stretch.inspect(|stretch| stretch::apply(*stretch, space, shaped, &mut knobs, random));
    finish(space, shaped, wanted.relation, knobs, None, random)
}

/// A neighbour of `parent`, without its texts: a few knobs are drawn anew, and so is side B.
pub fn vary(space: &Space, wanted: Constraints, parent: &Case, random: &mut impl Rng) -> Option<Case> {
    let from = if random.random_bool(0.5) { &parent.a } else { &parent.b };
    let shaped = with_route(space, wanted, random);
    let knobs = knobs::vary(space, shaped, &from.side.knobs, random);
    finish(space, shaped, wanted.relation, knobs, Some(parent), random)
}

/// Half of the shorter cases on two builds are drawn as if for a route's relation, and both builds take that route. So
/// are some audits.
fn with_route<'a>(space: &Space, wanted: Constraints<'a>, random: &mut impl Rng) -> Constraints<'a> {
    let route = match wanted.relation {
        Relation::Given if space.is_all_served() => Some(Relation::Server),
        _ if wanted.length >= Length::Long || wanted.stretch.is_some() => None,
        Relation::Given if !space.routes.is_empty() && random.random_bool(0.5) => {
            space.routes.choose_weighted(random, |route| route.spec().weight.powi(2)).ok().copied()
        }
        Relation::Kernels if space.relations.contains(&Relation::Slots) && random.random_ratio(1, AUDITS_A_ROUTE) => {
            Some(Relation::Slots)
        }
        _ => None,
    };
    Constraints { relation: route.unwrap_or(wanted.relation), ..wanted }
}

fn finish(
    space: &Space,
    wanted: Constraints,
    relation: Relation,
    mut drawn: Knobs,
    parent: Option<&Case>,
    random: &mut impl Rng,
) -> Option<Case> {
    wanted.loaded.inspect(|loaded| knobs::keep_loading(loaded, &mut drawn));
    let [a, b] = [0, 1].map(|which| Run::new(wanted.models[which].clone(), space.side(which, &drawn), Text::default()));
    let mut case = Case { a, b, relation: wanted.relation, expect: space.expect };
    relations::derive(space, wanted, &mut case, parent, random)?;
    space.hold_side_a(&mut case);
    if relation != wanted.relation {
        (case.relation, case.a.route) = (relation, case.b.route.clone());
    }
    let aligned = rules::align(&mut case);
    case.expect = space.expectation(&case, wanted.facts);
    let most_tokens = if wanted.stretch == Some(Stretch::Far) { space.far_tokens } else { space.max_tokens };
    let is_valid = |run: &Run| rules::expected_refusal(run, wanted.facts).is_none();
    // Side A is what such a side B must agree with, if llama.cpp takes it.
    let tries_refusal = space.testbed.tracing && case.recipe().is_some() && random.random_ratio(1, REFUSED_DRAWS);
    let fits =
        case.a.batching().tokens() <= most_tokens.into() && is_valid(&case.a) && (is_valid(&case.b) || tries_refusal);
    (aligned && fits && space.allows(&case, wanted.facts)).then_some(case)
}

/// Such a model mostly runs on one thread, and jobs fill the cores instead.
pub fn is_small(model: &ModelFacts) -> bool {
    model.bytes < 1 << 30
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rand::SeedableRng;

    use super::*;
    use crate::case::{Expect, Knob, Side};
    use crate::model::{Recipe, WeightType};

    fn drawn(space: &Space, relation: Relation, family: &str) -> Vec<Case> {
        let recipe = Recipe::new(family, WeightType::Q4_0, 0).unwrap();
        let (facts, model) = (recipe.facts(), Model::Generated(recipe));
        let (models, mut random) = ([model.clone(), model], Random::seed_from_u64(1));
        let wanted =
            |length| Constraints { models: &models, facts: &facts, relation, length, loaded: None, stretch: None };
        Length::ALL
            .map(wanted)
            .iter()
            .cycle()
            .take(400)
            .filter_map(|wanted| draw(space, *wanted, &mut random))
            .collect()
    }

    fn given(a: &str, b: &str) -> Space {
        let sides = [a, b].map(|line| Side::parse(line).unwrap().side);
        Space::new(sides, Some(Expect::Identical), &Testbed::everything(), 8192, None)
    }

    #[test]
    fn every_relation_can_be_drawn() {
        let space = Space::new(Default::default(), None, &Testbed::everything(), 8192, None);
        assert_eq!(space.relations, Relation::derived());
        for relation in Relation::derived() {
            assert!(drawn(&space, *relation, "gpt-oss").len() > 10, "{relation}");
        }
    }

    #[test]
    fn a_pinned_knob_keeps_its_value_and_the_silent_side_gets_the_default() {
        let cases = drawn(&given("-t 3 -ub 2", "-t 5 -fa on"), Relation::Given, "llama");
        assert!(cases.len() > 100);
        for case in cases {
            let [a, b] = [&case.a.side.knobs, &case.b.side.knobs];
            assert_eq!((a.batch_threads(), b.batch_threads()), (3, 5));
            assert_eq!(a.differences(b), [Knob::Ubatch, Knob::Threads, Knob::FlashAttention]);
            assert!(b.is(Knob::Ubatch, "512") && a.is(Knob::FlashAttention, "auto"));
        }
    }

    #[test]
    fn a_released_pin_varies_on_side_b_alone() {
        use Relation::*;
        let side = Side::parse("GGML_CPU_DISABLE_FUSION=1 -t 8 -ub 4 -fa on -ctk q8_0 --no-repack").unwrap().side;
        let mut space = Space::new([side.clone(), side.clone()], None, &Testbed::everything(), 8192, None);
        space.release(|_| true);
        for relation in [Threads, Ubatch, FlashAttention, CacheType, Repack, Plainest, Redo] {
            let cases = drawn(&space, relation, "llama");
            let keeps_pins = |run: &Run| side.knobs.iter().all(|(knob, pin)| run.side.knobs.is(knob, pin));
            assert!(cases.len() > 10 && cases.iter().all(|case| keeps_pins(&case.a)), "{relation}");
            assert_eq!(cases.iter().all(|case| keeps_pins(&case.b)), relation == Redo, "{relation}");
        }
    }

    #[test]
    fn a_case_that_would_clamp_the_difference_away_is_redrawn() {
        let cases = drawn(&given("-ub 64", "-ub 128"), Relation::Given, "llama");
        assert!(!cases.is_empty() && cases.iter().all(|case| case.a.batching().largest_call() > 64));
    }

    #[test]
    fn a_loaded_model_is_not_loaded_again_for_a_drawn_knob() {
        let recipe = Recipe::new("llama", WeightType::Q4_0, 0).unwrap();
        let (facts, model) = (recipe.facts(), Model::Generated(recipe));
        let (models, loaded) = ([model.clone(), model], Knobs::default().with(Knob::NoRepack, "on"));
        let wanted = Constraints {
            models: &models,
            facts: &facts,
            relation: Relation::Given,
            length: Length::Tiny,
            loaded: Some(&loaded),
            stretch: None,
        };
        let (space, mut random) = (given("-t 1", "-t 2"), Random::seed_from_u64(1));
        let cases: Vec<Case> = (0..300).filter_map(|_| draw(&space, wanted, &mut random)).collect();
        assert!(cases.len() > 100);
        assert!(
            cases
                .iter()
                .all(|case| case.a.side.knobs.is(Knob::NoRepack, "on") && !case.a.side.knobs.is_set(Knob::NoMmap))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded_properties(600))]

        #[test]
        fn any_bytes_give_a_valid_case(bytes in proptest::collection::vec(any::<u8>(), 0..200)) {
            let case = arbitrary_case(&mut arbitrary::Unstructured::new(&bytes));
            let recipe = case.recipe().unwrap();
            prop_assert!(recipe.validate().is_ok());
            prop_assert!(rules::align(&mut case.clone()));
            for run in case.runs() {
                prop_assert_eq!(rules::impossibility(run, &recipe.facts(), 256), None);
                prop_assert!(run.batching().tokens() <= 8192);
                prop_assert!(std::str::from_utf8(&run.text).is_ok());
                prop_assert_eq!(&Side::parse(&run.side.to_string()).unwrap().side, &run.side);
            }
        }
    }
}
