//! Findings and corpora through a save and a load.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::case::{Case, Expect, Knob, Model, Pattern, Relation, Run, Side, Text};
use crate::model::{Recipe, WeightType};
use crate::result::{
    BuildInfo, Comparison, Evidence, Failure, FailureKind, Finding, Rate, SideResult, Stage, Tensor, Trace, Variant,
    Verdict,
};
use crate::sys::host;
use crate::target::Setup;

pub(super) struct Bench {
    folder: TempDir,
    pub setup: Arc<Setup>,
}

impl Bench {
    pub fn new() -> Bench {
        let folder = tempfile::tempdir().unwrap();
        let setup = Setup::for_test(&folder.path().join("cache"));
        Bench { folder, setup }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn findings(&self) -> Findings {
        Findings::open(&self.path("out")).unwrap()
    }

    fn save(&self, finding: &Finding) -> PathBuf {
        self.findings().save(finding, &self.setup, &[]).unwrap()
    }

    fn load(&self, path: &Path) -> Finding {
        load(path, &LoadOptions { model: None, allow_env: vec!["FORK_PATH".into()] }, &self.setup).unwrap()
    }

    fn model_file(&self, name: &str, seed: u64) -> PathBuf {
        fs::write(self.path(name), recipe(seed).to_gguf().unwrap()).unwrap();
        self.path(name)
    }
}

fn recipe(seed: u64) -> Recipe {
    Recipe::new("llama", WeightType::Q4_0, seed).unwrap()
}

pub(super) fn case(text: &str) -> Case {
    let run = |line| Run::new(Model::Generated(recipe(0)), Side::parse(line).unwrap().side, text.into());
    let (a, b) = (run("builtin -c 8 -fa off"), run("builtin -c 8 -fa on"));
    Case { a, b, relation: Relation::Given, expect: Expect::Identical }
}

fn evidence(case: Case) -> Evidence {
    let comparison = Comparison::new(Verdict::Wrong, SideResult::default(), SideResult::default());
    Evidence { case, comparison, rate: Rate { hits: 3, runs: 10 } }
}

fn finding(case: Case) -> Finding {
    Finding {
        minimal: evidence(case),
        amplified: None,
        original: None,
        stand_in: None,
        cause: "a cause".into(),
        fully_shrunk: true,
        builds: Default::default(),
        two_builds: false,
        hardware: host::hardware(),
        origin: Default::default(),
        pieces: vec!["~/".into(), "\0".into()],
        explanation: Default::default(),
    }
}

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn every_variant_comes_back_from_the_folder_the_record_and_the_zip() {
    let bench = Bench::new();
    let mut minimal = case("one\r\n\0\n");
    minimal.b.text = Text::from(&b"\xe9 two"[..]);
    minimal.b.route = Pattern::Redo { at: 2, count: 3 }.into();
    minimal.b.prelude = vec![minimal.a.clone(), case("three").with_model(&Model::Generated(recipe(1))).a];
    let amplified = Some(evidence(minimal.with_text(&minimal.a.text, &"longer".into())));
    let original = Some(evidence(case("three").with_model(&Model::File(bench.model_file("mine.gguf", 2)))));
    let stand_in = Some(evidence(case("three").with_model(&Model::Generated(recipe(3)))));
    let saved = Finding { amplified, original, stand_in, ..finding(minimal) };
    let extra = [("repro.sh".to_owned(), b"#!/bin/sh\n".to_vec())];
    let path = bench.findings().save(&saved, &bench.setup, &extra).unwrap();
    assert_eq!(
        names(&path).join(" "),
        "data.txt finding.json finding.zip model.gguf repro.sh twin-data-b.txt twin-data.txt twin-loud-data.txt \
         twin-model.gguf twin-prelude-2.gguf"
    );
    assert!(crate::sys::files::is_executable(&path.join("repro.sh").metadata().unwrap()));
    let mut zip = zip::ZipArchive::new(fs::File::open(path.join("finding.zip")).unwrap()).unwrap();
    assert_eq!((zip.len(), zip.by_name("repro.sh").unwrap().unix_mode().unwrap() & 0o777), (9, 0o755));
    for form in [path.clone(), path.join("finding.json"), path.join("finding.zip")] {
        assert_eq!(bench.load(&form), saved);
    }
    let amplified = file_names(&saved, Variant::Amplified);
    assert_eq!(
        [&amplified.a.text, &amplified.b.text, &amplified.b.prelude[0].text],
        ["twin-loud-data.txt", "twin-data-b.txt", "twin-loud-data.txt"]
    );
    let original = file_names(&saved, Variant::Original).a;
    assert_eq!((original.text.as_str(), original.model), ("data.txt", None));
}

#[test]
fn a_twin_outlives_its_finding_and_does_without_the_original_model() {
    let bench = Bench::new();
    let original = Some(evidence(case("text").with_model(&Model::File(bench.model_file("mine.gguf", 1)))));
    let twin = Model::Twin(bench.model_file("twin.gguf", 2));
    let path = bench.save(&Finding { original, ..finding(case("text").with_model(&twin)) });
    fs::remove_file(bench.path("mine.gguf")).unwrap();
    let loaded = bench.load(&path.join("finding.zip"));
    assert_eq!((&loaded.original, &loaded), (&None, &bench.load(&path)));
    fs::write(path.join("model.gguf"), recipe(3).to_gguf().unwrap()).unwrap();
    let error = load(&path, &LoadOptions::default(), &bench.setup).unwrap_err().to_string();
    assert!(error.contains("model.gguf no longer matches"), "{error}");
    bench.findings().remove(&path).unwrap();
    let cached = bench.setup.models.path(&loaded.minimal.case.a.model).unwrap();
    assert_eq!(fs::read(cached).unwrap(), recipe(2).to_gguf().unwrap());
}

#[test]
fn the_home_folder_is_never_written_and_always_comes_back() {
    let bench = Bench::new();
    let home = host::home().unwrap().display().to_string();
    let mut saved = finding(case("text").edited(|run| {
        run.side.build = Some(format!("{home}/build"));
        run.side.variables.insert("FORK_PATH".into(), format!("{home}/a:{home}/b"));
        run.side.knobs.set(Knob::OverrideKv, format!("name=str:{home}/x"));
    }));
    saved.cause = format!("crash on {home}/build");
    saved.builds[0] = BuildInfo { name: format!("{home}/build"), ..BuildInfo::default() };
    let log = vec![format!("{home}/llama.cpp/ggml.c:1: GGML_ASSERT(x) failed")];
    saved.minimal.comparison.b.failure = Some(Failure::new(FailureKind::Crash, Stage::Decode, "killed".into(), log));
    let path = bench.save(&saved);
    assert!(!fs::read_to_string(path.join("finding.json")).unwrap().contains(&format!("{home}/")));
    assert_eq!(bench.load(&path), saved);
    let known = bench.findings().outlines().remove(0).1;
    assert_eq!((known.cause, known.builds, known.minimal.case.chunk_tokens()), (saved.cause, saved.builds, 8));
}

#[test]
fn a_trace_through_nan_can_be_read_again() {
    let bench = Bench::new();
    let mut saved = finding(case("text"));
    let culprit = Tensor {
        name: "out".into(),
        layer: None,
        operation: "ADD".into(),
        element_type: "f32".into(),
        shape: [1; 4],
        backend: "CPU".into(),
        relative_difference: f64::NAN,
        arguments: Vec::new(),
    };
    saved.explanation.trace =
        Some(Trace { vanished: false, remark: None, culprit: Some(culprit), by_layer: vec![0.5, f64::INFINITY] });
    assert_eq!(bench.load(&bench.save(&saved)).explanation.trace.unwrap().by_layer, [0.5, f64::MAX]);
}

#[test]
fn saving_a_case_again_replaces_its_folder_and_a_broken_neighbour_is_passed_over() {
    let bench = Bench::new();
    let first = bench.save(&Finding { fully_shrunk: false, ..finding(case("text")) });
    fs::write(bench.save(&finding(case("other"))).join("finding.json"), "{").unwrap();
    assert_eq!(bench.save(&finding(case("text"))), first);
    let known: Vec<_> =
        bench.findings().outlines().into_iter().map(|(path, known)| (path, known.fully_shrunk)).collect();
    assert_eq!(known, [(first, true)]);
    assert_eq!(names(&bench.path("out")).len(), 2);
}

#[test]
fn only_what_lies_in_the_output_folder_can_be_removed() {
    let bench = Bench::new();
    fs::create_dir(bench.path("precious")).unwrap();
    for name in ["precious", "out", "out/../precious"] {
        assert!(bench.findings().remove(&bench.path(name)).is_err() && bench.path(name).exists());
    }
}

#[test]
fn unconfirmed_cases_are_bounded_and_are_no_findings() {
    let bench = Bench::new();
    let findings = bench.findings();
    let save = |number: u32| findings.save_unconfirmed(&finding(case(&number.to_string())), &bench.setup).unwrap();
    let paths: Vec<_> = (0..53).map(save).collect();
    assert_eq!(names(&bench.path("out/unconfirmed")).len(), 50);
    assert_eq!(bench.load(&paths[52]), finding(case("52")));
    assert!(findings.outlines().is_empty() && discover(&bench.path("out")).unwrap().is_empty());
}

proptest! {
    #![proptest_config(crate::seeded_properties(24))]

    #[test]
    fn any_case_of_the_mutator_comes_back_from_a_corpus(bytes in proptest::collection::vec(any::<u8>(), 0..200)) {
        let bench = Bench::new();
        let case = crate::generate::arbitrary_case(&mut arbitrary::Unstructured::new(&bytes));
        let corpus = Corpus::open(&bench.path("corpus")).unwrap();
        prop_assert!(corpus.add(&case, &bench.setup).unwrap());
        prop_assert!(!corpus.add(&case, &bench.setup).unwrap());
        prop_assert_eq!(corpus.cases(&bench.setup).unwrap().pool, [case]);
        prop_assert!(corpus.texts().unwrap().is_empty());
    }
}
