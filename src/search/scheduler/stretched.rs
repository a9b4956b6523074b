//! Draws a case for a stretch, within the time and memory that it may take.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::Scheduler;
use crate::case::{Case, Relation, cost};
use crate::error::Result;
use crate::generate::{self, Constraints, Length, Stretch};
use crate::search::candidate::{Candidate, twice};
use crate::search::models::Purpose;
use crate::target::Models;

const ATTEMPTS: u32 = 48;
const ATTEMPTS_A_MODEL: u32 = 4;
/// The share of large cases that are audited. Size chooses kernels, and the rest of llama.cpp is the same on a small model.
const LARGE_AUDITS: f64 = 0.8;
/// The most that a large case may cost is halved up to this many times.
const HALVINGS: u32 = 4;

impl Scheduler<'_> {
    /// With its estimate, which is at most `most_seconds`.
    pub(super) fn stretched(
        &mut self,
        models: &Models,
        stretch: Stretch,
        most_seconds: f64,
    ) -> Result<Option<(Candidate, f64)>> {
        let (space, offers) = (&self.search.space, |relation| self.search.space.relations.contains(&relation));
        // Each cost gets like time, so a case of half the cost comes twice as often. A device's usual cases are the cheaper ones.
        let halvings = if stretch == Stretch::Large && !space.has_device() {
            self.random.random_range(1..2u32 << HALVINGS).ilog2()
        } else {
            0
        };
        // Chosen once, or the cheaper kind would nearly always win.
        let is_audit = stretch == Stretch::Large && offers(Relation::Kernels) && self.random.random_bool(LARGE_AUDITS);
        let mut pair = None;
        for attempt in 0..ATTEMPTS {
            // On a slow machine or in a short run, no model of real proportions may be that cheap.
            let most_seconds = most_seconds / f64::from(1 << halvings.saturating_sub(attempt / ATTEMPTS_A_MODEL / 2));
            let (purpose, length) = match stretch {
                Stretch::Large => (Purpose::RealProportions(self.budget.parameters_for(most_seconds)), Length::Medium),
                Stretch::Threads => (Purpose::ManyThreads, Length::Tiny),
                Stretch::Server if self.random.random_ratio(3, 4) => (Purpose::LongCase, Length::Short),
                Stretch::Server => (Purpose::LongCase, Length::Medium),
                Stretch::Far => (Purpose::LongCase, Length::Long),
                Stretch::Races => (Purpose::LongCase, Length::Tiny),
            };
            // Costly knobs are no reason to pass a model over.
            if attempt % ATTEMPTS_A_MODEL == 0 {
                let drawn = || self.turns.next(None, purpose, &mut self.random).map(twice);
                pair = self.search.models.clone().or_else(drawn);
            }
            let Some(pair) = &pair else { continue };
            let facts = models.facts(&pair[0])?;
            let relation = match stretch {
                Stretch::Threads if offers(Relation::Threads) => Relation::Threads,
                Stretch::Server => Relation::Server,
                Stretch::Races => {
                    *generate::racing_relations(space).choose(&mut self.random).unwrap_or(&Relation::Repeat)
                }
                _ if is_audit => Relation::Kernels,
                _ => self.next_relation(length, &facts, None),
            };
            let wanted =
                Constraints { models: pair, facts: &facts, relation, length, loaded: None, stretch: Some(stretch) };
            let is_in_reach = |case: &Case| self.search.reach.as_ref().is_none_or(|reach| reach.has_case(case, &facts));
            let Some(case) = generate::draw(space, wanted, &mut self.random).filter(is_in_reach) else { continue };
            let has_room = case.runs().all(|run| cost::bytes(run, &facts) <= self.search.run_bytes);
            let length = Length::of_chunk(case.chunk_tokens());
            let candidate = Candidate { stretch: Some(stretch), ..Candidate::new(case, &facts, length) };
            let estimate = self.budget.estimate(&candidate);
            if has_room && estimate <= most_seconds && self.is_warm_enough(&candidate) {
                return Ok(Some((candidate, estimate)));
            }
        }
        Ok(None)
    }
}
