//! Faults that only an audit shows, or pins on one side.

use super::Campaign;
use crate::case::{Model, Relation};
use crate::model::{Aim, Dimension, Recipe, WeightType};
use crate::result::{Status, Verdict};
use crate::target::fake::{Fault, Request};

fn recipe<'a>(request: &'a Request) -> &'a Recipe {
    let Model::Generated(recipe) = &request.run.model else { unreachable!() };
    recipe
}

/// The same in every configuration, so no two sides differ by it.
fn in_products_of(weights: WeightType) -> impl Fn(&Request) -> Option<Fault> + Copy {
    move |request| (recipe(request).weights == weights).then_some(Fault::Kernel("MUL_MAT", 0.01))
}

fn with_runs(mut campaign: Campaign, runs: u64) -> Campaign {
    campaign.search.runs = Some(runs);
    campaign
}

#[test]
fn a_kernel_that_is_wrong_alike_on_both_sides_is_found_once_and_named_with_its_type() {
    let ended = with_runs(Campaign::new(in_products_of(WeightType::Q5_0)), 1500).run();
    let finding = ended.only_finding();
    assert!(finding.title().starts_with("MUL_MAT gives wrong values") && finding.title().ends_with("q5_0"));
    assert_eq!((finding.minimal.case.relation, finding.fully_shrunk), (Relation::Kernels, true));
}

#[test]
fn a_fault_that_many_types_share_is_one_finding_and_faults_of_two_types_are_two() {
    let saved = |is_faulty: fn(WeightType) -> bool| {
        let script =
            move |request: &Request| is_faulty(recipe(request).weights).then_some(Fault::Kernel("MUL_MAT", 0.01));
        let campaign = Campaign::new(script).varying(&[Relation::Kernels]);
        (campaign.run().listed().len(), campaign.saved())
    };
    assert_eq!(saved(|_| true), (1, 1));
    assert_eq!(saved(|weights| weights.tensor_type().block == 256), (1, 1));
    assert_eq!(saved(|weights| [WeightType::Q4_1, WeightType::Q5_0].contains(&weights)), (2, 2));
}

#[test]
fn a_base_excuses_a_wrong_kernel_only_by_the_same_one() {
    let statuses = |on_base: Fault| {
        let campaign = Campaign::new(|_| Some(Fault::Kernel("MUL_MAT", 0.01))).varying(&[Relation::Kernels]);
        let totals = campaign.against_base(move |_| Some(on_base.clone())).run().totals;
        [Status::New, Status::Known].map(|status| totals.count(status))
    };
    assert_eq!(statuses(Fault::Kernel("MUL_MAT", 0.01)), [0, 1]);
    assert_eq!(statuses(Fault::Kernel("SOFT_MAX", 0.01))[0], 1);
}

#[test]
fn mending_one_kernel_does_not_make_the_next_wrong_one_new() {
    let campaign = Campaign::new(|_| Some(Fault::Kernel("SOFT_MAX", 0.01))).varying(&[Relation::Kernels]);
    let totals = campaign.against_base(|_| Some(Fault::Kernel("MUL_MAT,SOFT_MAX", 0.01))).run().totals;
    assert_eq!([Status::New, Status::Known].map(|status| totals.count(status)), [0, 1]);
}

fn aimed_at_q4_0(mut campaign: Campaign) -> Campaign {
    campaign.search.aim.types = vec![WeightType::Q4_0];
    campaign
}

#[test]
fn a_difference_near_the_limit_is_audited_before_it_is_called_rounding() {
    let in_small_ubatches = |request: &Request| {
        let is_faulty = recipe(request).weights == WeightType::Q4_0 && request.run.batching().ubatch == 1;
        is_faulty.then_some(Fault::Kernel("MUL_MAT", 0.7))
    };
    let ended = aimed_at_q4_0(Campaign::new(in_small_ubatches).varying(&[Relation::Ubatch])).run();
    let case = &ended.only_finding().minimal.case;
    assert_eq!((case.relation, case.b.batching().ubatch), (Relation::Kernels, 1));
}

#[test]
fn a_second_opinion_that_faults_both_sides_alike_gives_a_finding() {
    let script = |request: &Request| {
        let error = if request.run.batching().ubatch == 1 { 0.7 } else { 0.01 };
        (recipe(request).weights == WeightType::Q4_0).then_some(Fault::Kernel("MUL_MAT", error))
    };
    let ended = aimed_at_q4_0(Campaign::new(script).varying(&[Relation::Ubatch])).run();
    assert_eq!(ended.only_finding().minimal.case.relation, Relation::Kernels);
}

#[test]
fn a_difference_far_under_the_limit_is_audited_if_its_like_are_far_quieter() {
    let script = |request: &Request| match request.run.batching().ubatch {
        7 if recipe(request).weights == WeightType::Q4_0 => Some(Fault::Kernel("MUL_MAT", 0.02)),
        ubatch => (ubatch % 2 == 0).then_some(Fault::Rounding),
    };
    let ended = with_runs(aimed_at_q4_0(Campaign::new(script).varying(&[Relation::Ubatch])), 600).run();
    assert!(ended.verdicts.iter().all(|(verdict, excess)| *verdict != Verdict::Rounding || *excess < 0.01));
    assert_eq!(ended.only_finding().minimal.case.b.batching().ubatch, 7);
}

#[test]
fn an_aimed_search_runs_only_the_types_and_dimensions_that_it_was_given() {
    let strays = |request: &Request| {
        let recipe = recipe(request);
        let is_aimed_at = [WeightType::Q8_0, WeightType::F16].contains(&recipe.weights);
        (!is_aimed_at || recipe.get(Dimension::Width) != 96).then_some(Fault::Wrong("MUL_MAT"))
    };
    let mut campaign = Campaign::new(strays).against_base(|_| None);
    assert_eq!(campaign.run().totals.count(Status::New), 1);
    campaign = Campaign::new(strays).against_base(|_| None);
    campaign.search.aim = Aim {
        are_types_named: true,
        types: vec![WeightType::Q8_0, WeightType::F16],
        shape: [(Dimension::Width, 96)].into(),
    };
    let totals = campaign.run().totals;
    assert!(totals.findings.is_empty() && totals.weights.len() == 2, "{:?}", totals.weights);
}
