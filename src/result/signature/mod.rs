//! What makes two hits one bug, on any build: the site, the cure and the trigger. docs/findings.md gives the rules.

mod cause;
mod site;
mod title;
mod trigger;

use std::collections::BTreeSet;
use std::fmt;

pub use site::{FailureSite, Likeness, Site};
pub use trigger::{Condition, Role, conditions};

use super::{Evidence, Finding, Stage, Verdict};
use crate::case::{Expect, Knob, Knobs, Relation, Side};
use crate::model::families;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    pub site: Site,
    /// A switch that removes the fault, and its value.
    pub cure: Option<(Knob, String)>,
    /// Of an unshrunk case, only the model and the cache call, which it may or may not need.
    pub trigger: BTreeSet<Condition>,
    /// Whether the trigger is exactly what the fault needs.
    pub is_exact: bool,
    verdict: Verdict,
    is_on_gpu: bool,
    /// Whether an audit found the wrong node on the GPU.
    is_in_gpu_kernel: bool,
}

/// How sure it is that two signatures are one bug's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Match {
    No,
    /// Enough not to save another finding, and not enough to drop one that is stored.
    Likely,
    Certain,
}

impl Finding {
    pub fn signature(&self) -> Signature {
        let Evidence { case, comparison, .. } = &self.minimal;
        let at_fault = usize::from(comparison.a.failure.is_none());
        let build = format!("{} {}", self.builds[at_fault].engine, self.builds[at_fault].sha256);
        let site = Site::of(case, comparison, self.explanation.trace.as_ref(), self.fully_shrunk, &build);
        let own = self.own_evidence();
        let mut trigger = conditions(case, &own.case);
        // No knob, weight or graph touches the tokenizer, and which patterns reach a bug differs from build to build.
        let is_in_tokenizer =
            comparison.verdict == Verdict::Tokens || site.failure().is_some_and(|it| it.stage == Stage::Tokenize);
        // Where llama.cpp owes equal bits and a switch restores them, a faint difference is a bug like any other.
        let owes_bits = case.relation != Relation::Given && case.relation.expect() == Expect::Identical;
        let is_rounding = comparison.verdict == Verdict::Rounding && !(owes_bits && self.cure().is_some());
        trigger.retain(|condition| match condition {
            _ if is_in_tokenizer => false,
            Condition::UsersModel(_) => true,
            _ if is_rounding => false,
            Condition::Family(_) | Condition::CacheCall(_) => true,
            _ => self.fully_shrunk,
        });
        trigger.extend(is_rounding.then(|| trigger::contrast(case)));
        trigger.extend((self.two_builds && comparison.failure().is_none()).then_some(Condition::TwoBuilds));
        let uses_gpu = |(build, run): (&super::BuildInfo, &crate::case::Run)| {
            build.devices.iter().any(|device| device.is_gpu) && !run.side.knobs.is(Knob::Devices, "none")
        };
        let is_on_gpu = self.builds.iter().zip([&case.a, &case.b]).any(uses_gpu);
        Signature {
            site,
            cure: self.cure().filter(|_| !is_in_tokenizer && !is_rounding),
            trigger,
            is_exact: self.fully_shrunk || is_in_tokenizer || is_rounding,
            verdict: comparison.verdict,
            is_on_gpu,
            is_in_gpu_kernel: is_on_gpu && comparison.wrong_node().is_some_and(|node| !node.backend.starts_with("CPU")),
        }
    }

    /// A device's switch comes last in the table, and says more than a general one.
    fn cure(&self) -> Option<(Knob, String)> {
        let case = &self.minimal.case;
        let flipped = self.explanation.cures().into_iter().filter_map(|flip| Side::parse(&flip.change).ok());
        let flipped: Vec<Knobs> = flipped.map(|parsed| parsed.side.knobs).collect();
        // Where the sides differ in nothing but a switch, the one that has it is the plainer.
        let differences = case.a.side.knobs.differences(&case.b.side.knobs);
        let is_varied = |knob: Knob| differences == [knob] && (case.relation != Relation::Given || !self.two_builds);
        let varied =
            [&case.a, &case.b].into_iter().flat_map(|run| run.side.knobs.iter()).filter(|(knob, _)| is_varied(*knob));
        let settings = flipped.iter().flat_map(Knobs::iter).chain(varied);
        let cures = settings.filter(|(knob, value)| knob.is_cure() && knob.spec().default != Some(value));
        cures.max().map(|(knob, value)| (knob, value.to_owned()))
    }
}

impl Signature {
    fn conditions(&self, role: Role) -> BTreeSet<&Condition> {
        self.trigger.iter().filter(|condition| condition.role() == role).collect()
    }

    /// Whether one is in a GPU's kernel, which the other never ran.
    pub fn is_out_of_reach_of(&self, other: &Signature) -> bool {
        (self.is_in_gpu_kernel && !other.is_on_gpu) || (other.is_in_gpu_kernel && !self.is_on_gpu)
    }

