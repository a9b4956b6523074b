//! When a job breaks off its search to learn another architecture.

use std::time::Duration;

use super::Search;
use super::catalog::{Surveyed, Surveyor};
use crate::error::Result;
use crate::model::{Family, Recipe};
use crate::sys::Clock;
use crate::triage::{Event, Events};

/// Comparisons before the first lesson, which the hand-written families' first round takes.
const FIRST_CASES: u32 = 120;
/// More than a newcomer's model takes, which is in F32, so that other types have their turns meanwhile.
const CASES_BETWEEN: u32 = 12;
/// Learning gets at most one share of this many of a job's time. With a base, it tells what the change touched.
const SHARES: u32 = 4;
const SHARES_WITH_BASE: u32 = 3;
/// The same once it has come to the models that are each held against the base, which are comparisons themselves.
const SHARES_OF_SWEEP: u32 = 2;
/// From one of those to the next, where no clock may be read.
const CASES_A_SWEPT_MODEL: u32 = 3;

pub struct Learning<'a> {
    search: &'a Search,
    /// `None` once there is nothing left to learn, which ends its workers.
    surveyor: Option<Surveyor<'a>>,
    cases_to_wait: u32,
    spent: Duration,
    /// `None` until the sweep has begun.
    to_sweep: Option<Vec<Recipe>>,
}

impl<'a> Learning<'a> {
    pub fn new(search: &'a Search) -> Learning<'a> {
        let cases_to_wait = if search.space.has_base { 1 } else { FIRST_CASES.div_ceil(search.jobs) };
        let surveyor = search.catalog.as_ref().map(|catalog| catalog.surveyor());
        Learning { search, surveyor, cases_to_wait, spent: Duration::ZERO, to_sweep: None }
    }

    pub fn note_comparison(&mut self) {
        self.cases_to_wait = self.cases_to_wait.saturating_sub(1);
    }

    /// With `--runs` it doesn't look at the clock, so that a seed gives the same cases with a cold cache and a warm one.
    pub fn is_due(&self, elapsed: Duration) -> bool {
        let shares = match self.to_sweep {
            Some(_) => SHARES_OF_SWEEP,
            None if self.search.space.has_base => SHARES_WITH_BASE,
            None => SHARES,
        };
        self.surveyor.is_some()
            && self.cases_to_wait == 0
            && (self.search.runs.is_some() || self.spent * shares <= elapsed)
    }

    pub fn next_swept(&mut self) -> Option<Recipe> {
        let recipe = self.to_sweep.as_mut()?.pop()?;
        self.cases_to_wait = if self.search.runs.is_some() { CASES_A_SWEPT_MODEL } else { 0 };
        Some(recipe)
    }

    /// For a swept model's case.
    pub fn charge(&mut self, time: Duration) {
        self.spent += time;
    }

    /// The family that came of it, if a new one did.
    pub fn follow_lead(&mut self, clock: &Clock, events: &Events) -> Result<Option<Family>> {
        let start = clock.now();
        let surveyed = self.surveyor.as_mut().map(Surveyor::follow_lead).transpose()?.flatten();
        self.spent += clock.since(start);
        events.tell(Event::Learned(clock.since(start)));
        match surveyed {
            None => self.surveyor = None,
            Some(Surveyed::Written) => {}
            Some(Surveyed::Swept(_)) if self.search.is_aimed() || self.search.space.is_all_served() => {
                self.surveyor = None
            }
            Some(Surveyed::Swept(recipes)) => self.to_sweep = Some(recipes),
            Some(Surveyed::LeftOut(architecture, cause)) => events.tell(Event::LeftOut { architecture, cause }),
            Some(Surveyed::Learned(family)) if self.search.aim.examples(&family).is_empty() => {}
            Some(Surveyed::Learned(family)) => {
                self.cases_to_wait = CASES_BETWEEN;
                events.tell(Event::OnOffer(family.name().to_owned()));
                return Ok(Some(family));
            }
        }
        Ok(None)
    }
}
