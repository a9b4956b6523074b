//! What both reproducers look for: the same rule, in the words that their templates use.

use serde::Serialize;

use crate::case::{Expect, Relation};
use crate::result::{Evidence, Stage, Verdict};

/// A flaky fault is repeated until the chance to have missed it is below this.
const RISK_OF_MISSING: f64 = 0.01;
/// Garbage differs from run to run, so a threshold never counts on more KL than this.
const DEPENDABLE_KL: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Symptom {
    /// A crash, a hang or a refusal.
    Failure,
    NonFinite,
    Tokens,
    /// Any bit of a compared logit differs.
    Bits,
    /// KL is above a threshold.
    Divergence,
}

#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    pub verdict: Verdict,
    pub symptom: Symptom,
    /// Where a failure struck.
    pub stage: Option<Stage>,
    /// Between two given sides, a failure that both share is no difference. Elsewhere it is the build's fault.
    pub both_may_fail: bool,
    pub threshold: Option<Threshold>,
    /// Seconds after which a side counts as hung.
    pub time_limit: Option<u32>,
    pub repeats: u32,
    pub hits: u32,
    pub runs: u32,
}

/// Halfway, on a logarithmic scale, between the most that rounding explains and what was found.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Threshold {
    /// Whether half of the positions must be above it, or just one.
    pub at_median: bool,
    #[serde(serialize_with = "two_digits")]
    pub noise: f64,
    #[serde(serialize_with = "two_digits")]
    pub kl: f64,
    #[serde(serialize_with = "two_digits")]
    pub found: f64,
}

fn two_digits<S: serde::Serializer>(kl: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{kl:.2e}"))
}

impl Fault {
    pub fn of(evidence: &Evidence) -> Fault {
        let Evidence { case, comparison, rate } = evidence;
        let symptom = match comparison.verdict {
            Verdict::Crash | Verdict::Hang | Verdict::Refused => Symptom::Failure,
            Verdict::NonFinite => Symptom::NonFinite,
            Verdict::Tokens => Symptom::Tokens,
            _ if case.expect == Expect::Identical => Symptom::Bits,
            _ => Symptom::Divergence,
        };
        let failure = comparison.failure();
        // The failure's message says how many seconds the side was given.
        let waited = failure.and_then(|failure| failure.message.split(' ').find_map(|word| word.parse::<u32>().ok()));
        Fault {
            verdict: comparison.verdict,
            symptom,
            stage: failure.map(|failure| failure.stage),
            both_may_fail: case.relation != Relation::Given,
            threshold: (symptom == Symptom::Divergence).then(|| Threshold::of(evidence)),
            time_limit: (comparison.verdict == Verdict::Hang).then(|| waited.unwrap_or(0).saturating_mul(3).max(20)),
            repeats: if rate.is_flaky() { rate.repeats(RISK_OF_MISSING) } else { 1 },
            hits: rate.hits,
            runs: rate.runs,
        }
    }
}

impl Threshold {
    fn of(evidence: &Evidence) -> Threshold {
        let found = evidence.comparison.difference.as_ref().map(|difference| difference.level()).unwrap_or_default();
        let limit = evidence.comparison.noise.as_ref().map(|noise| noise.limit).unwrap_or_default();
        let at_median = found.median * limit.worst > found.worst * limit.median;
        let (noise, found) = if at_median { (limit.median, found.median) } else { (limit.worst, found.worst) };
        Threshold { at_median, noise, kl: (noise * found.min(DEPENDABLE_KL.max(noise))).sqrt(), found }
    }
}
