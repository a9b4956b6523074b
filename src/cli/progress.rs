//! What `fuzz` and `shrink` share: where findings go, the live status, and the closing summary.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;

use super::advice::Advice;
use super::compiling::Compiling;
use super::print;
use crate::case::{ParsedSide, Relation, Side};
use crate::error::{Error, Exit, IoContext, Result};
use crate::generate::Length;
use crate::learn::LeftOut;
use crate::report::campaign::{self, CampaignPage, CoverageRow, Entry};
use crate::result::{Finding, Status};
use crate::search::{Catalog, Search, Totals};
use crate::store::{self, Findings};
use crate::sys::terminal::{self, StatusLine, note, say};
use crate::target::Build;
use crate::triage::{Doubt, Event, Listed, TriageOptions};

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
            base: None,
            known: Vec::new(),
            any_relation: false,
        })
    }
}

pub struct Progress<'a> {
    options: &'a TriageOptions,
    builds: Vec<String>,
    search: Option<&'a Search>,
    start: Instant,
    /// When the builds were open, from which a search's time counts.
    ready: Instant,
    json: bool,
    /// What a clean result would leave untested.
    pub warnings: Vec<String>,
    /// Notes for the summary.
    pub remarks: Vec<String>,
    /// The pasted command that a search started from.
    pub command: Option<ParsedSide>,
    /// Where the Markdown goes.
    pub summary: Option<PathBuf>,
    totals: Totals,
    compiling: Option<Compiling>,
    status: StatusLine,
    last_shown: Instant,
    first_comparison: Option<Duration>,
    first_minimal: Option<Duration>,
    log: Option<(PathBuf, std::io::Result<BufWriter<File>>)>,
}

impl<'a> Progress<'a> {
    pub fn new(options: &'a TriageOptions, builds: &[Arc<Build>; 2], start: Instant, json: bool) -> Progress<'a> {
        let mut builds: Vec<String> = builds.iter().chain(&options.base).map(|build| build.name.clone()).collect();
        builds.dedup();
        let (totals, status) = (Totals::default(), StatusLine::start());
        Progress {
            options,
            builds,
            search: None,
            start,
            ready: start,
            json,
            warnings: Vec::new(),
            remarks: Vec::new(),
            command: None,
            summary: None,
            totals,
            compiling: None,
            status,
            last_shown: start,
            first_comparison: None,
            first_minimal: None,
            log: None,
        }
    }

    /// Lists all that the search could cover, so that the summary shows what it didn't.
    pub fn of_search(mut self, search: &'a Search, ready: Instant, log: Option<&Path>) -> Result<Progress<'a>> {
        let zero = |name: &str| (name.to_owned(), 0);
        self.totals.relations.extend(search.space.relations.iter().map(|relation| zero(relation.name())));
        self.totals.lengths.extend(search.lengths().into_iter().map(|length| zero(length.name())));
        self.totals.families.extend(search.families.iter().map(|family| zero(family.name())));
        self.totals.stretches.extend(search.stretches().into_iter().map(|stretch| zero(stretch.name())));
        self.totals.weights.extend(
            search.aim.types.iter().filter(|_| search.models.is_none()).map(|weights| zero(&weights.to_string())),
        );
        if let Some(path) = log {
            self.log = Some((path.to_owned(), Ok(BufWriter::new(File::create(path).cannot("write", path)?))));
        }
        Ok(Progress { search: Some(search), ready, ..self })
    }

    pub fn watch_shaders(&mut self, cache: &Path) {
        self.compiling = Some(Compiling::watch(cache));
    }

    pub fn observe(&mut self, event: Option<Event>) {
        self.compiling.iter_mut().for_each(Compiling::look_if_due);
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
            Some(Event::Found(listed)) => self.announce(listed),
            Some(Event::Repeated(listed)) if !self.totals.has(&listed.path) => self.announce(listed),
            Some(Event::Minimal) => self.first_minimal = self.first_minimal.or(Some(self.start.elapsed())),
            Some(Event::Unconfirmed { path, doubt }) => {
                let why = match doubt {
                    Doubt::NotShownAgain => "didn't show again in fresh processes",
                    Doubt::CutOff => "was left unconfirmed when the run ended",
                    Doubt::CutOffOnBase => "whose fault the base has was left unconfirmed when the run ended",
                };
                note!("a case {why}; it is in {}", path.display())
            }
            _ => {}
        }
        event.into_iter().for_each(|event| self.totals.add(event));
        if self.last_shown.elapsed() >= STATUS_PERIOD {
            self.last_shown = Instant::now();
            self.status.show(self.status_line());
        }
    }

    /// A search may go on for hours, and ends with a table, so it only mentions a finding as it comes.
    fn announce(&self, listed: &Listed) {
        match self.search {
            Some(_) => terminal::log(&format!("{}\n", print::finding_line(listed))),
            None if self.json => terminal::log(&format!("{}\n", print::finding(listed))),
            None => say!("{}", print::finding(listed)),
        }
    }

    fn status_line(&self) -> String {
        let Totals { comparisons, findings, busy, .. } = &self.totals;
        let elapsed = self.start.elapsed();
        let mut parts = Vec::new();
        if let Some(search) = self.search {
            let of = search.runs.map(|runs| format!(" of {runs}")).unwrap_or_default();
            parts.push(format!("{comparisons}{of} comparisons, {:.1}/s", *comparisons as f64 / elapsed.as_secs_f64()));
            let left = search.time.map(|time| Duration::from_secs(time.saturating_sub(self.ready.elapsed()).as_secs()));
            parts.extend(left.map(|left| format!("{} left", humantime::format_duration(left))));
            parts.push(print::counted(findings.len() as u64, "finding"));
        }
        parts.extend(self.compiling.iter().filter(|it| it.is_going_on).map(|_| "compiling shaders".into()));
        parts.extend(busy.values().cloned());
        parts.join(" | ")
    }

    fn coverage(&self) -> Vec<CoverageRow> {
        let Totals { verdicts, relations, families, weights, lengths, stretches, .. } = &self.totals;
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
            row("stretches", stretches),
        ]
    }

