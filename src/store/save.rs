//! From a finding or a case to its record and files.

use std::fs::File;
use std::path::Path;

use super::atomic::NewFolder;
use super::digest;
use super::home::{rewritten, without_home};
use super::names::{BIG_ENDIAN_PREFIX, FileNames, Namer, RunFiles};
use super::record::{
    CaseRecord, EvidenceRecord, FORMAT, FileRecord, FindingRecord, ModelRecord, PoolRecord, Record, RunRecord,
    SideRecord,
};
use crate::case::{Case, Model, Run};
use crate::error::{IoContext, Result};
use crate::model::ByteOrder;
use crate::result::{Evidence, Explanation, Finding, Variant};
use crate::sys::host::Hardware;
use crate::target::Setup;

/// An entry that is ready to be written.
pub struct Unsaved {
    pub record: Record,
    pub files: Namer,
    /// Whether each model is written in that byte order too, for the reproducers.
    has_big_endian: bool,
}

struct Recorder<'a> {
    setup: &'a Setup,
    hashes_models: bool,
}

impl Unsaved {
    pub fn of_finding(finding: &Finding, setup: &Setup) -> Result<Unsaved> {
        let (recorder, mut files) = (Recorder { setup, hashes_models: true }, Namer::default());
        let names = files.finding(finding);
        let [minimal, amplified, original, stand_in] = Variant::ALL.map(|variant| {
            let names = names.iter().find(|(each, _)| *each == variant);
            variant.of(finding).zip(names).map(|(evidence, (_, names))| recorder.evidence(evidence, names)).transpose()
        });
        let record = FindingRecord {
            format: FORMAT,
            cause: finding.cause.clone(),
            fully_shrunk: finding.fully_shrunk,
            two_builds: finding.two_builds,
            builds: finding.builds.clone(),
            hardware: finding.hardware.clone(),
            origin: finding.origin.clone(),
            minimal: minimal?.expect("a finding has a smallest case"),
            amplified: amplified?,
            original: original?,
            stand_in: stand_in?,
            explanation: finite(finding.explanation.clone()),
            pieces: Vec::new(),
        };
        // Pieces are the model's words, in which `~` is no path.
        let record = FindingRecord { pieces: finding.pieces.clone(), ..rewritten(&record, without_home)? };
        Ok(Unsaved {
            record: Record::Finding(record.into()),
            files,
            has_big_endian: finding.machines().any(Hardware::is_big_endian),
        })
    }

    pub fn of_case(case: &Case, setup: &Setup) -> Result<Unsaved> {
        let (recorder, mut files) = (Recorder { setup, hashes_models: false }, Namer::default());
        let record = PoolRecord { format: FORMAT, case: recorder.case(case, &files.case(case, ""))? };
        Ok(Unsaved { record: Record::Pool(rewritten(&record, without_home)?.into()), files, has_big_endian: false })
    }

    /// Leaves out the models that their recipes make again.
    pub fn without_generated_models(mut self) -> Unsaved {
        self.files.models.retain(|(_, model)| !matches!(model, Model::Generated(_)));
        self
    }

    /// Writes the record, texts and models into a new folder under `parent`, which has yet to be published.
    pub fn stage(&self, parent: &Path, setup: &Setup) -> Result<NewFolder> {
        let folder = NewFolder::new(parent.join(self.record.folder_name()))?;
        folder.write(self.record.file_name(), &self.record.to_json()[..])?;
        for (name, text) in &self.files.texts {
            folder.write(name, &text.to_file_bytes()[..])?;
        }
        for (name, model) in &self.files.models {
            let path = setup.models.path(model)?;
            folder.write(name, File::open(&path).cannot("read", &path)?)?;
            // A model that can't be converted didn't run on that machine.
            if let Some(Ok(path)) = self.has_big_endian.then(|| setup.models.path_in(model, ByteOrder::Big)) {
                folder.write(&format!("{BIG_ENDIAN_PREFIX}{name}"), File::open(&path).cannot("read", &path)?)?;
            }
        }
        Ok(folder)
    }
}

/// JSON has no NaN or infinity, and a trace through a NaN has both.
fn finite(mut explanation: Explanation) -> Explanation {
    if let Some(trace) = &mut explanation.trace {
        let culprit = trace.culprit.iter_mut().map(|tensor| &mut tensor.relative_difference);
        trace.by_layer.iter_mut().chain(culprit).filter(|size| !size.is_finite()).for_each(|size| *size = f64::MAX);
    }
    explanation
}

impl Recorder<'_> {
    fn evidence(&self, evidence: &Evidence, names: &FileNames) -> Result<EvidenceRecord> {
        let case = self.case(&evidence.case, names)?;
        Ok(EvidenceRecord { case, rate: evidence.rate, comparison: evidence.comparison.clone() })
    }

    fn case(&self, case: &Case, names: &FileNames) -> Result<CaseRecord> {
        let (a, b) = (self.run(&case.a, &names.a)?, self.run(&case.b, &names.b)?);
        Ok(CaseRecord { relation: case.relation, expect: case.expect, a, b })
    }

    fn run(&self, run: &Run, names: &RunFiles) -> Result<RunRecord> {
        let side = run.side.clone();
        let prelude = run.prelude.iter().zip(&names.prelude).map(|(run, names)| self.run(run, names));
        Ok(RunRecord {
            side: SideRecord {
                build: side.build,
                knobs: side.knobs,
                variables: side.variables,
                unknown_flags: side.unknown,
            },
            text: FileRecord { file: names.text.clone(), sha256: digest::of_bytes(&run.text.to_file_bytes()) },
            model: self.model(&run.model, names.model.clone().unwrap_or_default())?,
            route: run.route.clone(),
            prelude: prelude.collect::<Result<_>>()?,
        })
    }

    fn model(&self, model: &Model, file: String) -> Result<ModelRecord> {
        let hash = || digest::of_file(&self.setup.models.path(model)?);
        let sha256 = || self.hashes_models.then(hash).transpose();
        Ok(match model {
            Model::Generated(recipe) => ModelRecord::Generated { recipe: recipe.clone(), sha256: sha256()? },
            Model::Twin(_) => ModelRecord::Twin(FileRecord { file, sha256: hash()? }),
            Model::File(path) => ModelRecord::File {
                path: path.to_string_lossy().into_owned(),
                bytes: path.metadata().cannot("read", path)?.len(),
                sha256: sha256()?,
            },
        })
    }
}
