//! The `cause` of a finding: a description of its symptom, which programs have read since the first release.

use std::collections::BTreeSet;

use super::FailureSite;
use crate::case::{Draw, Knob, Knobs, Relation};
use crate::model::{WeightType, families};
use crate::result::{Evidence, Finding, Stage, Trace, Verdict};

impl Finding {
    pub fn describe_cause(&self) -> String {
        let case = &self.minimal.case;
        let (symptom, is_placed) = symptom(&self.minimal, self.explanation.trace.as_ref());
        let mut parts = vec![symptom];
        let mut clause = |start: &str, words: Vec<String>| {
            parts.extend((!words.is_empty()).then(|| format!("{start} {}", words.join(" "))))
        };
        if let Some(recipe) = case.recipe().filter(|_| !is_placed) {
            clause("in", Vec::from_iter((recipe.family != families()[0]).then(|| format!("{} models", recipe.family))));
            clause(
                "on",
                Vec::from_iter((recipe.weights != WeightType::F32).then(|| format!("{} weights", recipe.weights))),
            );
            let is_needed = |(knob, value): &(Knob, &str)| {
                matches!(knob.spec().draw, Draw::Sometimes { .. })
                    && !knob.is_switch()
                    && knob.simplest() != Some(value)
            };
            let flags: BTreeSet<_> =
                [&case.a, &case.b].into_iter().flat_map(|run| run.side.knobs.iter()).filter(is_needed).collect();
            clause("with", flags.into_iter().flat_map(|(knob, value)| Knobs::words(knob, value)).collect());
        }
        if case.relation == Relation::Given && self.minimal.comparison.verdict == Verdict::Rounding {
            let differences = case.a.side.knobs.differences(&case.b.side.knobs);
            clause("from", differences.into_iter().map(|knob| knob.spelling().to_owned()).collect());
        }
        let cure = self.signature().cure.filter(|(knob, _)| knob.is_switch());
        clause("gone with", cure.map(|(knob, value)| Knobs::words(knob, &value)).unwrap_or_default());
        parts.join(", ")
    }
}

/// Also says whether it names a place in llama.cpp.
fn symptom(Evidence { case, comparison, .. }: &Evidence, trace: Option<&Trace>) -> (String, bool) {
    let tokenizer =
        case.recipe().map(|recipe| format!(" with the {} pre-tokenizer", recipe.pre_tokenizer)).unwrap_or_default();
    let relation = match case.relation {
        Relation::Given => "between the given sides".into(),
        relation => format!("in the {relation} relation"),
    };
    if let Some(node) = comparison.wrong_node() {
        return (format!("wrong values from {}", node.op), false);
    }
    match (comparison.failure(), comparison.verdict, trace) {
        (Some(failure), verdict, _) if failure.stage == Stage::Tokenize => {
            (format!("{verdict} in the tokenizer{tokenizer}"), true)
        }
        (Some(failure), verdict, _) => {
            let start = format!("{verdict} in {:?}", failure.stage).to_lowercase();
            match FailureSite::of(failure, "").message {
                Some(message) => (format!("{start}: {message}"), true),
                None if case.relation.is_route() && !comparison.shared => (format!("{start} {relation}"), false),
                None => (start, false),
            }
        }
        (_, Verdict::Tokens, _) => (format!("different tokens{tokenizer}"), true),
        (_, Verdict::Rounding, _) => (format!("rounding {relation}"), true),
        (.., Some(Trace { vanished: true, .. })) => ("wrong logits that go away under tracing".into(), false),
        (.., Some(Trace { culprit: Some(tensor), .. })) => (format!("wrong values from {}", tensor.operation), false),
        (.., Some(_)) => ("wrong logits that no tensor accounts for".into(), false),
        (.., None) => (format!("wrong logits {relation}"), false),
    }
}
