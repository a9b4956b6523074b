//! `pplfuzz corpus`

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, Subcommand};
use serde::Serialize;

use super::compare::require_compared;
use super::sides::SideArguments;
use super::{Common, print};
use crate::case::fingerprint;
use crate::compare::{Harness, Mode};
use crate::error::{Error, Exit, IoContext, Result, bad_input};
use crate::result::{Evidence, Finding};
use crate::search;
use crate::store::{self, Corpus, Coverage, Entry, Fault, LoadOptions, Stored, printable};
use crate::sys::interrupt;
use crate::sys::terminal::{self, note, say};
use crate::target::Setup;

#[derive(Debug, Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Promote findings, or a text with two sides, to regression entries
    Add(Box<Add>),
    /// Keep the fewest cases that have the same coverage, and a finding of every bug
    Min(Min),
    /// Join corpora and findings without duplicates, and leave them as they are
    Merge(Merge),
}

#[derive(Debug, Args)]
struct Add {
    /// The corpus, which is made if it isn't there
    #[arg(value_name = "CORPUS")]
    corpus: PathBuf,
    /// Findings, or folders that hold them
    #[arg(value_name = "FINDING", required_unless_present = "file")]
    #[arg(conflicts_with_all = ["file", "model", "a", "b", "expect", "flags"])]
    findings: Vec<PathBuf>,
    /// A text to run on --a and --b, as `compare` would
    #[arg(short, long, value_name = "TEXT")]
    file: Option<PathBuf>,
    #[command(flatten)]
    sides: SideArguments,
    #[command(flatten)]
    common: Common,
}

#[derive(Debug, Args)]
struct Min {
    #[arg(value_name = "CORPUS")]
    corpus: PathBuf,
    /// Where the entries' model is now, if it has moved
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// Say what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
struct Merge {
    /// The corpus to merge into, which is made if it isn't there
    #[arg(value_name = "CORPUS")]
    corpus: PathBuf,
    /// Corpora, findings, or folders that hold them
    #[arg(value_name = "SOURCE", required = true)]
    sources: Vec<PathBuf>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    match arguments.action {
        Action::Add(add) => add.run(),
        Action::Min(min) => min.run(),
        Action::Merge(merge) => merge.run(),
    }
}

/// What `add` and `merge` did. One broken source doesn't keep the others out.
#[derive(Default, Serialize)]
struct Tally {
    added: Vec<String>,
    /// Those that the corpus had already, or had no room for.
    left_out: usize,
    errors: usize,
}

impl Tally {
    fn record(&mut self, result: Result<Option<PathBuf>>) -> Result<()> {
        match self.survive(result)? {
            Some(Some(path)) => self.added.push(path.to_string_lossy().into_owned()),
            Some(None) => self.left_out += 1,
            None => {}
        }
        Ok(())
    }

    fn survive<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        interrupt::check()?;
        match result {
            Ok(value) => Ok(Some(value)),
            // A corpus that can't be written would fail every later entry in the same way.
            Err(error @ (Error::Interrupted | Error::Io { action: "write" | "write to", .. })) => Err(error),
            Err(error) => {
                terminal::log(&format!("error: {}\n", printable(&error.to_string())));
                self.errors += 1;
                Ok(None)
            }
        }
    }

    fn finish(self, corpus: &Path, json: bool) -> Exit {
        if json {
            print::json(&self);
        } else if self.added.len() + self.left_out > 0 || self.errors == 0 {
            say!("added {} to {}, and left out {} as duplicates", self.added.len(), corpus.display(), self.left_out);
        }
        if self.errors == 0 { Exit::Clean } else { Exit::BadInput }
    }
}

impl Add {
    fn run(self) -> Result<Exit> {
        let corpus = Corpus::open(&self.corpus)?;
        let mut tally = Tally::default();
        if let Some(text) = &self.file {
            let setup = self.common.setup()?;
            tally.record(corpus.add_finding(&self.measure(text, &setup)?, &setup))?;
        }
        for source in &self.findings {
            let Some(paths) = tally.survive(store::stored_under(source))? else { continue };
            if paths.is_empty() {
                note!("{} holds no finding", source.display());
            }
            for path in paths {
                tally.record(Stored::open(&path).and_then(|mut stored| corpus.add_stored(&mut stored)))?;
            }
        }
        if !self.common.json {
            tally.added.iter().for_each(|path| say!("{path}"));
        }
        Ok(tally.finish(&self.corpus, self.common.json))
    }

