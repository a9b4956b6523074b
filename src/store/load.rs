//! From stored files to a finding or a case. Nothing in a file gets to choose code to run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use super::atomic::{NewFolder, parent_of};
use super::cover::{Fault, GIVEN_CASE, Rank};
use super::home::{rewritten, with_home};
use super::record::{CaseRecord, EvidenceRecord, FileRecord, ModelRecord, Record, RunRecord, SideRecord};
use super::source::Source;
use super::{digest, note_once, printable, twins};
use crate::case::limits::MAX_TEXT_BYTES;
use crate::case::{Case, Model, Run, Side, Text, quote};
use crate::error::{Error, IoContext, Result, bad_input};
use crate::model::Twin;
use crate::result::{Evidence, Finding};
use crate::target::Setup;

const MAX_MESSAGE_CHARACTERS: usize = 600;

#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// Where to look first for a model that the files don't carry.
    pub model: Option<PathBuf>,
    /// Variables outside the knob table that a file may set.
    pub allow_env: Vec<String>,
}

/// Takes a finding's folder, its finding.json or its zip.
pub fn load(path: &Path, options: &LoadOptions, setup: &Setup) -> Result<Finding> {
    Stored::open(path)?.finding(options, setup)
}

/// A finding or a pool case whose record has been read and checked, and whose other files have not.
pub struct Stored {
    pub(super) record: Record,
    path: PathBuf,
    source: Source,
    texts: BTreeMap<FileRecord, Text>,
    twins: BTreeMap<FileRecord, PathBuf>,
}

impl Stored {
    pub fn open(path: &Path) -> Result<Stored> {
        let (source, name, bytes) = Source::open(path)?;
        let record = Record::parse(&bytes).map_err(|cause| {
            let cause: String = cause.chars().take(MAX_MESSAGE_CHARACTERS).collect();
            Error::Input(format!("{} {}", name.display(), printable(&cause)))
        })?;
        Ok(Stored { record, path: path.to_owned(), source, texts: BTreeMap::new(), twins: BTreeMap::new() })
    }

    pub fn finding(&mut self, options: &LoadOptions, setup: &Setup) -> Result<Finding> {
        self.with_cases(|stored, case| stored.resolve(case, options, setup))
    }

    /// The finding without its texts and models: enough to sign and to list, and not to run.
    pub fn outline(&mut self) -> Result<Finding> {
        self.with_cases(|_, case| {
            Ok(Case { a: outline(&case.a), b: outline(&case.b), relation: case.relation, expect: case.expect })
        })
    }

    pub fn is_finding(&self) -> bool {
        matches!(self.record, Record::Finding(_))
    }

    fn with_cases(&mut self, resolve: impl Fn(&mut Stored, &CaseRecord) -> Result<Case>) -> Result<Finding> {
        let Record::Finding(record) = &self.record else {
            bad_input!("{} holds a case that has shown no fault, and no finding", self.path.display())
        };
        let pieces = record.pieces.clone();
        let record = *rewritten(record, with_home)?;
        let mut evidence = |EvidenceRecord { case, rate, comparison }| -> Result<Evidence> {
            Ok(Evidence { case: resolve(self, &case)?, comparison, rate })
        };
        let minimal = evidence(record.minimal)?;
        let amplified = record.amplified.map(&mut evidence).transpose()?;
        let stand_in = record.stand_in.map(&mut evidence).transpose()?;
        // The point of a twin is that its finding can do without the user's model.
        let original = record.original.map(&mut evidence).transpose().unwrap_or_else(|error| {
            note_once(format!("going on without the case on the original model: {error}"));
            None
        });
        Ok(Finding {
            minimal,
            amplified,
            original,
            stand_in,
            cause: record.cause,
            fully_shrunk: record.fully_shrunk,
            builds: record.builds,
            two_builds: record.two_builds,
            hardware: record.hardware,
            origin: record.origin,
            pieces,
            explanation: record.explanation,
        })
    }

    /// Spares `finding` the search for the user's model behind a twin.
    pub fn forget_original(&mut self) {
        if let Record::Finding(record) = &mut self.record {
            record.original = None;
        }
    }

    /// Of a finding, the minimal one.
    pub fn case(&mut self, options: &LoadOptions, setup: &Setup) -> Result<Case> {
        self.resolve(&rewritten(self.record.case(), with_home)?, options, setup)
    }

    /// `None` for a pool case.
    pub fn fault(&mut self) -> Option<Fault> {
        let finding = self.outline().ok()?;
        let build_hashes = finding.builds.each_ref().map(|build| build.sha256.clone());
        Some(Fault { signature: finding.signature(), build_hashes, is_given: finding.cause.starts_with(GIVEN_CASE) })
    }

    pub fn rank(&self) -> Rank {
        Rank {
            unshrunk: !matches!(&self.record, Record::Finding(record) if record.fully_shrunk),
            tokens: self.record.case().runs().map(|run| run.side.knobs.batching().tokens()).sum(),
        }
    }

