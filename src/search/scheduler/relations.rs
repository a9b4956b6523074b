//! The choice of a case's relation.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::{Guidance, Scheduler};
use crate::case::{Case, Relation};
use crate::generate::Length;
use crate::model::ModelFacts;
use crate::search::coverage::relation_feature;

/// The weight of a relation that a family has had, against one that it hasn't.
const TRIED_RELATION: f64 = 0.1;
/// That of one which the first round of families left out. Few models suit it, so it takes those that come.
const OVERDUE_RELATION: f64 = 8.0;
/// With a base, the share of cases that are run on both builds.
const AGAINST_BASE: f64 = 1.0 / 3.0;
/// Longer cases are too few to vary one thing at a time, so these shares of them go to the relations that vary many.
const BROAD_RELATIONS: [(Relation, f64); 2] = [(Relation::Slots, 0.25), (Relation::Plainest, 0.4)];
/// Logits say least on quantized weights, so the audit has this many times its weight there.
const QUANTIZED_AUDITS: f64 = 2.0;
/// Threads do little where a device does the work.
const THREADS_ON_DEVICE: f64 = 0.2;
/// A relation that a pasted command points at has this many times its weight.
const FAVOURED: f64 = 4.0;

impl Scheduler<'_> {
    pub(super) fn next_relation(&mut self, length: Length, facts: &ModelFacts, parent: Option<&Case>) -> Relation {
        let space = &self.search.space;
        let is_shared_with_base = space.has_base && !self.unknown_to_base.contains(&facts.architecture);
        let relations = &space.relations[..space.relations.len() - usize::from(space.has_base)];
        let broad = BROAD_RELATIONS.into_iter().filter(|(it, _)| length > Length::Tiny && relations.contains(it));
        let broad = Vec::from_iter(broad.map(|(it, share)| (it, share * self.promise(Some(it), &facts.architecture))));
        match parent
            .map(|parent| parent.relation)
            .filter(|relation| relations.contains(relation) && *relation != Relation::Server)
        {
            _ if is_shared_with_base && (length == Length::HugeText || self.random.random_bool(AGAINST_BASE)) => {
                Relation::Given
            }
            _ if length == Length::HugeText => relations[0],
            Some(relation) if self.random.random_ratio(2, 3) => relation,
            _ => {
                if let Some((relation, _)) = broad.into_iter().find(|(_, share)| self.random.random_bool(*share)) {
                    return relation;
                }
                let weights: Vec<f64> = relations.iter().map(|relation| self.appeal(*relation, facts)).collect();
                relations[self.pick(&weights)]
            }
        }
    }

    fn appeal(&self, relation: Relation, facts: &ModelFacts) -> f64 {
        // Among other relations, it has a stretch's share of the time.
        if relation == Relation::Server && !self.search.space.is_all_served() {
            return 0.0;
        }
        let is_tried = self.visits.contains_key(&relation_feature(relation, facts));
        let weight = match (self.uses(Guidance::Novelty), is_tried) {
            (true, false) => relation.spec().weight.powi(2),
            (true, true) => relation.spec().weight * TRIED_RELATION,
            (false, _) => relation.spec().weight,
        };
        let lean = match relation {
            Relation::Kernels if facts.coarsest_bits <= 8 => QUANTIZED_AUDITS,
            Relation::Threads if self.search.space.has_device() => THREADS_ON_DEVICE,
            _ => 1.0,
        };
        let favour = if self.search.space.favoured.contains(&relation) { FAVOURED } else { 1.0 };
        let is_overdue = self.uses(Guidance::Novelty) && !self.relations_had.contains(&relation);
        let favour = if is_overdue && !self.turns.is_first_round() { favour * OVERDUE_RELATION } else { favour };
        weight * lean * favour * self.promise(Some(relation), &facts.architecture)
    }

    fn pick(&mut self, weights: &[f64]) -> usize {
        let indexes: Vec<usize> = (0..weights.len()).collect();
        indexes.choose_weighted(&mut self.random, |index| weights[*index]).map_or(0, |index| *index)
    }
}
