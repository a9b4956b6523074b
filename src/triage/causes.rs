//! Groups hits by cause, so that one bug is shrunk once and saved once.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::TriageOptions;
use crate::case::{Case, Draw, Knob, Knobs, Model, Relation, Side};
use crate::model::{WeightType, families};
use crate::result::{BuildInfo, Comparison, Evidence, Finding, Stage, Trace, Verdict};
use crate::store::{self, LoadOptions};
use crate::target::Build;

/// What can be told of a hit before it is shrunk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Symptom {
    /// What went wrong, in words.
    what: String,
    /// The model family, unless `what` names the place in llama.cpp already.
    family: Option<String>,
    weights: Option<WeightType>,
    user_model: Option<PathBuf>,
    /// Whether `what` names an assertion or an operation.
    is_specific: bool,
}

fn user_model(case: &Case) -> Option<PathBuf> {
    if let Model::File(path) = &case.a.model { Some(path.clone()) } else { None }
}

fn differences(case: &Case) -> Vec<Knob> {
    case.a.side.knobs.differences(&case.b.side.knobs)
}

impl Symptom {
    /// Only these verdicts are told apart by a trace.
    pub fn needs_trace(comparison: &Comparison) -> bool {
        matches!(comparison.verdict, Verdict::Wrong | Verdict::NonFinite)
    }

    pub fn of(case: &Case, comparison: &Comparison, trace: Option<&Trace>) -> Symptom {
        let tokenizer =
            case.recipe().map(|recipe| format!(" with the {} pre-tokenizer", recipe.pre_tokenizer)).unwrap_or_default();
        let relation = match case.relation {
            Relation::Given => "between the given sides".into(),
            relation => format!("in the {relation} relation"),
        };
        let (what, is_placed) = match (comparison.failure(), comparison.verdict, trace) {
            (Some(failure), verdict, _) if failure.stage == Stage::Tokenize => {
                (format!("{verdict} in the tokenizer{tokenizer}"), true)
            }
            (Some(failure), ..) if failure.reason().is_some() => (failure.to_string(), true),
            (Some(failure), ..) if case.relation.is_route() && !comparison.shared => {
                (format!("{} {relation}", failure.to_string()), false)
            }
            (Some(failure), ..) => (failure.to_string(), false),
            (_, Verdict::Tokens, _) => (format!("different tokens{tokenizer}"), true),
            (_, Verdict::Rounding, _) => (format!("rounding {relation}"), true),
            (.., Some(Trace { vanished: true, .. })) => ("wrong logits that go away under tracing".into(), false),
            (.., Some(Trace { culprit: Some(tensor), .. })) => {
                (format!("wrong values from {}", tensor.operation), false)
            }
            (.., Some(_)) => ("wrong logits that no tensor accounts for".into(), false),
            (.., None) => (format!("wrong logits {relation}"), false),
        };
        let family = case.recipe().filter(|_| !is_placed).map(|recipe| recipe.family.clone());
        let weights = case.recipe().filter(|_| !is_placed).map(|recipe| recipe.weights);
        let is_specific = what.contains("ASSERT")
            || (comparison.failure().is_none() && trace.is_some_and(|trace| trace.culprit.is_some()));
        Symptom { what, family, weights, user_model: user_model(case), is_specific }
    }
}

/// The case that a finding was made on, before any twin took its model's place.
fn own_case(finding: &Finding) -> &Case {
    &finding.original.as_ref().unwrap_or(&finding.minimal).case
}

fn symptom(finding: &Finding) -> Symptom {
    let symptom = Symptom::of(&finding.minimal.case, &finding.minimal.comparison, finding.explanation.trace.as_ref());
    // The shrinker moves a fault to the first family where it can, and such a fault may show in any.
    Symptom {
        family: symptom.family.filter(|family| family != families()[0]),
        weights: symptom.weights.filter(|weights| *weights != WeightType::F32),
        user_model: user_model(own_case(finding)),
        ..symptom
    }
}

