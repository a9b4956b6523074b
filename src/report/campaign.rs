//! What a whole campaign showed: index.html, and a summary in Markdown.

use serde::Serialize;

use super::{escape, render};
use crate::result::Verdict;

/// What a campaign's index page shows.
#[derive(Clone, Debug, Default, Serialize)]
pub struct CampaignPage {
    pub seed: u64,
    pub comparisons: u64,
    pub seconds: f64,
    pub builds: Vec<String>,
    pub findings: Vec<IndexEntry>,
    pub coverage: Vec<CoverageRow>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct IndexEntry {
    /// Relative to the index page.
    pub folder: String,
    pub verdict: Verdict,
    pub chunk_tokens: u32,
    pub cause: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct CoverageRow {
    pub title: String,
    /// A count of zero means not covered.
    pub counts: Vec<(String, u64)>,
}

pub fn index(page: &CampaignPage) -> Vec<u8> {
    render("index.html", escape::for_readers(page)).into_bytes()
}
