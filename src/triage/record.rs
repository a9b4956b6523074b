//! A line of `--log`.

use std::time::Duration;

use serde::Serialize;

use crate::case::{Case, Expect, Relation, fingerprint};
use crate::generate::Length;
use crate::model::ModelFacts;
use crate::result::{AuditSummary, Comparison, Level, Precision, Verdict};

const HUGE_TEXT_BYTES_PER_TOKEN: usize = 1000;

/// One comparison, as a line of `--log`.
#[derive(Debug, Serialize)]
pub struct Record {
    /// Equal for equal cases, within one release.
    pub case: String,
    pub relation: Relation,
    pub expect: Expect,
    pub verdict: Verdict,
    pub family: String,
    pub weights: String,
    pub model: String,
    pub a: String,
    pub b: String,
    pub length: &'static str,
    /// The extreme that it goes to, if any.
    pub stretch: Option<&'static str>,
    pub precision: Option<Precision>,
    pub kl: Option<Level>,
    pub excess: f64,
    /// Of each side that was audited.
    pub audits: Vec<AuditSummary>,
    pub chunks: usize,
    /// Seconds into the search.
    pub began: f64,
    pub seconds: f64,
    /// The part of them inside llama.cpp's decode.
    pub decoding: f64,
}

impl Record {
    pub fn new(case: &Case, facts: &ModelFacts, comparison: &Comparison, time: Duration) -> Record {
        let is_huge = case.a.text.len() > HUGE_TEXT_BYTES_PER_TOKEN * case.a.batching().tokens() as usize;
        Record {
            case: format!("{:016x}", fingerprint(case)),
            relation: case.relation,
            expect: case.expect,
            verdict: comparison.verdict,
            family: case.recipe().map_or(&facts.architecture, |recipe| &recipe.family).clone(),
            weights: facts.weights.clone(),
            model: case.a.model.to_string(),
            a: case.a.side.to_string(),
            b: case.b.side.to_string(),
            length: if is_huge { Length::HugeText } else { Length::of_chunk(case.chunk_tokens()) }.name(),
            stretch: None,
            precision: comparison.noise.as_ref().map(|noise| noise.precision),
            kl: comparison.difference.as_ref().map(|difference| difference.level()),
            excess: comparison.excess(),
            audits: [&comparison.a, &comparison.b].into_iter().filter_map(|side| side.audit.clone()).collect(),
            chunks: comparison.a.summary.chunks.len(),
            began: 0.0,
            seconds: time.as_secs_f64(),
            decoding: 0.0,
        }
    }
}