    /// The variables and flags of the record that `case`, which was loaded from it, goes without.
    pub fn withheld(&self, case: &Case) -> Vec<String> {
        let mut words = Vec::new();
        for (then, now) in self.record.case().runs().zip(case.runs()) {
            let unset = then.side.variables.keys().filter(|name| !now.side.variables.contains_key(*name));
            let unpassed = then.side.unknown_flags.iter().filter(|word| word.starts_with('-'));
            words.extend(unset.chain(unpassed.filter(|flag| !now.side.unknown.contains(flag))).cloned());
        }
        words.sort();
        words.dedup();
        words
    }

    /// Copies the record, texts and twins into a new folder under `parent`. It needs no model of the user's.
    pub(super) fn stage_copy(&mut self, parent: &Path) -> Result<NewFolder> {
        let folder = NewFolder::new(parent.join(self.record.folder_name()))?;
        folder.write(self.record.file_name(), &self.record.to_json()[..])?;
        let (mut texts, mut twins) = (BTreeSet::new(), BTreeSet::new());
        for run in self.record.cases().into_iter().flat_map(CaseRecord::runs) {
            texts.insert(run.text.clone());
            if let ModelRecord::Twin(twin) = &run.model {
                twins.insert(twin.clone());
            }
        }
        for text in texts {
            folder.write(&text.file, &self.text_file(&text)?[..])?;
        }
        for twin in twins {
            self.check_twin(&twin)?;
            folder.write(&twin.file, self.source.stream(&twin.file, Twin::MOST_BYTES)?.0)?;
        }
        Ok(folder)
    }

    fn resolve(&mut self, case: &CaseRecord, options: &LoadOptions, setup: &Setup) -> Result<Case> {
        let (a, b) = (self.run(&case.a, options, setup)?, self.run(&case.b, options, setup)?);
        Ok(Case { a, b, relation: case.relation, expect: case.expect })
    }

    fn run(&mut self, run: &RunRecord, options: &LoadOptions, setup: &Setup) -> Result<Run> {
        Ok(Run {
            text: self.text(&run.text)?,
            model: self.model(&run.model, options, setup)?,
            side: side(&run.side, options),
            route: run.route.clone(),
            prelude: run.prelude.iter().map(|run| self.run(run, options, setup)).collect::<Result<_>>()?,
        })
    }

    fn text(&mut self, record: &FileRecord) -> Result<Text> {
        if !self.texts.contains_key(record) {
            let text = Text::from_file_bytes(&self.text_file(record)?);
            self.texts.insert(record.clone(), text);
        }
        Ok(self.texts[record].clone())
    }

    fn text_file(&mut self, record: &FileRecord) -> Result<Vec<u8>> {
        // The file of a text that ends in a newline has one more.
        let bytes = self.source.read(&record.file, MAX_TEXT_BYTES as u64 + 1)?;
        let matches = |bytes: &[u8]| record.has_hash(&digest::of_bytes(bytes));
        if matches(&bytes) { Ok(bytes) } else { Err(self.mismatch(record, how_changed(&bytes, matches))) }
    }

    fn check_twin(&mut self, record: &FileRecord) -> Result<()> {
        let shown = self.source.shown(&record.file);
        let hash = digest::of_stream(self.source.stream(&record.file, Twin::MOST_BYTES)?.0).cannot("read", shown)?;
        if record.has_hash(&hash) { Ok(()) } else { Err(self.mismatch(record, "it has been changed")) }
    }

    fn mismatch(&self, record: &FileRecord, how: &str) -> Error {
        let (shown, name) = (self.source.shown(&record.file), self.record.file_name());
        Error::Input(format!("{} no longer matches its hash in {name}: {how}", shown.display()))
    }

    fn model(&mut self, record: &ModelRecord, options: &LoadOptions, setup: &Setup) -> Result<Model> {
        let model = match record {
            ModelRecord::Generated { recipe, sha256 } => {
                let model = Model::Generated(recipe.clone());
                if let Some(wanted) = sha256
                    && !digest::of_file(&setup.models.path(&model)?)?.eq_ignore_ascii_case(wanted)
                {
                    bad_input!(
                        "{}: the model's recipe no longer gives the bytes that its hash names",
                        self.path.display()
                    );
                }
                return Ok(model);
            }
            ModelRecord::File { path, bytes, sha256 } => {
                Model::File(self.users_model(Path::new(path), *bytes, sha256.as_deref(), options)?)
            }
            ModelRecord::Twin(twin) => Model::Twin(self.twin(twin, options, setup)?),
        };
        setup.models.facts(&model).map(|_| model)
    }

