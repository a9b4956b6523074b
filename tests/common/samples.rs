//! The frozen samples in tests/samples, and ways to change a copy of one.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::{Sandbox, repository};

pub fn sample(name: &str) -> PathBuf {
    repository().join("tests/samples/format-1").join(name)
}

/// Every file below a folder, by its path from there.
pub fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let files = walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    let name = |path: &Path| path.strip_prefix(folder).unwrap().to_str().unwrap().to_owned();
    files.map(|file| (name(file.path()), std::fs::read(file.path()).unwrap())).collect()
}

/// A zip of the sample finding, with `top` before each name, and then whatever `more` adds.
pub fn zipped_finding(top: &str, more: impl FnOnce(&mut ZipWriter<Cursor<Vec<u8>>>)) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in files_in(&sample("finding")) {
        zip.start_file(format!("{top}{name}"), SimpleFileOptions::default()).unwrap();
        zip.write_all(&content).unwrap();
    }
    more(&mut zip);
    zip.finish().unwrap().into_inner()
}

impl Sandbox {
    pub fn copy_sample(&self, name: &str, to: &str) {
        for (file, content) in files_in(&sample(name)) {
            std::fs::create_dir_all(self.path(to).join(&file).parent().unwrap()).unwrap();
            self.write(&format!("{to}/{file}"), content);
        }
    }

    /// Copies the sample finding, a `rounding` between `-fa off` and `-fa on`, and edits its record.
    pub fn edited_finding(&self, to: &str, edit: impl FnOnce(&mut Value)) {
        self.copy_sample("finding", to);
        let mut record = self.stored(&serde_json::json!({ "path": to }));
        edit(&mut record);
        self.write(&format!("{to}/finding.json"), record.to_string());
    }

    /// The same, with both runs of the minimal case edited alike.
    pub fn edited_runs(&self, to: &str, edit: impl Fn(&mut Value)) {
        self.edited_finding(to, |record| ["a", "b"].iter().for_each(|run| edit(&mut record["minimal"]["case"][run])));
    }
}

/// Makes a record that of a fault which has been fixed: its sides no longer differ.
pub fn fix(record: &mut Value) {
    record["minimal"]["case"]["b"] = record["minimal"]["case"]["a"].clone();
    record.as_object_mut().unwrap().remove("loud");
}