/// The switch that makes the fault go away. A device's comes last in the table, and says more than a general one.
pub fn cure(finding: &Finding) -> Option<(Knob, String)> {
    let Evidence { case, comparison, .. } = &finding.minimal;
    // No switch touches the tokenizer.
    if comparison.verdict == Verdict::Tokens
        || comparison.failure().is_some_and(|failure| failure.stage == Stage::Tokenize)
    {
        return None;
    }
    let flipped = finding.explanation.cures().into_iter().filter_map(|flip| Side::parse(&flip.change).ok());
    let mut switches: Vec<(Knob, String)> = flipped
        .flat_map(|parsed| parsed.side.knobs.iter().map(|(knob, value)| (knob, value.to_owned())).collect::<Vec<_>>())
        .collect();
    let varied = case.b.side.knobs.iter().filter(|(knob, _)| case.relation.knobs().contains(knob));
    switches.extend(varied.map(|(knob, value)| (knob, value.to_owned())));
    switches.into_iter().filter(|(knob, _)| knob.is_switch() && !knob.presents_devices()).max()
}

/// Choices that the smallest case couldn't do without, on either side.
fn needs(case: &Case) -> BTreeSet<(Knob, &str)> {
    let is_needed = |(knob, value): &(Knob, &str)| {
        matches!(knob.spec().draw, Draw::Sometimes { .. }) && knob.simplest() != Some(value)
    };
    [&case.a, &case.b].into_iter().flat_map(|run| run.side.knobs.iter()).filter(is_needed).collect()
}

/// Equal for findings with one cause.
pub fn describe(finding: &Finding) -> String {
    let (Evidence { case, comparison, .. }, Symptom { what, family, weights, .. }) =
        (&finding.minimal, symptom(finding));
    let mut parts = vec![what];
    parts.extend(family.map(|family| format!("in {family} models")));
    parts.extend(weights.map(|weights| format!("on {weights} weights")));
    let clause = |start: &str, words: Vec<String>| (!words.is_empty()).then(|| format!("{start} {}", words.join(" ")));
    if case.relation == Relation::Given && comparison.verdict == Verdict::Rounding {
        parts.extend(clause("from", differences(case).into_iter().map(|knob| knob.spelling().to_owned()).collect()));
    } else if Symptom::of(case, comparison, None).family.is_some() {
        let flags = needs(case).into_iter().filter(|(knob, _)| !knob.is_switch());
        parts.extend(clause("with", flags.flat_map(|(knob, value)| Knobs::words(knob, value)).collect()));
    }
    parts.extend(cure(finding).and_then(|(knob, value)| clause("gone with", Knobs::words(knob, &value))));
    parts.join(", ")
}

#[derive(Clone)]
pub struct Cause {
    pub path: PathBuf,
    pub finding: Arc<Finding>,
    /// Hits that looked different, and shrank to this.
    pub aliases: BTreeSet<Symptom>,
    /// Left unshrunk by an earlier run.
    pub resumable: bool,
    /// Whether this run has met it.
    met: bool,
}

impl Cause {
    pub fn accounts_for(&self, case: &Case, hit: &Symptom) -> bool {
        let (own, minimal) = (symptom(&self.finding), &self.finding.minimal.case);
        let same_question = case.relation != Relation::Given
            || differences(minimal).iter().all(|knob| differences(case).contains(knob));
        let looks_alike = own.what == hit.what && own.user_model == hit.user_model;
        // Until a case is shrunk, nothing tells what its fault needs. A hit that is passed over now will come again.
        if !self.finding.fully_shrunk || hit.family.is_none() {
            return same_question && (looks_alike || self.aliases.contains(hit));
        }
        let knobs = |case| needs(case).into_iter().map(|(knob, _)| knob).collect::<BTreeSet<Knob>>();
        let fits = own.family.is_none_or(|family| hit.family == Some(family))
            && own.weights.is_none_or(|weights| hit.weights == Some(weights));
        same_question && knobs(minimal).is_subset(&knobs(case)) && ((looks_alike && fits) || self.aliases.contains(hit))
    }