    fn places(&self, name: &Path, options: &LoadOptions) -> Vec<PathBuf> {
        // With two models, -m names one and the other may lie beside it.
        let given = options.model.iter().flat_map(|given| [given.clone(), parent_of(given).join(name)]);
        given.chain(self.source.neighbourhood().map(|folder| folder.join(name))).collect()
    }

    fn users_model(&self, recorded: &Path, bytes: u64, sha256: Option<&str>, options: &LoadOptions) -> Result<PathBuf> {
        if let Some(given) = &options.model {
            given.metadata().cannot("read", given)?;
        }
        let mut places = self.places(Path::new(recorded.file_name().unwrap_or_default()), options);
        places.insert(usize::from(options.model.is_some()), recorded.to_owned());
        places.retain(|place| place.is_file());
        for place in &places {
            if place.metadata().is_ok_and(|status| status.len() == bytes)
                && sha256.map_or(Ok(true), |wanted| digest::of_file(place).map(|is| is.eq_ignore_ascii_case(wanted)))?
            {
                return std::path::absolute(place).cannot("read", place);
            }
        }
        let hash = sha256.map(|hash| format!(", SHA-256 {hash:.64}")).unwrap_or_default();
        let wanted =
            format!("{} was made with the model {} ({bytes} bytes{hash})", self.path.display(), recorded.display());
        Err(Error::Input(printable(&match places.first() {
            Some(other) => format!("{wanted}, and {} is another file; name the right one with -m", other.display()),
            None => format!("{wanted}, which isn't there; name it with -m"),
        })))
    }

    /// Always in the cache: a zip can't be loaded from, and a folder goes when a smaller finding replaces it.
    fn twin(&mut self, record: &FileRecord, options: &LoadOptions, setup: &Setup) -> Result<PathBuf> {
        if let Some(path) = self.twins.get(record) {
            return Ok(path.clone());
        }
        let path = if self.source.has(&record.file) {
            self.check_twin(record)?;
            twins::cached(setup, &record.sha256, self.source.stream(&record.file, Twin::MOST_BYTES)?.0)?
        } else {
            let is_it =
                |place: &PathBuf| place.is_file() && digest::of_file(place).is_ok_and(|is| record.has_hash(&is));
            let Some(place) = self.places(Path::new(&record.file), options).into_iter().find(is_it) else {
                bad_input!("{} is missing; name that file with -m", self.source.shown(&record.file).display())
            };
            twins::cached(setup, &record.sha256, File::open(&place).cannot("read", &place)?)?
        };
        self.twins.insert(record.clone(), path.clone());
        Ok(path)
    }
}

fn outline(run: &RunRecord) -> Run {
    let SideRecord { build, knobs, variables, .. } = run.side.clone();
    let model = match &run.model {
        ModelRecord::Generated { recipe, .. } => Model::Generated(recipe.clone()),
        ModelRecord::File { path, .. } => Model::File(path.into()),
        ModelRecord::Twin(twin) => Model::Twin(twin.file.clone().into()),
    };
    let side = Side { build, knobs, variables, ..Side::default() };
    Run {
        model,
        side,
        text: Text::default(),
        route: run.route.clone(),
        prelude: run.prelude.iter().map(outline).collect(),
    }
}

fn side(record: &SideRecord, options: &LoadOptions) -> Side {
    let (variables, withheld): (BTreeMap<_, _>, BTreeMap<_, _>) =
        record.variables.clone().into_iter().partition(|(name, _)| options.allow_env.contains(name));
    for (name, value) in withheld {
        note_once(format!("{name}={} from a file is not set; --allow-env {name} would set it", quote(&value)));
    }
    if !record.unknown_flags.is_empty() {
        let flags: Vec<_> = record.unknown_flags.iter().map(|word| quote(word)).collect();
        note_once(format!(
            "flags outside the knob table are never taken from a file: {}; --flags-a and --flags-b pass them on",
            flags.join(" ")
        ));
    }
    Side { variables, build: record.build.clone(), model: None, knobs: record.knobs.clone(), unknown: Vec::new() }
}

/// Names the usual accidents that befall a text on its way through editors, git and web pages.
fn how_changed(bytes: &[u8], matches: impl Fn(&[u8]) -> bool) -> &'static str {
    let without_returns = || {
        let is_return = |at: usize| bytes[at..].starts_with(b"\r\n");
        (0..bytes.len()).filter(|at| !is_return(*at)).map(|at| bytes[at]).collect::<Vec<u8>>()
    };
    if bytes.strip_prefix(b"\xef\xbb\xbf").is_some_and(&matches) {
        "it has gained a byte order mark"
    } else if [&b"\n"[..], b"\r\n"].iter().any(|end| bytes.strip_suffix(*end).is_some_and(&matches)) {
        "it has gained a last newline"
    } else if matches(&without_returns()) {
        "its line endings have become CRLF"
    } else if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        "it looks as if it was saved again as UTF-16"
    } else {
        "it has been changed"
    }
}
