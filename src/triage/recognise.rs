//! Whether a hit is of a bug that has a finding already. A few runs put that to the test, and spare a shrink.

use std::collections::BTreeSet;
use std::time::Duration;

use super::bugs::Bug;
use super::{Hit, Triage};
use crate::case::{Case, Expect, Model, Relation, rules};
use crate::compare::Mode;
use crate::error::Result;
use crate::model::WeightType;
use crate::result::{
    Condition, Evidence, FailureSite, Finding, Likeness, Match, Rate, Role, Signature, Site, Status, Verdict,
    conditions,
};
use crate::{explain, shrink};

/// A hit whose trace takes longer than this is sorted without one.
const SORTING_TIME: Duration = Duration::from_secs(3);
/// Two types may each have a bug of their own. A case that fails in this many points to code that they share.
const TYPES_OF_SHARED_CODE: usize = 3;

/// What can be told of a hit before it is confirmed.
pub struct Suspect {
    pub finding: Finding,
    pub signature: Signature,
    /// All that its case has, and that its fault may therefore need.
    conditions: BTreeSet<Condition>,
}

impl Suspect {
    fn case(&self) -> &Case {
        &self.finding.minimal.case
    }

    pub fn alias(&self) -> (Relation, Signature) {
        (self.case().relation, self.signature.clone())
    }
}

fn family(trigger: &BTreeSet<Condition>) -> Option<&String> {
    trigger.iter().find_map(|condition| if let Condition::Family(name) = condition { Some(name) } else { None })
}

