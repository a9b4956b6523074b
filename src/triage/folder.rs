//! The one folder in which the latest state of a finding lies while triage works on it.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::report;
use crate::result::Finding;
use crate::store::Findings;
use crate::target::Setup;

pub struct Folder<'a> {
    findings: &'a Findings,
    path: Option<PathBuf>,
    /// Folders of other findings, which this one must never remove.
    others: Vec<PathBuf>,
}

impl<'a> Folder<'a> {
    /// `path` is where the finding lies already, if it does.
    pub fn new(findings: &'a Findings, path: Option<PathBuf>, mut others: Vec<PathBuf>) -> Folder<'a> {
        others.retain(|other| Some(other) != path.as_ref());
        Folder { findings, path, others }
    }

    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// A folder is named after its case, so a smaller case moves to another.
    pub fn save(&mut self, finding: &Finding, setup: &Setup, stock_output: Option<&str>) -> Result<PathBuf> {
        let path = self.findings.save(finding, setup, &report::files(finding, stock_output))?;
        if self.path.as_ref() != Some(&path) {
            self.discard()?;
        }
        Ok(self.path.insert(path).clone())
    }

    pub fn discard(&mut self) -> Result<()> {
        self.path.take().filter(|path| !self.others.contains(path)).map_or(Ok(()), |path| self.findings.remove(&path))
    }
}
