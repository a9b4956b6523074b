//! What a whole campaign showed: index.html, and a summary in Markdown.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::{escape, render};
use crate::result::{Finding, Match, Status, Verdict, group};

#[derive(Clone, Debug, Default, Serialize)]
pub struct CampaignPage {
    pub seed: u64,
    pub comparisons: u64,
    pub seconds: f64,
    pub builds: Vec<String>,
    /// What this campaign met, worst first.
    pub findings: Vec<Entry>,
    /// Every finding in the output folder.
    pub sections: Vec<Section>,
    pub coverage: Vec<CoverageRow>,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

/// One bug.
#[derive(Clone, Debug, Serialize)]
pub struct Entry {
    path: String,
    folder: String,
    /// `None` for a finding that this campaign didn't meet.
    status: Option<Status>,
    verdict: Verdict,
    chunk_tokens: u32,
    title: String,
    /// The folders of the bug's other findings.
    also: Vec<String>,
}

/// The bugs of one build, or of one pair of builds.
#[derive(Clone, Debug, Serialize)]
pub struct Section {
    builds: String,
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize)]
pub struct CoverageRow {
    pub title: String,
    /// A count of zero means not covered.
    pub counts: Vec<(String, u64)>,
}

impl Entry {
    pub fn new(path: &Path, finding: &Finding, status: Option<Status>) -> Entry {
        Entry {
            path: path.to_string_lossy().into_owned(),
            folder: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            status,
            verdict: finding.minimal.comparison.verdict,
            chunk_tokens: finding.minimal.case.chunk_tokens(),
            title: finding.title(),
            also: Vec::new(),
        }
    }
}

/// Sorts findings by their builds, and then into bugs.
pub fn sections(mut findings: Vec<(Entry, Finding)>) -> Vec<Section> {
    findings.sort_by_key(|(entry, finding)| {
        (entry.status.is_none(), entry.status, entry.verdict.rank(), !finding.fully_shrunk)
    });
    let mut by_builds: BTreeMap<_, Vec<(Entry, Finding)>> = BTreeMap::new();
    for (entry, finding) in findings {
        let builds = finding.builds.each_ref().map(|build| (build.engine.clone(), build.sha256.clone()));
        by_builds.entry(builds).or_default().push((entry, finding));
    }
    let mut sections: Vec<Section> = by_builds.into_values().map(section).collect();
    sections.sort_by_key(|section| (section.entries[0].status.is_none(), section.entries[0].status));
    sections
}

fn section(findings: Vec<(Entry, Finding)>) -> Section {
    let signatures: Vec<_> = findings.iter().map(|(_, finding)| finding.signature()).collect();
    let first = &findings[0].1;
    let names = first.builds.iter().map(|build| format!("{} ({})", build.name, build.version));
    let builds = names.take(if first.two_builds { 2 } else { 1 }).collect::<Vec<_>>().join(" against ");
    let mut bugs: BTreeMap<usize, Entry> = BTreeMap::new();
    for ((entry, _), first) in findings.into_iter().zip(group(&signatures, Match::Likely)) {
        bugs.entry(first).and_modify(|bug| bug.also.push(entry.folder.clone())).or_insert(entry);
    }
    Section { builds, entries: bugs.into_values().collect() }
}

pub fn index(page: &CampaignPage) -> String {
    render("index.html", escape::for_readers(page))
}

pub fn summary(page: &CampaignPage) -> String {
    render("summary.md", escape::for_readers(page))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Stored;

    const NASTY: &str = "<img src=x> | `id`";

    fn stored(name: &str, folder: &str, build: &str) -> (Entry, Finding) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpora/regressions").join(name);
        let mut finding =
            Stored::open(&crate::store::stored_under(&path).unwrap().pop().unwrap()).unwrap().outline().unwrap();
        finding.builds.iter_mut().for_each(|info| (info.name, info.sha256) = (build.into(), build.into()));
        (Entry::new(Path::new(folder), &finding, Some(Status::New)), finding)
    }

    #[test]
    fn the_index_keeps_builds_apart_and_lists_each_bug_once() {
        let findings = [
            ("shift-bf16", "one", "x"),
            ("shift-bf16", "two", "x"),
            ("copy-window/wrong-8579b4548f2a", "a b#c", "x"),
            ("shift-bf16", "four", NASTY),
        ];
        let sections = sections(findings.map(|(name, folder, build)| stored(name, folder, build)).into());
        let folders =
            |section: &Section| section.entries.iter().map(|it| format!("{} {:?}", it.folder, it.also)).collect();
        let folders: Vec<Vec<String>> = sections.iter().map(folders).collect();
        assert_eq!(folders, [vec!["four []"], vec!["a b#c []", r#"one ["two"]"#]]);

        let coverage = vec![CoverageRow {
            title: "Relations".into(),
            counts: vec![("threads".into(), 1200), ("split".into(), 0)],
        }];
        let findings = sections[1].entries.clone();
        let page = CampaignPage {
            seed: u64::MAX,
            findings,
            sections,
            coverage,
            warnings: vec![NASTY.into()],
            ..CampaignPage::default()
        };
        let (index, summary) = (index(&page), summary(&page));
        for wanted in
            ["a%20b%23c/report.html", "1,200", "Relations: 1 of 2", "split <i>not covered", "18446744073709551615"]
        {
            assert!(index.contains(wanted), "{wanted} is not in {index}");
        }
        assert!(!index.contains("<img") && summary.contains(r"\<img src=x\> \| \`id\`"), "{summary}");
        assert!(
            summary.starts_with("## pplfuzz: 2 new findings")
                && summary.contains("| new | wrong | llama\\_memory\\_seq\\_cp"),
            "{summary}"
        );
    }
}