    /// A case that shows no fault today is kept too: it guards against the return of one that has been fixed.
    fn measure(&self, text: &Path, setup: &Arc<Setup>) -> Result<Finding> {
        let (case, builds) = self.sides.case(text, setup)?;
        let mut harness = Harness::new(builds);
        let first = harness.compare(&case, Mode::MeasureNoise)?;
        require_compared(&first)?;
        // One clean run would file a flaky fault as none, and it would then be replayed only once.
        let confirmation = harness.confirm(&case, None)?;
        let mut rate = confirmation.rate;
        rate.record(first.is_finding(&case));
        let comparison = confirmation.hit.unwrap_or(first);
        note!("its verdict today is `{}`; a fault showed in {} of {} runs", comparison.verdict, rate.hits, rate.runs);
        // Nothing has been shrunk, so nothing says that it shares a bug with any other entry.
        let cause = format!("{} {:016x}", store::GIVEN_CASE, fingerprint(&case));
        Ok(Finding { cause, ..harness.finding(Evidence { case, comparison, rate }) })
    }
}

impl Merge {
    fn run(self) -> Result<Exit> {
        let target = resolved(&self.corpus)?;
        if let Some(source) =
            self.sources.iter().find(|source| source.canonicalize().is_ok_and(|s| target.starts_with(s)))
        {
            bad_input!("merging into {} would change its source {}", self.corpus.display(), source.display());
        }
        let corpus = Corpus::open(&self.corpus)?;
        let mut tally = Tally::default();
        let (mut texts, mut entries) = (Vec::new(), Vec::new());
        for source in &self.sources {
            for entry in tally.survive(store::discover(source))?.unwrap_or_default() {
                match entry {
                    Entry::Text(path) => texts.push(path),
                    Entry::Stored(path) => {
                        entries.extend(tally.survive(Stored::open(&path))?.map(|s| (s.rank(), path)))
                    }
                }
            }
        }
        // Shards find one fault through different cases, and the best of those stands for all.
        entries.sort();
        let present = store::stored_under(&self.corpus)?;
        let mut faults: Vec<Fault> = present.iter().filter_map(|path| Stored::open(path).ok()?.fault()).collect();
        for (_, path) in entries {
            tally.record(Stored::open(&path).and_then(|mut stored| {
                if stored.fault().is_some_and(|fault| faults.iter().any(|kept| kept.is_surely(&fault))) {
                    return Ok(None);
                }
                corpus.add_stored(&mut stored).inspect(|_| faults.extend(stored.fault()))
            }))?;
        }
        corpus.add_texts(&texts)?.into_iter().try_for_each(|result| tally.record(result))?;
        Ok(tally.finish(&self.corpus, self.json))
    }
}

/// Like `canonicalize`, for a path whose last parts may have yet to be made.
fn resolved(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).cannot("use", path)?;
    let known =
        path.ancestors().find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)));
    Ok(known.unwrap_or(path))
}

impl Min {
    fn run(self) -> Result<Exit> {
        let paths = store::stored_under(&self.corpus)?;
        let setup = Common::default().setup()?;
        let options = LoadOptions { model: self.model.clone(), ..LoadOptions::default() };
        let (mut judged, mut candidates, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for path in &paths {
            interrupt::check()?;
            match candidate(path, &options, &setup, &mut faults) {
                Ok(candidate) => {
                    judged.push(path);
                    candidates.push(candidate);
                }
                Err(error) => note!("kept, since its coverage can't be told: {}", printable(&error.to_string())),
            }
        }
        let kept = store::cover(&candidates);
        let removed: Vec<_> =
            (0..).zip(judged).filter(|(index, _)| !kept.contains(index)).map(|(_, path)| path).collect();
        if !self.dry_run && !removed.is_empty() {
            let corpus = Corpus::open(&self.corpus)?;
            removed.iter().try_for_each(|path| corpus.remove(path))?;
        }
        let (kept, names) = (paths.len() - removed.len(), removed.iter().map(|path| path.to_string_lossy()));
        if self.json {
            print::json(&serde_json::json!({ "kept": kept, "removed": Vec::from_iter(names) }));
        } else if self.dry_run {
            names.for_each(|name| say!("{}", printable(&name)));
            say!("would keep {kept} of {} entries, and remove those above", paths.len());
        } else {
            say!("kept {kept} of {} entries", paths.len());
        }
        Ok(Exit::Clean)
    }
}

/// `faults` holds the first finding of each fault so far.
fn candidate(path: &Path, options: &LoadOptions, setup: &Setup, faults: &mut Vec<Fault>) -> Result<Coverage> {
    let mut stored = Stored::open(path)?;
    let case = stored.case(options, setup)?;
    let features = search::features(&case, &setup.models.facts(&case.a.model)?);
    let fault = stored.fault().map(|fault| {
        faults.iter().position(|first| first.is_surely(&fault)).unwrap_or_else(|| {
            faults.push(fault);
            faults.len() - 1
        })
    });
    Ok(Coverage { features: features.into_iter().collect(), fault, rank: stored.rank() })
}
