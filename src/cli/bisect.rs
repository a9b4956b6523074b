//! `pplfuzz bisect`

use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;
use serde::Serialize;

use super::stored::{self, BuildOptions, Trust};
use super::{Common, print};
use crate::compare::{Harness, Showing};
use crate::error::{Error, Exit, Result, bad_input};
use crate::explain::{Bisection, State};
use crate::result::Finding;
use crate::result::Verdict;
use crate::store::printable;
use crate::sys::terminal::{note, say};
use crate::target::{Build, Runner, Setup};

#[derive(Debug, Args)]
pub struct Arguments {
    /// A finding's folder or zip
    finding: PathBuf,
    /// Builds in order, the good end first
    #[arg(required = true, value_name = "BUILD")]
    builds: Vec<String>,
    /// A good build to compare each one with, which a two-build finding needs
    #[arg(long, value_name = "BUILD")]
    reference: Option<String>,
    /// The side of the finding that runs on the reference [default: the one that ran on that build, or else a]
    #[arg(long, value_name = "SIDE", value_parser = ["a", "b"], requires = "reference")]
    reference_side: Option<String>,
    /// Where the finding's model is now, if it has moved
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// Reach every build through a command such as "ssh board"
    #[arg(long, value_name = "COMMAND")]
    runner: Option<Runner>,
    #[command(flatten)]
    trust: Trust,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Tested<'a> {
    build: &'a str,
    state: State,
    /// The verdict, or why the build was skipped.
    detail: String,
}

#[derive(Serialize)]
struct Outcome<'a> {
    first_bad: Option<&'a str>,
    last_good: Option<&'a str>,
    /// Skipped builds, any of which may be the first bad one.
    undecided: Vec<&'a str>,
    tested: Vec<Tested<'a>>,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    let setup = arguments.common.setup()?;
    let mut finding = arguments.trust.load(&arguments.finding, arguments.model.as_deref(), &setup)?;
    // A typing mistake should end the command, and not pass for a build that can't run the case.
    let missing = match &arguments.runner {
        Some(runner) => runner.first_missing(&arguments.builds, &setup)?,
        None => Build::first_missing(&arguments.builds),
    };
    if let Some(name) = missing {
        bad_input!("there is no build {name}");
    }
    let mut options = BuildOptions::default();
    options.runners.runner_a = arguments.runner.clone();
    let reference = open_reference(&arguments, &finding, &options, &setup)?;

    let name = |place: usize| arguments.builds[place].as_str();
    let mut tested = Vec::new();
    let bisection = Bisection::search(arguments.builds.len(), |place| {
        let (state, detail) = test(name(place), reference.as_ref(), &mut finding, &options, &setup)?;
        if !arguments.common.json {
            say!("{state:<8}{}: {}", name(place), printable(&detail));
        }
        tested.push(Tested { build: name(place), state, detail });
        Ok(state)
    })?;
    let outcome = Outcome {
        first_bad: bisection.first_bad.map(name),
        last_good: bisection.last_good.map(name),
        undecided: bisection.undecided.map(name).collect(),
        tested,
    };
    if arguments.common.json {
        print::json(&outcome);
    } else {
        say!("{}", outcome.conclusion());
    }
    Ok(match (outcome.first_bad, outcome.last_good) {
        (Some(_), _) => Exit::Finding,
        (None, Some(_)) => Exit::Clean,
        (None, None) => Exit::NothingCompared,
    })
}

/// The reference, after the side that it runs: 0 for A and 1 for B.
fn open_reference(
    arguments: &Arguments,
    finding: &Finding,
    options: &BuildOptions,
    setup: &Arc<Setup>,
) -> Result<Option<(usize, Arc<Build>)>> {
    let name = match (&arguments.reference, finding.two_builds) {
        (Some(name), true) => name,
        (None, true) => {
            bad_input!("{} was found on two builds; name a good one with --reference", arguments.finding.display())
        }
        (unused, false) => {
            unused.iter().for_each(|_| note!("the finding compares a build with itself, so --reference isn't used"));
            return Ok(None);
        }
    };
    let case = &finding.minimal.case;
    let open =
        |side: usize| options.open_one(options.runners.runner_a.as_ref(), name, &[&case.a, &case.b][side].side, setup);
    let side = match arguments.reference_side.as_deref() {
        Some(side) => usize::from(side == "b"),
        None => {
            let was_on = |side: usize, build: &Build| finding.builds[side].sha256 == build.info().sha256;
            usize::from(open(1).is_ok_and(|build| was_on(1, &build) && !was_on(0, &build)))
        }
    };
    Ok(Some((side, open(side)?)))
}

fn test(
    name: &str,
    reference: Option<&(usize, Arc<Build>)>,
    finding: &mut Finding,
    options: &BuildOptions,
    setup: &Arc<Setup>,
) -> Result<(State, String)> {
    let case = &finding.minimal.case;
    let open = |side: usize| match reference {
        Some((own, build)) if *own == side => Ok(build.clone()),
        _ => options.open_one(options.runners.runner_a.as_ref(), name, &[&case.a, &case.b][side].side, setup),
    };
    let builds = match open(0).and_then(|a| Ok([a, open(1)?])) {
        Err(Error::Input(cause) | Error::Unusable(cause)) => return Ok((State::Skipped, cause)),
        builds => builds?,
    };
    stored::relabel(finding, &builds);
    let mut harness = Harness::new(builds);
    let replayed = harness.replay(finding)?;
    let (verdict, runs) = (replayed.verdict(), replayed.runs);
    Ok(match replayed.showing {
        Showing::Fault => (State::Bad, verdict.to_string()),
        Showing::Clean if replayed.chance_missed > 0.0 && runs > 1 => {
            let chance = replayed.chance_missed * 100.0;
            (State::Good, format!("{verdict} in {runs} runs; the chance to have missed the fault is {chance:.1}%"))
        }
        Showing::Clean => (State::Good, verdict.to_string()),
        // Any two builds may round differently, and that is not the fault that is looked for.
        Showing::OtherFault if verdict == Verdict::Rounding => (State::Good, verdict.to_string()),
        // One fault may give wrong logits on one build and NaN on the next.
        Showing::OtherFault
            if verdict <= Verdict::NonFinite && finding.minimal.comparison.verdict <= Verdict::NonFinite =>
        {
            (State::Bad, verdict.to_string())
        }
        Showing::OtherFault if harness.fails_on_plain_text(&finding.minimal.case, &replayed.comparison)? => {
            (State::Bad, format!("{verdict}, even on a plain text"))
        }
        Showing::OtherFault => (State::Skipped, format!("it shows another fault ({verdict}), which may hide this one")),
        Showing::Skipped(cause) => (State::Skipped, cause),
    })
}

impl Outcome<'_> {
    fn conclusion(&self) -> String {
        let undecided = self.undecided.join(", ");
        match (self.first_bad, self.last_good, undecided.is_empty()) {
            (None, None, _) => "no build could run the case".into(),
            (None, Some(_), true) => "no bad build: the last one is good".into(),
            (None, Some(good), false) => format!("no bad build up to {good}; skipped after it: {undecided}"),
            (Some(bad), None, true) => {
                format!(
                    "first bad build: {bad}\nIt is the first one given, so the fault may be older. The good end goes first."
                )
            }
            (Some(bad), Some(good), true) => format!("first bad build: {bad}\nlast good build: {good}"),
            (Some(bad), good, false) => format!(
                "first bad build: {bad}\nlast good build: {}\nThe fault may have come with a skipped build: {undecided}",
                good.unwrap_or("none")
            ),
        }
    }
}
