//! The library's one entry point for programs: a comparison of two sides.

use std::path::Path;

use crate::case::Expect;
use crate::cli::sides::SideArguments;
use crate::compare::{Harness, Mode};
use crate::error::Result;
use crate::result::Summary;
use crate::result::Verdict;
use crate::target::{EngineChoice, Setup};

/// What [`compare`] saw.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    pub verdict: Verdict,
    /// Whether the verdict breaks the expectation.
    pub is_finding: bool,
    /// Each side's token count and per-chunk perplexities; empty for a side that failed.
    pub a: Summary,
    pub b: Summary,
    /// What `pplfuzz compare` prints.
    pub report: String,
}

/// Runs the file `text` through `model` on two sides, as `pplfuzz compare` does.
///
/// A side is written like a shell line: `[VAR=value ...] [BUILD] [llama.cpp flags]`. The calling program must begin
/// with [`serve_if_worker`](crate::serve_if_worker), since llama.cpp runs in copies of it.
///
/// # Errors
///
/// When a file, a side or a build can't be used. A crash of llama.cpp is a verdict, and no error.
pub fn compare(model: &Path, text: &Path, a: &str, b: &str, expect: Expect) -> Result<Outcome> {
    let (model, a, b) = (Some(model.to_owned()), Some(a.to_owned()), Some(b.to_owned()));
    let sides = SideArguments { model, a, b, expect: Some(expect), ..Default::default() };
    let (case, builds) = sides.case(text, &Setup::new(EngineChoice::Auto, false)?)?;
    let comparison = Harness::new(builds).compare(&case, Mode::MeasureNoise)?;
    crate::cli::require_compared(&comparison)?;
    let (is_finding, report) = (comparison.is_finding(&case), crate::cli::print::comparison(&comparison));
    Ok(Outcome { verdict: comparison.verdict, is_finding, a: comparison.a.summary, b: comparison.b.summary, report })
}
