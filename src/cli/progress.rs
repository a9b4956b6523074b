//! What `fuzz` and `shrink` share: where findings go, the live status, and the closing summary.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;

use super::print;
use crate::case::{Relation, Side};
use crate::error::{Error, Exit, IoContext, Result};
use crate::generate::Length;
use crate::model::WeightType;
use crate::report::campaign::{self, CampaignPage, CoverageRow, IndexEntry};
use crate::result::Finding;
use crate::search::{Search, Totals};
use crate::store::Findings;
use crate::sys::terminal::{self, StatusLine, note, say};
use crate::target::Build;
use crate::triage::{Event, TriageOptions};

const STATUS_PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug, Args)]
pub struct KeepArguments {
    /// How long to shrink each finding
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    shrink_time: Duration,
    /// Where findings go
    #[arg(long, value_name = "DIR", default_value = "crashes")]
    out: PathBuf,
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let time = text
        .parse()
        .map(Duration::from_secs)
        .or_else(|_| humantime::parse_duration(text))
        .map_err(|e| e.to_string())?;
    if time > Duration::from_secs(366 * 24 * 3600) { Err("that is over a year".into()) } else { Ok(time) }
}

impl KeepArguments {
    pub fn open(&self, seed: u64, max_findings: usize, sides: [Side; 2]) -> Result<TriageOptions> {
        Ok(TriageOptions {
            findings: Findings::open(&self.out)?,
            shrink_time: self.shrink_time,
            max_findings,
            seed,
            sides,
        })
    }
}

pub struct Progress<'a> {
    options: &'a TriageOptions,
    builds: Vec<String>,
    search: Option<&'a Search>,
    start: Instant,
    json: bool,
    totals: Totals,
    status: StatusLine,
    last_shown: Instant,
    first_comparison: Option<Duration>,
    first_minimal: Option<Duration>,
    log: Option<(PathBuf, std::io::Result<BufWriter<File>>)>,
}

