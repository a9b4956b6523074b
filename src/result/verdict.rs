//! From two results to a verdict.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{AuditSummary, Checked, Difference, Failure, FailureKind, FailureSite, Noise, Position, Summary};
use crate::case::{Case, Expect, Relation};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing was compared.
    Skipped,
    /// No bit differs.
    Identical,
    /// The tool engine saw no difference, but it doesn't see every bit.
    Indistinguishable,
    /// Bits differ, by no more than the model's noise.
    Rounding,
    /// Logits differ by more than rounding explains, or so does a node from exact arithmetic.
    Wrong,
    NonFinite,
    /// The sides tokenize the text differently.
    Tokens,
    /// llama.cpp returned an error that its own rules don't call for.
    Refused,
    Crash,
    Hang,
}

impl Verdict {
    pub(crate) fn of_failure(failure: &Failure) -> Verdict {
        match failure.kind {
            FailureKind::Crash => Verdict::Crash,
            FailureKind::Hang => Verdict::Hang,
            FailureKind::Refused => Verdict::Refused,
            FailureKind::OutOfMemory | FailureKind::Unsupported => Verdict::Skipped,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Verdict::Skipped => "skipped",
            Verdict::Identical => "identical",
            Verdict::Indistinguishable => "indistinguishable",
            Verdict::Rounding => "rounding",
            Verdict::Wrong => "wrong",
            Verdict::NonFinite => "non-finite",
            Verdict::Tokens => "tokens",
            Verdict::Refused => "refused",
            Verdict::Crash => "crash",
            Verdict::Hang => "hang",
        }
    }

    /// Lower is worse. What nobody notices comes before what ends a run.
    pub(crate) fn rank(self) -> usize {
        use Verdict::*;
        let worst_first = [Wrong, NonFinite, Tokens, Crash, Hang, Refused, Rounding];
        worst_first.iter().take_while(|verdict| **verdict != self).count()
    }

    /// One fault may give wrong logits on one run, and NaN on the next.
    pub(crate) fn is_bad_logits(self) -> bool {
        matches!(self, Verdict::Wrong | Verdict::NonFinite)
    }

    pub fn breaks(self, expect: Expect) -> bool {
        self > Verdict::Rounding || (self == Verdict::Rounding && expect == Expect::Identical)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What one side gave, or how it failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SideResult {
    #[serde(flatten)]
    pub summary: Summary,
    #[serde(default)]
    pub failure: Option<Failure>,
    /// The first scored position with NaN or infinity.
    #[serde(default)]
    pub non_finite: Option<Position>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audit: Option<AuditSummary>,
}

/// Everything that comparing a case's two runs showed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Comparison {
    pub verdict: Verdict,
    pub a: SideResult,
    pub b: SideResult,
    /// Both sides failed alike, or gave NaN at the same positions.
    pub shared: bool,
    /// Present where both sides gave logits.
    pub difference: Option<Difference>,
    /// Present where those differ.
    pub noise: Option<Noise>,
    /// Why it was skipped, where the tokens part, or what settled a doubt.
    pub remark: Option<String>,
    /// A step that the build declined, so that the verdict says nothing about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declined: Option<String>,
}

impl SideResult {
    pub fn is_faulty(&self) -> bool {
        self.failure.is_some() || self.non_finite.is_some()
    }

    pub fn wrong_node(&self) -> Option<&Checked> {
        self.audit.as_ref()?.worst.as_ref().filter(|node| node.is_wrong())
    }
}

impl Comparison {
    pub fn new(verdict: Verdict, a: SideResult, b: SideResult) -> Comparison {
        Comparison { verdict, a, b, shared: false, difference: None, noise: None, remark: None, declined: None }
    }

    pub fn skipped(reason: String) -> Comparison {
        Comparison {
            remark: Some(reason),
            ..Comparison::new(Verdict::Skipped, SideResult::default(), SideResult::default())
        }
    }

    /// Whether it breaks the case's expectation. Between two given sides, a failure that both share is no difference.
    pub fn is_finding(&self, case: &Case) -> bool {
        self.verdict.breaks(case.expect) && !(self.shared && case.relation == Relation::Given)
    }

    pub fn failures(&self) -> impl Iterator<Item = &Failure> {
        [&self.a, &self.b].into_iter().filter_map(|side| side.failure.as_ref())
    }

    /// The failure behind the verdict.
    pub fn failure(&self) -> Option<&Failure> {
        self.failures().find(|failure| Verdict::of_failure(failure) == self.verdict)
    }

    /// A node that an audit found wrong, unless both sides have that fault and so don't differ by it.
    pub fn wrong_node(&self) -> Option<&Checked> {
        match [&self.a, &self.b].map(SideResult::wrong_node) {
            [Some(a), Some(b)] if a.op == b.op => None,
            [a, b] => a.or(b),
        }
    }

    /// Whether audits found fault with another operation than in `other`, or with one in only one of the two.
    pub fn has_other_wrong_node(&self, other: &Comparison) -> bool {
        let op = |comparison: &Comparison| comparison.wrong_node().map(|node| node.op.clone());
        self.verdict == Verdict::Wrong && other.verdict == Verdict::Wrong && op(self) != op(other)
    }

    pub fn is_slow_tokenizer(&self) -> bool {
        self.failure().is_some_and(Failure::is_slow_tokenizer)
    }

    /// Whether this shows the same kind of fault as `other`.
    pub fn matches(&self, other: &Comparison) -> bool {
        self.verdict == other.verdict
            && !self.has_other_wrong_node(other)
            && self.failure().zip(other.failure()).is_none_or(|(ours, theirs)| FailureSite::looks_alike(ours, theirs))
    }

    /// The same on another build, which may word an assertion differently.
    pub fn is_of_the_kind(&self, other: &Comparison) -> bool {
        let stage = |comparison: &Comparison| comparison.failure().map(|failure| failure.stage);
        let ops = self.wrong_node().zip(other.wrong_node());
        self.verdict == other.verdict
            && stage(self) == stage(other)
            && ops.is_none_or(|(ours, theirs)| ours.op == theirs.op)
    }

    /// How far the difference, or a wrong node, stands above the noise; over 1 is `wrong`.
    pub fn excess(&self) -> f64 {
        let of_logits = || Some(self.noise.as_ref()?.excess(self.difference.as_ref()?.level()));
        self.wrong_node().map(Checked::excess).or_else(of_logits).unwrap_or(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rounding_depends_on_the_expectation() {
        use Verdict::*;
        for verdict in [Skipped, Identical, Indistinguishable, Rounding, Wrong, NonFinite, Tokens, Refused, Crash, Hang]
        {
            let always = matches!(verdict, Wrong | NonFinite | Tokens | Refused | Crash | Hang);
            assert_eq!(verdict.breaks(Expect::Close), always);
            assert_eq!(verdict.breaks(Expect::Identical), always || verdict == Rounding);
            assert_eq!(serde_json::to_value(verdict).unwrap(), verdict.name());
        }
    }
}