impl Triage<'_> {
    pub(super) fn suspect(&mut self, Hit { case, comparison, .. }: &Hit) -> Result<Suspect> {
        let evidence = Evidence { case: case.clone(), comparison: comparison.clone(), rate: Rate { hits: 1, runs: 1 } };
        let mut finding = self.harness.finding(evidence);
        if finding.signature().site == Site::Verdict(Verdict::Wrong) {
            let deadline = self.harness.clock().after(SORTING_TIME);
            finding.explanation.trace = deadline.enforce(|| explain::trace(&mut self.harness, case))?.flatten();
        }
        let signature = finding.signature();
        Ok(Suspect { conditions: &conditions(case, case) | &signature.trigger, finding, signature })
    }

    /// Such a hit is that bug's whatever its route, which would cost a worker for each step that it lost. A base may have
    /// other bugs on that route.
    pub(super) fn fails_in_known_place(&mut self, hit: &Hit) -> Result<bool> {
        if hit.comparison.failure().is_none() || self.base.is_some() {
            return Ok(false);
        }
        let Suspect { finding, signature, .. } = self.suspect(hit)?;
        let is_it =
            |bug: &Bug| bug.is_on(&finding.builds) && bug.signature.site.likeness(&signature.site) == Likeness::Same;
        Ok(self.shared.bugs().all().iter().any(is_it))
    }

    pub(super) fn recognise(&mut self, suspect: &Suspect, among: impl Fn(&Bug) -> bool) -> Result<Option<Bug>> {
        let mut bugs = self.shared.bugs().all();
        bugs.retain(|bug| among(bug) && bug.is_on(&suspect.finding.builds));
        bugs.sort_by_key(|bug| std::cmp::Reverse(bug.signature.site.likeness(&suspect.signature.site)));
        for bug in bugs {
            let retyped = self.in_type_of(&bug, suspect)?;
            if self.accounts_for(&bug, retyped.as_ref().unwrap_or(suspect))? {
                return Ok(Some(bug));
            }
        }
        Ok(None)
    }

    /// The hit on the bug's type of weights, where its wrong node is no matter of one type's kernel.
    fn in_type_of(&mut self, bug: &Bug, suspect: &Suspect) -> Result<Option<Suspect>> {
        let (known, hit) = (&bug.signature.site, &suspect.signature.site);
        let is_other_type = known.is_same_operation(hit) && known.likeness(hit) == Likeness::Different;
        let node = suspect.finding.minimal.comparison.wrong_node().filter(|_| is_other_type);
        let (Some(node), Some(recipe), Some(of_bug)) =
            (node, suspect.case().recipe(), bug.finding.minimal.case.recipe())
        else {
            return Ok(None);
        };
        let (mut types, mut retyped) = (BTreeSet::from([node.element_type.clone()]), None);
        let recipes = [&of_bug.weights].into_iter().chain(WeightType::ALL).map(|weights| recipe.with_weights(*weights));
        for recipe in recipes.filter(|recipe| recipe.validate().is_ok()) {
            let case = shrink::on_model(suspect.case(), &Model::Generated(recipe));
            let comparison = self.harness.compare(&case, Mode::ReuseContext)?;
            let shown = comparison.wrong_node().filter(|shown| shown.op == node.op);
            let is_in_new_type = shown.is_some_and(|shown| types.insert(shown.element_type.clone()));
            if retyped.is_none() {
                if !is_in_new_type {
                    break;
                }
                let builds = self.harness.builds().clone();
                retyped = Some(self.suspect(&Hit { case, comparison, builds, histories: Default::default() })?);
            } else if types.len() >= TYPES_OF_SHARED_CODE {
                return Ok(retyped);
            }
        }
        Ok(None)
    }

    fn accounts_for(&mut self, bug: &Bug, suspect: &Suspect) -> Result<bool> {
        let (known, hit) = (&bug.signature, &suspect.signature);
        let likeness = known.site.likeness(&hit.site);
        if likeness == Likeness::Same {
            return Ok(true);
        }
        if known.is_out_of_reach_of(hit) {
            return Ok(false);
        }
        if likeness == Likeness::Similar && known.outliers().is_some_and(|it| suspect.conditions.contains(it)) {
            return Ok(true);
        }
        for liberty in known.liberties().filter(|it| suspect.conditions.contains(it)) {
            if let Some(without) = liberty.removed_from(suspect.case())
                && !self.shows(&without, suspect)?
            {
                return Ok(true);
            }
        }
        if bug.is_accepted && !known.is_exact {
            // Nothing says what an unshrunk finding needs, and to accept another bug in its name would be a false clean.
            let settings = |case: &Case| Case {
                expect: Expect::Close,
                ..case.edited(|run| (run.text, run.side.build) = Default::default())
            };
            let is_telling = likeness == Likeness::Similar && !known.trigger.is_empty();
            let is_its_case =
                likeness > Likeness::Different && settings(&bug.finding.minimal.case) == settings(suspect.case());
            return Ok(is_its_case || (is_telling && known.compare(hit) >= Match::Likely));
        }
        if !known.is_exact || hit.is_exact {
            // What is known or fixed is never shrunk, and the exit code doesn't hang on telling such bugs apart.
            let is_settled = !bug.is_accepted && bug.status.is_some_and(|status| status != Status::New);
            let is_alike = likeness > Likeness::Different || known.site.is_same_operation(&hit.site);
            return Ok(known.compare(hit) >= Match::Likely || (is_settled && is_alike));
        }
        let has = |needed: &Condition| {
            matches!(needed, Condition::Family(_)) || suspect.conditions.iter().any(|it| it.is_like(needed))
        };
        let is_alias = |(relation, alias): &(Relation, Signature)| {
            *relation == suspect.case().relation
                && alias.site.likeness(&hit.site) > Likeness::Different
                && (family(&known.trigger).is_none() || family(&alias.trigger) == family(&hit.trigger))
        };
        let is_alias = bug.aliases.iter().any(is_alias);
        // With one cure and one trigger, a bug may fail an assertion, hang or give wrong values, but not in two places.
        let is_placed =
            |site: &Site| site.failure().map_or(!matches!(site, Site::Verdict(_)), FailureSite::is_specific);
        let is_other_form =
            known.cure.is_some() && !known.trigger.is_empty() && !(is_placed(&known.site) && is_placed(&hit.site));
        let is_other_form = is_other_form || (known.is_in_own_code() && family(&known.trigger) == family(&hit.trigger));
        let could_be = (likeness > Likeness::Different || is_other_form) && known.trigger.iter().all(has);
        if !is_alias && !could_be {
            return Ok(false);
        }
        // Each run of a hang would cost its whole time limit.
        if suspect.finding.minimal.comparison.verdict == Verdict::Hang {
            return Ok(likeness > Likeness::Different
                && family(&known.trigger).is_none_or(|it| family(&hit.trigger) == Some(it)));
        }
        let reduced = if is_alias { Some(suspect.case().clone()) } else { reduced(suspect, bug) };
        let Some(reduced) = reduced else { return Ok(false) };
        if !is_alias && !self.shows(&reduced, suspect)? {
            return Ok(false);
        }
        for control in controls(&reduced, known) {
            if self.shows(&control, suspect)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn shows(&mut self, case: &Case, suspect: &Suspect) -> Result<bool> {
        let mut case = shrink::on_model(case, &case.a.model);
        if rules::broken_rule(&case) != rules::broken_rule(suspect.case()) {
            return Ok(false);
        }
        case.expect = self.harness.expectation(&case)?;
        let (shown, hit) = (self.harness.compare(&case, Mode::ReuseContext)?, &suspect.finding.minimal.comparison);
        Ok(shown.is_finding(&case)
            && !(hit.wrong_node().is_some() && shown.has_other_wrong_node(hit))
            && (shown.matches(hit) || (shown.verdict.is_bad_logits() && hit.verdict.is_bad_logits())))
    }
}

/// Cases that each lack one thing that the bug needs. A fault that shows in any of them is another.
fn controls(case: &Case, known: &Signature) -> Vec<Case> {
    let without = known.trigger.iter().filter_map(|condition| condition.removed_from(case));
    let cured = known.cure.iter().map(|(knob, value)| case.with_knob(*knob, Some(value)));
    without.chain(cured).filter(|control| control != case).collect()
}

/// The hit without all that the bug can do without. A fault that no longer shows there needs more, and is another.
fn reduced(suspect: &Suspect, bug: &Bug) -> Option<Case> {
    let (mut case, known) = (suspect.case().clone(), &bug.signature);
    let differences = |case: &Case| case.a.side.knobs.differences(&case.b.side.knobs);
    // The sides' difference only brings a fault to light, if the controls can show what it needs.
    let keeps_difference = !controls(&case, known).is_empty();
    let is_spare = |it: &&Condition| it.role() != Role::Size && !known.trigger.iter().any(|needed| needed.is_like(it));
    for spare in suspect.conditions.iter().filter(is_spare) {
        let without = spare
            .removed_from(&case)
            .filter(|_| family(&known.trigger).is_none() || !matches!(spare, Condition::Family(_)));
        case =
            without.filter(|without| !keeps_difference || differences(without) == differences(&case)).unwrap_or(case);
    }
    if family(&known.trigger).is_some_and(|name| family(&suspect.conditions) != Some(name)) {
        let (recipe, of_bug) = (case.recipe()?, bug.finding.minimal.case.recipe()?.family().ok()?);
        // A family with a mistake of its own gives wrong values whatever is moved to it, which proves nothing.
        let is_learned = recipe.blueprint.is_some() || of_bug.blueprint().is_some();
        (!is_learned || known.site.failure().is_some()).then_some(())?;
        let moved = recipe.moved_to(&of_bug).filter(|moved| !moved.facts().has_memory_beyond(&recipe.facts()))?;
        case = case.with_model(&Model::Generated(moved));
    }
    Some(case)
}