    /// One fault can show as a crash, a hang or wrong logits, but not in two different assertions or operations.
    pub fn could_also_show_as(&self, hit: &Symptom) -> bool {
        let own = symptom(&self.finding);
        !(own.is_specific && hit.is_specific) || own.what == hit.what
    }
}

pub struct Causes {
    known: Vec<Cause>,
    /// What jobs are looking into now.
    claimed: BTreeSet<Symptom>,
    max_findings: usize,
}

impl Causes {
    /// Takes in the findings that earlier runs on the same builds left in the output folder.
    pub fn of_earlier_runs(options: &TriageOptions, builds: &[Arc<Build>; 2]) -> Causes {
        let identity = |info: &BuildInfo| (info.engine.clone(), info.version.clone(), info.sha256.clone());
        let allow_env = options.sides.iter().flat_map(|side| side.variables.keys().cloned()).collect();
        let trusted = LoadOptions { allow_env, ..LoadOptions::default() };
        let known = options.findings.known().into_iter();
        let ours = known
            .filter(|known| known.builds.iter().map(identity).eq(builds.iter().map(|build| identity(build.info()))));
        // A finding whose model has gone can't be this run's.
        let known = ours.filter_map(|known| {
            let finding = Arc::new(store::load(&known.path, &trusted, builds[0].setup()).ok()?);
            let aliases = BTreeSet::from([symptom(&finding)]);
            Some(Cause { path: known.path, resumable: !finding.fully_shrunk, finding, aliases, met: false })
        });
        Causes { known: known.collect(), claimed: BTreeSet::new(), max_findings: options.max_findings }
    }

    pub fn all(&self) -> Vec<Cause> {
        self.known.clone()
    }

    pub fn is_full(&self) -> bool {
        self.known.iter().filter(|cause| cause.met).count() >= self.max_findings
    }

    /// Whether the caller should look into this: no other job is, and there is room for what comes of it.
    pub fn claim(&mut self, symptom: &Symptom) -> bool {
        let taken = self.known.iter().filter(|cause| cause.met).count() + self.claimed.len();
        taken < self.max_findings && self.claimed.insert(symptom.clone())
    }

    pub fn release(&mut self, symptom: &Symptom) {
        self.claimed.remove(symptom);
    }

    pub fn forget(&mut self, path: &PathBuf) {
        self.known.retain(|cause| cause.path != *path);
    }

    /// Notes that this run has met a known cause, perhaps under a new symptom.
    pub fn meet(&mut self, path: &PathBuf, aliases: &[Symptom]) {
        for cause in self.known.iter_mut().filter(|cause| cause.path == *path) {
            (cause.met, cause.resumable) = (true, false);
            cause.aliases.extend(aliases.iter().cloned());
        }
    }

    /// The known finding with the same cause as this one.
    pub fn duplicate_of(&self, finding: &Finding) -> Option<Cause> {
        let same = |cause: &&Cause| {
            let is_rounding = |finding: &Finding| finding.minimal.comparison.verdict == Verdict::Rounding;
            let same_cure = cure(finding).is_some()
                && cure(finding) == cure(&cause.finding)
                && cause.could_also_show_as(&symptom(finding));
            (cause.finding.cause == finding.cause || (same_cure && is_rounding(finding) == is_rounding(&cause.finding)))
                && user_model(own_case(&cause.finding)) == user_model(own_case(finding))
        };
        self.known.iter().find(same).cloned()
    }

    pub fn insert(
        &mut self,
        path: PathBuf,
        finding: Finding,
        replaces: Option<&PathBuf>,
        aliases: &[Symptom],
    ) -> Cause {
        let replaced = self.known.extract_if(.., |cause| Some(&cause.path) == replaces || cause.path == path);
        let aliases = replaced.flat_map(|cause| cause.aliases).chain(aliases.iter().cloned()).collect();
        let cause = Cause { path, finding: Arc::new(finding), aliases, resumable: false, met: true };
        self.known.push(cause.clone());
        cause
    }
}