    /// The build's architectures that had no comparison, though they might have.
    fn unreached(&self) -> Vec<String> {
        let uncompared = self.totals.learned.iter().filter(|family| !self.totals.families.contains_key(*family));
        self.search
            .iter()
            .flat_map(|search| &search.catalog)
            .flat_map(Catalog::unlearned)
            .chain(uncompared.cloned())
            .collect()
    }

    fn notes(&self, search: &Search) -> Vec<String> {
        let Totals { skipped, dropped, unloadable, not_shown_again, repeats, .. } = &self.totals;
        let mut notes = self.remarks.clone();
        let unreached = self.unreached().len() as u64;
        notes.extend((unreached > 0).then(|| {
            format!("{} of the build had no turn; a longer run reaches them", print::counted(unreached, "architecture"))
        }));
        for (is_causal, why) in
            [(true, "no model could be made of them (`model list --build` says why)"), (false, "they are not causal")]
        {
            let left_out =
                self.totals.left_out.iter().filter(|(_, cause)| is_causal != (**cause == LeftOut::NotCausal));
            let names = Vec::from_iter(left_out.map(|(name, _)| name.as_str()));
            notes.extend((!names.is_empty()).then(|| format!("left out, since {why}: {}", names.join(", "))));
        }
        for (build, families) in unloadable {
            notes.push(format!("{build} can't load {}", Vec::from_iter(families.iter().cloned()).join(", ")));
        }
        if search.space.relations != [Relation::Given] {
            let mut absent = BTreeMap::<String, Vec<&str>>::new();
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
        let Totals { checked_nodes, unchecked_nodes, races, raced_chunks, .. } = &self.totals;
        notes.extend(self.compiling.as_ref().and_then(Compiling::remark));
        notes.extend((races.runs > 0).then(|| {
            format!(
                "{} of {} cases that press for races showed a fault, over {raced_chunks} chunks",
                races.hits, races.runs
            )
        }));
        notes.extend(
            (*checked_nodes > 0)
                .then(|| format!("{checked_nodes} graph nodes audited, and {unchecked_nodes} that couldn't be")),
        );
        let counts = [
            (*dropped, "generated model", "dropped, for overflowing on a plain text"),
            (*not_shown_again, "case", "unconfirmed, for never showing again"),
            (*repeats, "hit", "of a bug that had a finding already"),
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
        // A job may have met a finding just as another moved it.
        self.totals.findings.retain(|listed| listed.path.exists());
        self.totals.rank_findings();
        if let untried @ 1.. = self.totals.untried {
            let cases = print::counted(untried, "suspect case");
            self.warnings
                .push(format!("{cases} could not be confirmed in time; `pplfuzz replay` runs what is in unconfirmed/"));
        }
        let page = self.page();
        let mut written = Ok(());
        if let Some((path, log)) = self.log.take() {
            written = log.and_then(|mut file| file.flush()).cannot("write", path);
        }
        let index = self.search.map(|_| self.options.findings.write_file("index.html", campaign::index(&page)));
        if let Some(path) = &self.summary {
            written = written.and(store::write_named(path, campaign::summary(&page).as_bytes()));
        }
        let new: Vec<&Listed> = self.totals.findings.iter().filter(|listed| listed.status == Status::New).collect();
        if let ([only], Some(_)) = (&new[..], self.search) {
            terminal::log(&format!("{}\n", print::finding(only)));
        }
        if self.json {
            print::json(&self.as_json(page.seconds));
        } else if let Some(index) = &index {
            say!("{}", print::summary(&self.totals, &page, index.as_deref().ok()));
            self.advice().iter().flat_map(Advice::lines).for_each(|line| say!("{}", store::printable(&line)));
        }
        match ending {
            // A build with a finding is bad, and `git bisect run` must not skip it.
            Err(Error::Unusable(cause)) if !new.is_empty() => note!("the search ended early: {cause}"),
            other => other?,
        }
        written.and(index.transpose())?;
        Ok(match (new.is_empty(), self.totals.with_logits) {
            (false, _) => Exit::Finding,
            // A suspect that there was no time for is not a clean result.
            (true, 1..) if self.totals.untried > 0 => Exit::NothingCompared,
            (true, 1..) => match self.search.and_then(|search| search.missed_aim(&self.totals)) {
                Some(missed) => {
                    note!("the aim was not tested: {missed}");
                    Exit::NothingCompared
                }
                None => Exit::Clean,
            },
            (true, 0) => {
                self.search.inspect(|_| note!("nothing was tested: no case gave logits on both sides"));
                Exit::NothingCompared
            }
        })
    }

    fn advice(&self) -> Option<Advice> {
        Advice::from(&self.totals.findings, self.command.as_ref()?)
    }

    fn page(&self) -> CampaignPage {
        let met = &self.totals.findings;
        let status = |path: &Path| met.iter().find(|listed| listed.path == path).map(|listed| listed.status);
        let in_folder = self.search.map(|_| self.options.findings.outlines()).unwrap_or_default();
        let in_folder =
            in_folder.into_iter().map(|(path, finding)| (Entry::new(&path, &finding, status(&path)), finding));
        CampaignPage {
            seed: self.options.seed,
            comparisons: self.totals.comparisons,
            seconds: self.start.elapsed().as_secs_f64(),
            builds: self.builds.clone(),
            findings: met.iter().map(|listed| Entry::new(&listed.path, &listed.finding, Some(listed.status))).collect(),
            sections: campaign::sections(in_folder.collect()),
            coverage: self.coverage(),
            warnings: self.warnings.clone(),
            notes: self.search.map(|search| self.notes(search)).unwrap_or_default(),
        }
    }

    fn as_json(&self, seconds: f64) -> serde_json::Value {
        let totals = &self.totals;
        let finding = |Listed { path, finding, status }: &Listed| {
            let Finding { minimal, cause, origin, .. } = &**finding;
            json!({
                "path": path.to_string_lossy(), "status": status, "title": finding.title(),
                "signature": finding.signature().to_string(), "verdict": minimal.comparison.verdict,
                "chunk_tokens": minimal.case.chunk_tokens(), "cause": cause, "relation": minimal.case.relation,
                "found_after_seconds": origin.seconds,
            })
        };
        json!({
            "seed": self.options.seed, "comparisons": totals.comparisons, "seconds": seconds,
            "findings": totals.findings.iter().map(finding).collect::<Vec<_>>(),
            "unconfirmed": totals.unconfirmed, "dropped_models": totals.dropped, "skipped": totals.skipped,
            "left_out": BTreeMap::from_iter(totals.left_out.iter().map(|(name, cause)| (name, cause.to_string()))),
            "unreached": self.unreached(),
            "unloadable": totals.unloadable, "warnings": self.warnings, "advice": self.advice(),
            "coverage": {
                "verdicts": totals.verdicts, "relations": totals.relations, "families": totals.families,
                "weights": totals.weights, "chunk_tokens": totals.lengths, "stretches": totals.stretches,
                "nodes": { "checked": totals.checked_nodes, "unchecked": totals.unchecked_nodes },
                "races": { "cases": totals.races.runs, "hits": totals.races.hits, "chunks": totals.raced_chunks },
            },
            "timing": {
                "first_comparison": self.first_comparison.map(|time| time.as_secs_f64()),
                "first_minimal": self.first_minimal.map(|time| time.as_secs_f64()),
                "decoding_for_findings": totals.decoding_for_findings.as_secs_f64(),
                "learning": totals.learning.as_secs_f64(),
                "compiling_shaders": self.compiling.as_ref().map(|it| it.time.as_secs_f64()),
                "workers": crate::target::profile::seconds(),
                "searching": totals.searching.as_secs_f64(), "decoding": totals.decoding.as_secs_f64(),
            },
        })
    }
}