    pub fn compare(&self, other: &Signature) -> Match {
        let agree_in = |role| self.conditions(role) == other.conditions(role);
        let sizes = [self, other].map(|signature| signature.conditions(Role::Size));
        let are_sizes_nested = sizes[0].is_subset(&sizes[1]) || sizes[1].is_subset(&sizes[0]);
        let are_cures_at_odds = self.cure.is_some() && other.cure.is_some() && self.cure != other.cure;
        let are_exact = self.is_exact && other.is_exact;
        let have_one_trigger = agree_in(Role::Subject) && agree_in(Role::Setting) && !are_cures_at_odds;
        let subjects = self.conditions(Role::Subject).len();
        match self.site.likeness(&other.site) {
            Likeness::Same => Match::Certain,
            _ if self.is_out_of_reach_of(other) => Match::No,
            _ if are_exact && self.liberties().any(|it| other.trigger.contains(it)) => Match::Likely,
            Likeness::Similar if are_exact && have_one_trigger && are_sizes_nested => Match::Certain,
            Likeness::Vague if are_exact && have_one_trigger && agree_in(Role::Size) => Match::Certain,
            Likeness::Similar | Likeness::Vague if !are_exact && self.outline() == other.outline() => Match::Likely,
            // Families share their kinds of cache, and the shrinker can't always move a case from one to another.
            Likeness::Similar if are_exact && !are_cures_at_odds && self.fails_after_same_call(other) => Match::Likely,
            Likeness::Similar if are_exact && self.outliers().is_some() && self.outliers() == other.outliers() => {
                Match::Likely
            }
            _ if have_one_trigger && are_sizes_nested && self.is_in_own_code() && other.is_in_own_code() => {
                Match::Likely
            }
            _ if are_exact && self.meets_same_kernel_from_another_family(other) => Match::Likely,
            _ if !are_exact || !agree_in(Role::Subject) => Match::No,
            // One bug can fail an assertion, hang or give wrong values. But one switch cures many bugs.
            _ if self.cure.is_some() && self.cure == other.cure && !self.trigger.is_disjoint(&other.trigger) => {
                Match::Likely
            }
            // Each backend has its own assertions.
            _ if self.is_on_gpu != other.is_on_gpu
                && self.verdict == other.verdict
                && have_one_trigger
                && subjects > 1 =>
            {
                Match::Likely
            }
            _ => Match::No,
        }
    }

    /// Whether both are failures that follow a cache call, with one trigger but for the family and the sizes.
    fn fails_after_same_call(&self, other: &Signature) -> bool {
        self.site.failure().is_some()
            && self.trigger.iter().any(|it| matches!(it, Condition::CacheCall(_)))
            && self.differs_only_in_family(other)
    }

    /// What a switch cures is no fault of the graph, so a family only gives the kernel its unusual shape.
    fn meets_same_kernel_from_another_family(&self, other: &Signature) -> bool {
        let needs_family = |it: &Signature| it.trigger.iter().any(|it| matches!(it, Condition::Family(_)));
        self.site.is_same_operation(&other.site)
            && self.cure.is_some()
            && self.cure == other.cure
            && needs_family(self)
            && needs_family(other)
            && self.differs_only_in_family(other)
    }

    fn differs_only_in_family(&self, other: &Signature) -> bool {
        let is_loose = |it: &Condition| matches!(it, Condition::Family(_)) || it.role() == Role::Size;
        self.trigger.symmetric_difference(&other.trigger).all(is_loose)
    }

    /// What goes wrong after one of these depends on the calls that follow, so each has many symptoms.
    pub fn liberties(&self) -> impl Iterator<Item = &Condition> {
        self.trigger.iter().filter(|it| matches!(it, Condition::Liberty(_)))
    }

    /// Which token meets an outlier is chance, so any other condition of such a fault may be there by luck.
    pub fn outliers(&self) -> Option<&Condition> {
        self.trigger.iter().find(|it| matches!(it, Condition::ModelOption(option) if option.ends_with("_outliers")))
    }

    /// Whether it needs one learned architecture, which no hand-written family can stand in for, and something more.
    /// A mistake in that little code gives one symptom at one size, and another at the next.
    pub fn is_in_own_code(&self) -> bool {
        let is_learned = |it: &Condition| matches!(it, Condition::Family(name) if !families().contains(&name.as_str()));
        self.is_exact && self.trigger.len() > 1 && self.trigger.iter().any(is_learned)
    }

    /// The part of the trigger that is known before shrinking.
    fn outline(&self) -> Vec<&Condition> {
        use Condition::{CacheCall, Family, TwoBuilds, UsersModel};
        self.trigger.iter().filter(|it| matches!(it, Family(_) | UsersModel(_) | CacheCall(_) | TwoBuilds)).collect()
    }
}

/// Sorts signatures into bugs. Gives each the index of the first signature of its bug.
pub fn group(signatures: &[Signature], at_least: Match) -> Vec<usize> {
    let mut firsts: Vec<usize> = Vec::new();
    for (index, signature) in signatures.iter().enumerate() {
        // Only a bug's first signature is asked, so that no vague one can chain two bugs together.
        let mut leaders = (0..index).filter(|earlier| firsts[*earlier] == *earlier);
        firsts.push(leaders.find(|leader| signatures[*leader].compare(signature) >= at_least).unwrap_or(index));
    }
    firsts
}

/// The keys that every finding of the bug should have.
impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.site.fmt(f)?;
        if self.site.failure().is_some_and(FailureSite::is_specific) || matches!(self.site, Site::Unrefused(_)) {
            return Ok(());
        }
        let is_vague = self.site.likeness(&self.site) == Likeness::Vague;
        let mut trigger = self.trigger.iter().filter(|condition| is_vague || condition.role() != Role::Size);
        trigger.try_for_each(|condition| write!(f, " | {condition}"))?;
        self.cure.iter().try_for_each(|(knob, _)| write!(f, " | cured by {}", knob.spelling()))
    }
}
