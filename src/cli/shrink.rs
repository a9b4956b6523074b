//! `pplfuzz shrink`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;

use super::Common;
use super::compare::require_compared;
use super::progress::{KeepArguments, Progress};
use super::sides::SideArguments;
use super::stored::{self, BuildOptions};
use crate::case::{Case, Knob};
use crate::compare::{Harness, Mode};
use crate::error::{Exit, Result, bad_input};
use crate::result::{Comparison, Verdict};
use crate::sys::terminal::note;
use crate::triage::{self, Event, Record};

/// Runs of a case that the user gave, before it counts as clean. Past the first few, they stop when time is up.
const GIVEN_RUNS: u32 = 30;
const LEAST_RUNS: u32 = 3;
const GIVEN_TIME: Duration = Duration::from_secs(20);
const RISK: f64 = 0.01;
const PREFIX_GROWTH: usize = 8;

#[derive(Debug, Args)]
pub struct Arguments {
    /// A finding's folder, finding.json or zip. Or give the arguments of `compare`
    #[arg(conflicts_with_all = ["file", "a", "b", "flags"], required_unless_present = "file")]
    finding: Option<PathBuf>,
    /// The text
    #[arg(short, long, value_name = "TEXT")]
    file: Option<PathBuf>,
    #[command(flatten)]
    sides: SideArguments,
    #[command(flatten)]
    builds: BuildOptions,
    #[command(flatten)]
    keep: KeepArguments,
    #[command(flatten)]
    common: Common,
}

pub fn run(mut arguments: Arguments) -> Result<Exit> {
    arguments.builds.runners = arguments.sides.runners.clone();
    let start = Instant::now();
    let setup = arguments.common.setup()?;
    let (case, builds, runs) = match (&arguments.finding, &arguments.file) {
        (Some(path), _) => {
            let mut finding = arguments.builds.trust.load(path, arguments.sides.model.as_deref(), &setup)?;
            let builds = arguments.builds.builds(path, &finding, &setup)?;
            stored::relabel(&mut finding, &builds);
            let runs = finding.minimal.rate.repeats(RISK);
            (finding.original.unwrap_or(finding.minimal).case, builds, runs)
        }
        (None, Some(text)) => {
            let (case, builds) = arguments.sides.case(text, &setup)?;
            (case, builds, GIVEN_RUNS)
        }
        (None, None) => bad_input!("name a finding, or a text with -f"),
    };

    let options = arguments.keep.open(0, usize::MAX, [case.a.side.clone(), case.b.side.clone()])?;
    let mut progress = Progress::new(&options, &builds, start, arguments.common.json);

    let mut harness = Harness::new(builds.clone());
    let first_chunks = if arguments.finding.is_none() { first_chunks_at_fault(&mut harness, &case)? } else { None };
    let (case, mut known) = first_chunks.map_or((case, None), |(case, comparison)| (case, Some(comparison)));
    let is_worth_it = |run: &u32| arguments.finding.is_some() || *run < LEAST_RUNS || start.elapsed() < GIVEN_TIME;
    for _ in (0..runs).take_while(is_worth_it) {
        harness.restart();
        let comparison = known.take().map_or_else(|| harness.compare(&case, Mode::FreshContext), Ok)?;
        require_compared(&comparison)?;
        progress.observe(Some(Event::Compared(Box::new(Record::new(
            &case,
            &harness.facts(&case.a.model)?,
            &comparison,
            start.elapsed(),
        )))));
        if harness.is_finding(&case, &comparison)? {
            let memo = harness.forget_runs();
            drop(harness);
            let ending = triage::given(
                triage::Hit { case, comparison, builds, histories: Default::default() },
                memo,
                &options,
                start,
                &mut |event| progress.observe(event),
            );
            return progress.finish(ending);
        }
        if comparison.shared {
            note!("both sides fail alike, which is no difference between them");
            return progress.finish(Ok(())).map(|_| Exit::NothingCompared);
        }
    }
    note!("the case meets its expectation ({}), so there is nothing to shrink", case.expect);
    progress.finish(Ok(()))
}

/// Most faults show in the start of a long text, and every run after that is far cheaper. Mere rounding doesn't count,
/// since something worse may follow it.
fn first_chunks_at_fault(harness: &mut Harness, case: &Case) -> Result<Option<(Case, Comparison)>> {
    if case.a.side.knobs.is_set(Knob::Chunks) || harness.refusal(case)?.is_some() {
        return Ok(None);
    }
    let all = harness.tokenize(&case.a)?.map_or(0, |tokens| case.a.batching().chunks_in(tokens.len()));
    let mut chunks = case.a.batching().sequences.max(case.b.batching().sequences) as usize;
    while 2 * chunks <= all {
        let shorter = case.with_knob(Knob::Chunks, Some(&chunks.to_string()));
        let comparison = harness.compare_steady(&shorter, Mode::FreshContext)?;
        if comparison.verdict > Verdict::Rounding && harness.is_finding(&shorter, &comparison)? {
            note!(
                "--chunks {chunks} of {all} is enough for `{}`; give --chunks to start from more",
                comparison.verdict
            );
            return Ok(Some((shorter, comparison)));
        }
        chunks *= PREFIX_GROWTH;
    }
    Ok(None)
}
