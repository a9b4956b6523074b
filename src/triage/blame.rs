//! Where two builds differ, the wrong one is the one that also disagrees with itself, or with exact arithmetic.

use std::sync::Arc;

use super::{Hit, Triage};
use crate::case::{Case, Expect, Knob, Pattern, Relation, Run, rules};
use crate::compare::Mode;
use crate::error::Result;
use crate::explain;
use crate::result::{Evidence, Failure, Finding, Verdict};
use crate::target::Build;

/// The chance of missing that a build's fault comes and goes.
const RISK: f64 = 0.01;
/// Token by token, a longer run would take too long.
const MAX_STEPWISE_TOKENS: u64 = 600;

impl Triage<'_> {
    /// Turns a hit between two builds into one on the build that is at fault, where that can be told.
    pub(super) fn blame(&mut self, hit: Hit) -> Result<Hit> {
        if let Some(audited) = self.audited_alone(&hit)? {
            return Ok(audited);
        }
        let Hit { case, comparison, builds, .. } = &hit;
        // Side A has failed by itself, and a clean refusal of side B must not excuse that.
        let fails_alone = comparison.a.failure.is_some() && rules::broken_rule(&Case::repeating(&case.a)).is_none();
        if fails_alone && case.relation != Relation::Given && rules::broken_rule(case).is_some() {
            return Ok(Hit { case: Case::repeating(&case.a), ..hit });
        }
        if let Some(mended) = self.within_the_rules(&hit)? {
            return self.blame(mended);
        }
        let is_against_base = self.shared.options.base.is_some() && !self.harness.is_on(&self.shared.builds);
        let is_lacking = comparison.a.failure.as_ref().is_some_and(Failure::is_lack_of_support);
        if case.relation != Relation::Given || !(comparison.shared || is_against_base) || is_lacking {
            return Ok(hit);
        }
        if comparison.a.is_faulty() || comparison.b.is_faulty() {
            let side = usize::from(!comparison.a.is_faulty());
            // Only the other build proves that such a model is sound, so it stays in the case.
            let is_learned = case.recipe().is_some_and(|recipe| recipe.blueprint.is_some());
            if is_learned && !comparison.shared && self.harness.fails_on_plain_text(case, comparison)? {
                return Ok(if side == 0 { hit } else { with_sides_swapped(hit) });
            }
            let mut alone = comparison.clone();
            let result = [&comparison.a, &comparison.b][side];
            (alone.a, alone.b, alone.shared) = (result.clone(), result.clone(), true);
            alone.verdict = result.failure.as_ref().map_or(Verdict::NonFinite, Verdict::of_failure);
            let (case, history) = (Case::repeating([&case.a, &case.b][side]), hit.histories[side].clone());
            return Ok(Hit {
                case,
                comparison: alone,
                builds: twice(&builds[side]),
                histories: [history.clone(), history],
            });
        }
        if let Some(own) = self.disagreement(&hit, 1)? {
            return Ok(own);
        }
        self.switch_to(builds)?;
        let rate = self.harness.confirm(case, Some(comparison))?.rate;
        let own = if rate.is_flaky() { self.disagreement(&hit, rate.repeats(RISK))? } else { None };
        Ok(own.unwrap_or(hit))
    }

    /// Wrong logits that stay once the caches' types break no rule are not the missing refusal's fault.
    fn within_the_rules(&mut self, hit: &Hit) -> Result<Option<Hit>> {
        let case = hit.case.with_knob(Knob::CacheK, None).with_knob(Knob::CacheV, None);
        if hit.comparison.verdict != Verdict::Wrong
            || rules::broken_rule(&hit.case).is_none()
            || rules::broken_rule(&case).is_some()
        {
            return Ok(None);
        }
        let comparison = self.harness.compare(&case, Mode::FreshContext)?;
        Ok((comparison.verdict == Verdict::Wrong).then(|| Hit { case, comparison, ..hit.clone() }))
    }

    /// A wrong node needs no second side, whose difference a smaller case would lose in the noise.
    fn audited_alone(&mut self, hit: &Hit) -> Result<Option<Hit>> {
        // A trace would blame the node that turns an infinity into NaN, and the audit names the one that made it.
        let overflows =
            hit.comparison.verdict == Verdict::NonFinite && hit.comparison.shared && hit.case.recipe().is_some();
        if hit.case.relation == Relation::Kernels || (hit.comparison.wrong_node().is_none() && !overflows) {
            return Ok(None);
        }
        let side = usize::from(hit.comparison.a.wrong_node().is_none() && !overflows);
        let (case, builds) = (Case::auditing([&hit.case.a, &hit.case.b][side]), twice(&hit.builds[side]));
        self.switch_to(&builds)?;
        let comparison = self.harness.compare(&case, Mode::FreshContext)?;
        self.switch_to(&hit.builds)?;
        let shows = if overflows {
            comparison.wrong_node().is_some() && comparison.verdict == Verdict::NonFinite
        } else {
            comparison.matches(&hit.comparison)
        };
        Ok(shows.then(|| Hit { case, comparison, builds, histories: Default::default() }))
    }

    /// Noise may have hidden which build is wrong in the first case, where it doesn't in the smallest.
    pub(super) fn blame_smallest(&mut self, finding: &Finding) -> Result<Option<Hit>> {
        let Evidence { case, comparison, .. } = finding.own_evidence().clone();
        if self.base.is_none() || !finding.two_builds || comparison.verdict != Verdict::Wrong {
            return Ok(None);
        }
        let hit = Hit { case, comparison, builds: self.harness.builds().clone(), histories: Default::default() };
        let own = self.disagreement(&hit, 1)?;
        self.switch_to(&hit.builds).map(|()| own)
    }

    /// Side A's build is asked first, since it answers for a fault that both have.
    fn disagreement(&mut self, hit: &Hit, runs: u32) -> Result<Option<Hit>> {
        for (run, build) in [&hit.case.a, &hit.case.b].into_iter().zip(&hit.builds) {
            let builds = twice(build);
            self.switch_to(&builds)?;
            for case in self_checks(run).iter().flat_map(|case| std::iter::repeat_n(case, runs as usize)) {
                let comparison = self.harness.compare(case, Mode::FreshContext)?;
                if comparison.verdict.is_bad_logits() && !comparison.shared {
                    let own = Hit { case: case.clone(), comparison, builds, histories: Default::default() };
                    return Ok(self.audited_alone(&own)?.or(Some(own)));
                }
            }
        }
        Ok(None)
    }
}