impl<'a> Progress<'a> {
    pub fn new(options: &'a TriageOptions, builds: &[Arc<Build>; 2], start: Instant, json: bool) -> Progress<'a> {
        let mut builds: Vec<String> = builds.iter().map(|build| build.name.clone()).collect();
        builds.dedup();
        let (totals, status) = (Totals::default(), StatusLine::start());
        Progress {
            options,
            builds,
            search: None,
            start,
            json,
            totals,
            status,
            last_shown: start,
            first_comparison: None,
            first_minimal: None,
            log: None,
        }
    }

    /// Lists all that the search could cover, so that the summary shows what it didn't.
    pub fn of_search(mut self, search: &'a Search, log: Option<&Path>) -> Result<Progress<'a>> {
        let zero = |name: &str| (name.to_owned(), 0);
        self.totals.relations.extend(search.space.relations.iter().map(|relation| zero(relation.name())));
        self.totals.lengths.extend(search.space.lengths(false).into_iter().map(|length| zero(length.name())));
        self.totals.families.extend(search.families.iter().map(|family| zero(family)));
        self.totals.weights.extend(
            WeightType::ALL.iter().filter(|_| search.models.is_none()).map(|weights| zero(&weights.to_string())),
        );
        if let Some(path) = log {
            self.log = Some((path.to_owned(), Ok(BufWriter::new(File::create(path).cannot("write", path)?))));
        }
        Ok(Progress { search: Some(search), ..self })
    }

    pub fn observe(&mut self, event: Option<Event>) {
        match &event {
            Some(Event::Compared(record)) => {
                self.first_comparison.get_or_insert(self.start.elapsed());
                if let Some((_, log)) = &mut self.log
                    && let Ok(file) = log
                    && let Err(error) = writeln!(file, "{}", json!(record))
                {
                    *log = Err(error);
                }
            }
            Some(Event::Found { path, finding, replaces }) => {
                let heading =
                    replaces.as_ref().map(|larger| format!("smaller than {}, which it replaces", larger.display()));
                self.announce(path, finding, heading);
            }
            Some(Event::Repeated { path, finding }) if !self.totals.has(path) => {
                self.announce(path, finding, Some("saved by an earlier run, and met again".into()));
            }
            Some(Event::Minimal) => self.first_minimal = self.first_minimal.or(Some(self.start.elapsed())),
            Some(Event::Unconfirmed(path)) => {
                note!("a case didn't show again in fresh processes; it is in {}", path.display())
            }
            _ => {}
        }
        event.into_iter().for_each(|event| self.totals.add(event));
        if self.last_shown.elapsed() >= STATUS_PERIOD {
            self.last_shown = Instant::now();
            self.status.show(self.status_line());
        }
    }

    fn announce(&self, path: &Path, finding: &Finding, remark: Option<String>) {
        let text = print::finding(path, finding, remark);
        if self.json { terminal::log(&format!("{text}\n")) } else { say!("{text}") }
    }

    fn status_line(&self) -> String {
        let Totals { comparisons, findings, busy, .. } = &self.totals;
        let elapsed = self.start.elapsed();
        let mut parts = Vec::new();
        if let Some(search) = self.search {
            let of = search.runs.map(|runs| format!(" of {runs}")).unwrap_or_default();
            parts.push(format!("{comparisons}{of} comparisons, {:.1}/s", *comparisons as f64 / elapsed.as_secs_f64()));
            let left = search.time.map(|time| Duration::from_secs(time.saturating_sub(elapsed).as_secs()));
            parts.extend(left.map(|left| format!("{} left", humantime::format_duration(left))));
            parts.push(print::counted(findings.len() as u64, "finding"));
        }
        parts.extend(busy.values().cloned());
        parts.join(" | ")
    }

    fn coverage(&self) -> Vec<CoverageRow> {
        let Totals { verdicts, relations, families, weights, lengths, .. } = &self.totals;
        let row = |title: &str, counts: &crate::search::Counts| CoverageRow {
            title: title.into(),
            counts: counts.clone().into_iter().collect(),
        };
        let mut lengths = row("chunk tokens", lengths);
        lengths.counts.sort_by_key(|(name, _)| Length::ALL.iter().position(|length| length.name() == name));
        vec![
            row("verdicts", verdicts),
            row("relations", relations),
            row("families", families),
            row("weights", weights),
            lengths,
        ]
    }

    fn notes(&self, search: &Search) -> Vec<String> {
        let Totals { skipped, dropped, unloadable, unconfirmed, repeats, .. } = &self.totals;
        let mut notes: Vec<String> = Vec::new();
        for (build, families) in unloadable {
            notes.push(format!("{build} can't load {}", Vec::from_iter(families.iter().cloned()).join(", ")));
        }
        if search.space.relations != [Relation::Given] {
            let mut absent = std::collections::BTreeMap::<String, Vec<&str>>::new();
            for relation in Relation::derived() {
                search
                    .space
                    .obstacle(*relation)
                    .into_iter()
                    .for_each(|why| absent.entry(why).or_default().push(relation.name()));
            }
            notes.extend(absent.into_iter().map(|(why, names)| format!("not run, since {why}: {}", names.join(", "))));
        }
        notes.extend(
            skipped.iter().map(|(reason, count)| format!("{} not compared: {reason}", print::counted(*count, "case"))),
        );
        let counts = [
            (*dropped, "generated model", "dropped, for failing on a plain text on every build"),
            (*unconfirmed, "case", "unconfirmed, for never showing again"),
            (*repeats, "hit", "of a cause that was known already"),
        ];
        notes.extend(
            counts
                .iter()
                .filter(|(count, ..)| *count > 0)
                .map(|(count, noun, rest)| format!("{} {rest}", print::counted(*count, noun))),
        );
        notes
    }

    /// Prints the summary, whatever ended the campaign, and gives the exit code.
    pub fn finish(mut self, ending: Result<()>) -> Result<Exit> {
        let nothing_done = self.totals.comparisons == 0 && self.totals.findings.is_empty();
        if nothing_done
            && !matches!(ending, Ok(()) | Err(Error::Interrupted))
            && !(self.json && matches!(ending, Err(Error::Unusable(_))))
        {
            return ending.map(|()| Exit::NothingCompared);
        }
        self.status.clear();
        // A job may have met a finding just as another replaced it.
        self.totals.findings.retain(|(path, _)| path.exists());
        let (seconds, seed, totals) = (self.start.elapsed().as_secs_f64(), self.options.seed, &self.totals);
        let (coverage, notes) = (self.coverage(), self.search.map(|search| self.notes(search)).unwrap_or_default());
        if self.json {
            let finding = |(path, finding): &(PathBuf, Arc<Finding>)| {
                let Finding { minimal, cause, origin, .. } = &**finding;
                json!({
                    "path": path.to_string_lossy(), "verdict": minimal.comparison.verdict, "chunk_tokens": minimal.case.chunk_tokens(),
                    "cause": cause, "relation": minimal.case.relation, "found_after_seconds": origin.seconds,
                })
            };
            print::json(&json!({
                "seed": seed, "comparisons": totals.comparisons, "seconds": seconds,
                "findings": totals.findings.iter().map(finding).collect::<Vec<_>>(),
                "unconfirmed": totals.unconfirmed, "dropped_models": totals.dropped, "skipped": totals.skipped,
                "unloadable": totals.unloadable,
                "coverage": {
                    "verdicts": totals.verdicts, "relations": totals.relations, "families": totals.families,
                    "weights": totals.weights, "chunk_tokens": totals.lengths,
                },
                "timing": {
                    "first_comparison": self.first_comparison.map(|time| time.as_secs_f64()),
                    "first_minimal": self.first_minimal.map(|time| time.as_secs_f64()),
                    "decoding_for_findings": totals.decoding_for_findings.as_secs_f64(),
                    "workers": crate::target::profile::seconds(),
                    "searching": totals.searching.as_secs_f64(), "decoding": totals.decoding.as_secs_f64(),
                },
            }));
        } else if self.search.is_some() {
            say!("{}", print::summary(totals, seed, seconds, &coverage, &notes));
        }
        let mut written = Ok(());
        if let Some((path, log)) = self.log.take() {
            written = log.and_then(|mut file| file.flush()).cannot("write", path);
        }
        if self.search.is_some() {
            written = written.and(self.write_index(seconds, coverage, notes));
        }
        match ending {
            // A build with a finding is bad, and `git bisect run` must not skip it.
            Err(Error::Unusable(cause)) if !self.totals.findings.is_empty() => note!("the search ended early: {cause}"),
            other => other?,
        }
        written?;
        Ok(match (self.totals.findings.is_empty(), nothing_done) {
            (false, _) => Exit::Finding,
            (true, false) => Exit::Clean,
            (true, true) => Exit::NothingCompared,
        })
    }

    /// Lists every finding in the folder, earlier runs' too.
    fn write_index(&self, seconds: f64, coverage: Vec<CoverageRow>, notes: Vec<String>) -> Result<()> {
        let entries = self.options.findings.known().into_iter().map(|known| IndexEntry {
            folder: known.path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            verdict: known.verdict,
            chunk_tokens: known.chunk_tokens,
            cause: known.cause,
        });
        let (seed, comparisons, builds) = (self.options.seed, self.totals.comparisons, self.builds.clone());
        let page = CampaignPage { seed, comparisons, seconds, builds, findings: entries.collect(), coverage, notes };
        self.options.findings.write_file("index.html", campaign::index(&page)).map(drop)
    }
}
