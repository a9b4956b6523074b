//! The shapes of finding.json and case.json, and the checks that need no other file.

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::digest;
use crate::case::limits::MAX_PRELUDE_RUNS;
use crate::case::{Expect, Knobs, Relation, Route, is_variable_name};
use crate::model::Recipe;
use crate::result::{BuildInfo, Comparison, Explanation, Origin, Rate};
use crate::sys::host::Hardware;

pub const FORMAT: u64 = 1;
pub const FINDING_FILE: &str = "finding.json";
pub const CASE_FILE: &str = "case.json";
pub const MAX_JSON_BYTES: u64 = 64 << 20;
/// Of all the models that one case has us generate.
const MAX_GENERATED_BYTES: u64 = 2 << 30;
/// Hex digits of a case's hash in its folder's name.
pub const NAME_DIGITS: usize = 12;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FindingRecord {
    pub format: u64,
    pub cause: String,
    pub fully_shrunk: bool,
    pub two_builds: bool,
    pub builds: [BuildInfo; 2],
    pub hardware: Hardware,
    pub origin: Origin,
    pub minimal: EvidenceRecord,
    #[serde(rename = "loud", default, skip_serializing_if = "Option::is_none")]
    pub amplified: Option<EvidenceRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub original: Option<EvidenceRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stand_in: Option<EvidenceRecord>,
    #[serde(default)]
    pub explanation: Explanation,
    #[serde(default)]
    pub pieces: Vec<String>,
}

/// A case that a campaign thought worth keeping, and that has no verdict.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolRecord {
    pub format: u64,
    pub case: CaseRecord,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EvidenceRecord {
    pub case: CaseRecord,
    pub rate: Rate,
    pub comparison: Comparison,
}

// A misspelt field in a case would change what is run without a word, so these types refuse unknown ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaseRecord {
    pub relation: Relation,
    pub expect: Expect,
    pub a: RunRecord,
    pub b: RunRecord,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunRecord {
    pub side: SideRecord,
    pub text: FileRecord,
    pub model: ModelRecord,
    pub route: Route,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prelude: Vec<RunRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SideRecord {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<String>,
    pub knobs: Knobs,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unknown_flags: Vec<String>,
}

/// A file beside the record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileRecord {
    pub file: String,
    pub sha256: String,
}

/// Only a pool case goes without a model's hash: it claims nothing, and hashing would slow the search.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum ModelRecord {
    Generated {
        recipe: Recipe,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sha256: Option<String>,
    },
    File {
        path: String,
        bytes: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sha256: Option<String>,
    },
    Twin(FileRecord),
}

#[derive(Clone, Debug)]
pub enum Record {
    Finding(Box<FindingRecord>),
    Pool(Box<PoolRecord>),
}

impl Record {
    /// The error is a phrase that follows the file's name.
    pub fn parse(bytes: &[u8]) -> Result<Record, String> {
        /// What every version has.
        #[derive(Deserialize)]
        struct Head {
            format: u64,
            case: Option<serde::de::IgnoredAny>,
        }
        // Editors add a byte order mark, and some on Windows save UTF-16.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let head: Head = from_json(&text)?;
        let record = match head {
            Head { format: 0, .. } => return Err("has format 0, which never existed".into()),
            Head { format, .. } if format > FORMAT => {
                return Err(format!("has format {format}, and this pplfuzz reads up to {FORMAT}; get a newer pplfuzz"));
            }
            Head { case: Some(_), .. } => Record::Pool(from_json(&text)?),
            Head { case: None, .. } => Record::Finding(from_json(&text)?),
        };
        record.check().map_err(|cause| format!("is refused: {cause}"))?;
        Ok(record)
    }

    pub fn to_json(&self) -> Vec<u8> {
        let json = match self {
            Record::Finding(record) => serde_json::to_vec_pretty(record),
            Record::Pool(record) => serde_json::to_vec_pretty(record),
        };
        [json.expect("records have only string keys"), b"\n".to_vec()].concat()
    }

