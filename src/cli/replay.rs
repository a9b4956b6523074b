//! `pplfuzz replay`

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use serde::Serialize;

use super::sides::Runners;
use super::stored::BuildOptions;
use super::{Common, print};
use crate::case::Knob;
use crate::compare::{Harness, Replayed, Showing};
use crate::error::{Error, Exit, Result};
use crate::result::{Finding, Variant, Verdict};
use crate::store::{self, Stored, printable};
use crate::sys::terminal::{self, note, say};
use crate::target::{Build, Setup};

#[derive(Debug, Args)]
pub struct Arguments {
    /// Findings (a folder, its finding.json or its zip), corpora, or folders that hold them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    builds: BuildOptions,
    #[command(flatten)]
    runners: Runners,
    /// Where the finding's model is now. For a finding on a twin, it is tried too if the twin is clean
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// Write a JUnit report for CI
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
}

/// What became of one entry.
#[derive(Serialize)]
struct Row {
    path: String,
    verdict: Verdict,
    status: Status,
    /// The verdict that the finding was saved with.
    recorded: Option<Verdict>,
    runs: u32,
    /// For a clean result: the chance that a fault at the recorded rate would have stayed hidden.
    chance_missed: Option<f64>,
    message: String,
    #[serde(skip)]
    evidence: String,
    #[serde(skip)]
    time: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Finding,
    Clean,
    Skipped,
    Error,
}

pub fn run(mut arguments: Arguments) -> Result<Exit> {
    arguments.builds.runners = arguments.runners.clone();
    let entries = entries(&arguments.paths);
    if let Some(junit) = &arguments.junit {
        store::prepare_for(junit)?;
    }
    let setup = arguments.common.setup()?;
    let mut replayer = Replayer { arguments: &arguments, setup, harness: None, several: entries.len() > 1 };
    let (mut rows, mut interrupted) = (Vec::new(), false);
    for (path, found) in entries {
        let start = Instant::now();
        let row = match found.and_then(|()| replayer.replay(&path)) {
            Ok(row) => row,
            Err(Error::Interrupted) => {
                interrupted = true;
                break;
            }
            Err(error) if replayer.is_common_to_all(&error) => return Err(error),
            Err(Error::Unusable(cause)) => Row::unjudged(&path, Status::Skipped, cause),
            Err(error) => Row::unjudged(&path, Status::Error, error.to_string()),
        };
        match row.status {
            Status::Error => terminal::log(&format!("error: {}\n", row.message)),
            _ if arguments.common.json => {}
            Status::Finding => say!("{row}\n{}", row.evidence.trim_end()),
            _ => say!("{row}"),
        }
        rows.push(Row { time: start.elapsed(), ..row });
    }
    let count = |status| rows.iter().filter(|row| row.status == status).count();
    let [findings, clean, skipped, errors] =
        [Status::Finding, Status::Clean, Status::Skipped, Status::Error].map(count);
    if arguments.common.json {
        print::json(&serde_json::json!({ "cases": rows }));
    } else if replayer.several {
        say!("{} cases: {findings} with a fault, {clean} clean, {skipped} skipped, {errors} in error", rows.len());
    }
    if let Some(path) = &arguments.junit {
        store::write_named(path, junit(&rows)?.as_bytes())?;
    }
    Ok(match (interrupted, findings, errors, clean) {
        (true, ..) => Exit::Interrupted,
        (_, 1.., ..) => Exit::Finding,
        (_, _, 1.., _) => Exit::BadInput,
        (.., 0) => Exit::NothingCompared,
        _ => Exit::Clean,
    })
}

/// Every entry once, and each path that couldn't be searched with its error.
fn entries(paths: &[PathBuf]) -> Vec<(PathBuf, Result<()>)> {
    let mut entries = Vec::new();
    for path in paths {
        match store::stored_under(path) {
            // A campaign that found nothing leaves an empty folder, which is no mistake of the user's.
            Ok(found) if found.is_empty() => note!("{} holds no finding and no case", path.display()),
            Ok(found) => entries.extend(found.into_iter().map(|entry| (entry, Ok(())))),
            Err(error) => entries.push((path.clone(), Err(error))),
        }
    }
    let mut seen = HashSet::new();
    entries.retain(|(path, _)| seen.insert(path.canonicalize().unwrap_or(path.clone())));
    entries
}

struct Replayer<'a> {
    arguments: &'a Arguments,
    setup: Arc<Setup>,
    harness: Option<Harness>,
    several: bool,
}

impl Replayer<'_> {
    fn replay(&mut self, path: &Path) -> Result<Row> {
        let options = &self.arguments.builds;
        let load_options = options.trust.load_options(self.arguments.model.as_deref());
        let mut stored = Stored::open(path)?;
        if !stored.is_finding() {
            let case = stored.case(&load_options, &self.setup)?;
            let builds = options.builds_for_case(&case, &self.setup)?;
            return Ok(Row::new(path, &self.harness(builds).replay_case(&case)?, None, Vec::new()));
        }
        // A user's model can take minutes to hash and to run, which is what its twin spares.
        if self.arguments.model.is_none() {
            stored.forget_original();
        }
        let finding = options.trust.with_flags(stored.finding(&load_options, &self.setup)?);
        if self.several && finding.two_builds && options.build.is_some() {
            return Ok(Row::unjudged(path, Status::Skipped, "it takes --build-a and --build-b".into()));
        }
        let builds = options.builds(path, &finding, &self.setup)?;
        let mut caveats = absent_devices(&finding, &builds);
        let withheld = stored.withheld(&finding.minimal.case);
        caveats.extend((!withheld.is_empty()).then(|| format!("it ran without {}", withheld.join(" "))));
        let replayed = self.harness(builds).replay_variants(&finding, &[Variant::Amplified, Variant::Original])?;
        Ok(Row::new(path, &replayed, Some(&finding), caveats))
    }

    fn harness(&mut self, builds: [Arc<Build>; 2]) -> &mut Harness {
        let harness = self.harness.take().filter(|harness| harness.is_on(&builds));
        self.harness.insert(harness.unwrap_or_else(|| Harness::new(builds)))
    }

    /// A build on the command line that can't be opened would fail every entry in the same words.
    fn is_common_to_all(&self, error: &Error) -> bool {
        let options = &self.arguments.builds;
        let [a, b] = options.runners.of_sides(false);
        let named = [(a, &options.build), (a, &options.build_a), (b, &options.build_b)].into_iter();
        let mut failures = named.filter_map(|(runner, name)| {
            options.open_one(runner, name.as_ref()?, &Default::default(), &self.setup).err()
        });
        matches!(error, Error::Input(_)) && failures.any(|failure| failure.to_string() == error.to_string())
    }
}