fn with_sides_swapped(mut hit: Hit) -> Hit {
    std::mem::swap(&mut hit.case.a, &mut hit.case.b);
    std::mem::swap(&mut hit.comparison.a, &mut hit.comparison.b);
    hit.builds.reverse();
    hit.histories.reverse();
    hit
}

fn twice(build: &Arc<Build>) -> [Arc<Build>; 2] {
    [build.clone(), build.clone()]
}

/// The run against itself, against its route's reference, against the plainest ways to run its text, and under the
/// audit. That comes last, since the stock tool can show the others.
fn self_checks(run: &Run) -> Vec<Case> {
    let against = |a, b: &Run, relation| Case { a, b: b.clone(), relation, expect: Expect::Close };
    let mut checks = vec![Case::repeating(run)];
    let relation = Pattern::from(run.route.clone()).relation();
    checks.extend(
        relation
            .map(|relation| against(Run { route: run.route.reference(run.batching()), ..run.clone() }, run, relation)),
    );
    let batching = run.batching();
    let ubatches = [Some(batching.chunk), (batching.tokens() <= MAX_STEPWISE_TOKENS).then_some(1)];
    checks.extend(
        ubatches.into_iter().flatten().map(|ubatch| against(explain::reference(run, ubatch), run, Relation::Given)),
    );
    checks.push(Case::auditing(run));
    checks
}