    pub fn file_name(&self) -> &'static str {
        if matches!(self, Record::Finding(_)) { FINDING_FILE } else { CASE_FILE }
    }

    pub fn folder_name(&self) -> String {
        let identity = &self.case().identity()[..NAME_DIGITS];
        match self {
            Record::Finding(record) => format!("{}-{identity}", record.minimal.comparison.verdict),
            Record::Pool(_) => format!("case-{identity}"),
        }
    }

    /// Of a finding, the minimal one.
    pub fn case(&self) -> &CaseRecord {
        match self {
            Record::Finding(record) => &record.minimal.case,
            Record::Pool(record) => &record.case,
        }
    }

    pub fn cases(&self) -> Vec<&CaseRecord> {
        match self {
            Record::Finding(record) => record.evidence().map(|evidence| &evidence.case).collect(),
            Record::Pool(record) => vec![&record.case],
        }
    }

    fn check(&self) -> Result<(), String> {
        self.cases().into_iter().try_for_each(CaseRecord::check)?;
        let Record::Finding(record) = self else { return Ok(()) };
        for EvidenceRecord { rate, case, .. } in record.evidence() {
            if rate.hits > rate.runs {
                return Err(format!("a fault can't show in {} of {} runs", rate.hits, rate.runs));
            }
            let unhashed = |run: &RunRecord| {
                matches!(
                    run.model,
                    ModelRecord::Generated { sha256: None, .. } | ModelRecord::File { sha256: None, .. }
                )
            };
            if case.runs().any(unhashed) {
                return Err("a model has no sha256".into());
            }
        }
        Ok(())
    }
}

impl FindingRecord {
    fn evidence(&self) -> impl Iterator<Item = &EvidenceRecord> {
        [&self.minimal].into_iter().chain(&self.amplified).chain(&self.original).chain(&self.stand_in)
    }
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|cause| match cause.classify() {
        serde_json::error::Category::Eof if text.trim().is_empty() => "is empty".into(),
        serde_json::error::Category::Eof => "is cut off".into(),
        serde_json::error::Category::Data => format!("is refused: {cause}"),
        _ => format!("is not JSON: {cause}"),
    })
}

impl CaseRecord {
    /// Every run, preludes included.
    pub fn runs(&self) -> impl Iterator<Item = &RunRecord> {
        [&self.a, &self.b].into_iter().flat_map(|run| run.prelude.iter().chain([run]))
    }

    /// The hash of what is run, whatever its files are called and wherever a user's model lies.
    pub fn identity(&self) -> String {
        fn forget_names(run: &mut RunRecord) {
            run.text.file.clear();
            match &mut run.model {
                ModelRecord::File { path: name, sha256: Some(_), .. }
                | ModelRecord::Twin(FileRecord { file: name, .. }) => name.clear(),
                _ => {}
            }
            run.prelude.iter_mut().for_each(forget_names);
        }
        let mut case = self.clone();
        [&mut case.a, &mut case.b].into_iter().for_each(forget_names);
        digest::of_bytes(&serde_json::to_vec(&case).expect("records have only string keys"))
    }

    fn check(&self) -> Result<(), String> {
        for run in [&self.a, &self.b] {
            if run.prelude.len() > MAX_PRELUDE_RUNS {
                return Err(format!("a prelude has {} runs, and the limit is {MAX_PRELUDE_RUNS}", run.prelude.len()));
            }
            if run.prelude.iter().any(|earlier| !earlier.prelude.is_empty()) {
                return Err("a run in a prelude has a prelude of its own".into());
            }
        }
        self.runs().try_for_each(RunRecord::check)?;
        let recipes = self.runs().filter_map(|run| match &run.model {
            ModelRecord::Generated { recipe, .. } => Some(recipe),
            _ => None,
        });
        let mut bytes = 0;
        for recipe in recipes.collect::<BTreeSet<_>>() {
            recipe.validate().map_err(|cause| cause.to_string())?;
            bytes += recipe.facts().bytes;
            if bytes > MAX_GENERATED_BYTES {
                return Err(format!("its models are over the limit of {} GiB in all", MAX_GENERATED_BYTES >> 30));
            }
        }
        Ok(())
    }
}

impl RunRecord {
    fn check(&self) -> Result<(), String> {
        self.text.check(".txt")?;
        if let ModelRecord::Twin(twin) = &self.model {
            twin.check(".gguf")?;
        }
        if !self.route.fits(self.side.knobs.batching()) {
            return Err("a route doesn't fit its chunk and batch".into());
        }
        match self.side.variables.iter().find(|(name, value)| !is_variable_name(name) || value.contains('\0')) {
            Some((name, _)) => Err(format!("{name:?} is not a variable that a process can have")),
            None => Ok(()),
        }
    }
}

impl FileRecord {
    pub fn has_hash(&self, sha256: &str) -> bool {
        self.sha256.eq_ignore_ascii_case(sha256)
    }

    fn check(&self, extension: &str) -> Result<(), String> {
        if !is_plain_name(&self.file) || !self.file.ends_with(extension) {
            Err(format!("{:?} is not the name of a {extension} file in the same folder", self.file))
        } else if self.sha256.len() != 64 || !self.sha256.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            Err(format!("the sha256 of {} is not 64 hex digits", self.file))
        } else {
            Ok(())
        }
    }
}

/// Whether it can only name a visible file in the folder itself.
pub fn is_plain_name(name: &str) -> bool {
    name.len() <= 128
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