/// A side that names no device takes whatever its build has, so it runs, but not where the fault was.
fn absent_devices(finding: &Finding, builds: &[Arc<Build>; 2]) -> Vec<String> {
    let case = &finding.minimal.case;
    let sides = finding.builds.iter().zip(builds).zip([&case.a, &case.b]);
    let on_devices = sides.filter(|(_, run)| !run.side.knobs.is(Knob::Devices, "none"));
    let mut absent = on_devices.filter_map(|((then, now), _)| {
        then.devices.iter().find(|old| old.is_gpu && !now.capabilities().gpus().any(|new| new.backend == old.backend))
    });
    absent
        .next()
        .map(|device| format!("it was found with {}, which this build lacks", device.name))
        .into_iter()
        .collect()
}

impl Row {
    fn unjudged(path: &Path, status: Status, message: String) -> Row {
        Row {
            path: path.to_string_lossy().into_owned(),
            verdict: Verdict::Skipped,
            status,
            recorded: None,
            runs: 0,
            chance_missed: None,
            message: printable(&message),
            evidence: String::new(),
            time: Duration::ZERO,
        }
    }

    /// `caveats` are the reasons to doubt a clean result.
    fn new(path: &Path, replayed: &Replayed, finding: Option<&Finding>, mut caveats: Vec<String>) -> Row {
        let recorded = finding.map(|finding| &finding.minimal).filter(|then| then.comparison.is_finding(&then.case));
        let variant = match replayed.variant {
            Variant::Minimal => "it",
            Variant::Amplified => "the amplified case",
            Variant::StandIn => "the case on the twin",
            Variant::Original => "the case on the original model",
        };
        if replayed.verdict() == Verdict::Indistinguishable {
            caveats.push("the tool engine doesn't see the last bits".into());
        }
        let (status, message) = match (&replayed.showing, recorded) {
            (Showing::Skipped(reason), _) => (Status::Skipped, reason.clone()),
            (Showing::Clean, None) => (Status::Clean, "no fault shows".into()),
            (Showing::Clean, Some(then)) => {
                let (runs, rate) = (replayed.runs, then.rate);
                let mut parts = vec![format!(
                    "the fault doesn't show in {runs} run{}; when saved, it showed in {} of {}",
                    if runs == 1 { "" } else { "s" },
                    rate.hits,
                    rate.runs
                )];
                if rate.is_flaky() && rate.hits > 0 {
                    parts.push(format!("the chance to have missed it is {:.2}%", replayed.chance_missed * 100.0));
                }
                parts.extend(caveats.iter().map(|caveat| format!("but {caveat}")));
                (Status::Clean, parts.join("; "))
            }
            (_, None) => (Status::Finding, "a fault shows".into()),
            (Showing::Fault, _) if replayed.runs == 1 => (Status::Finding, "it shows again".into()),
            (Showing::Fault, _) => (Status::Finding, format!("{variant} shows again, in run {}", replayed.runs)),
            (Showing::OtherFault, Some(then)) => {
                let detail = then.comparison.failure().map(|failure| format!(" ({failure})")).unwrap_or_default();
                let then = then.comparison.verdict;
                (Status::Finding, format!("{variant} shows another kind of fault than the recorded `{then}`{detail}"))
            }
        };
        Row {
            verdict: replayed.verdict(),
            recorded: finding.map(|finding| finding.minimal.comparison.verdict),
            runs: replayed.runs,
            chance_missed: recorded.filter(|_| status == Status::Clean).map(|_| replayed.chance_missed),
            evidence: print::evidence(&replayed.comparison),
            ..Row::unjudged(path, status, message)
        }
    }
}

impl std::fmt::Display for Row {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:<10} {}: {}", self.verdict, printable(&self.path), self.message)
    }
}

fn junit(rows: &[Row]) -> Result<String> {
    let mut suite = TestSuite::new("replay");
    for row in rows {
        let mut status = match row.status {
            Status::Clean => TestCaseStatus::success(),
            Status::Skipped => TestCaseStatus::skipped(),
            Status::Finding => TestCaseStatus::non_success(NonSuccessKind::Failure),
            Status::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        };
        status.set_message(store::without_home(&row.message));
        if row.status == Status::Finding {
            status.set_type(row.verdict.name()).set_description(store::without_home(&row.evidence));
        }
        let mut case = TestCase::new(store::without_home(&row.path), status);
        case.set_classname("pplfuzz.replay").set_time(row.time);
        suite.add_test_case(case);
    }
    let mut report = Report::new("pplfuzz");
    report.set_time(rows.iter().map(|row| row.time).sum()).add_test_suite(suite);
    report.to_string().map_err(|cause| Error::Input(format!("can't write the JUnit report: {cause}")))
}
