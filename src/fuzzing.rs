//! What the targets in fuzz/ call. Each takes any bytes, and panics only on a bug of ours. Not a stable interface.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use arbitrary::Unstructured;

use crate::case::{Case, Side, cost, fingerprint, rules};
use crate::model::{Header, ModelFacts, Twin};
use crate::result::{Failure, FailureKind, FailureSite, Rate};
use crate::shrink::made_up::Fault;
use crate::shrink::{self, Hit};
use crate::store::{LoadOptions, Stored};
use crate::target::tool::output::{self, Printed, Saved};
use crate::target::{EngineChoice, Setup};
use crate::worker::protocol::{self, Request, Response};
use crate::{cli, generate};

/// Candidates that one shrink may try, which keeps each input quick.
const SHRINK_RUNS: u32 = 300;

static SETUP: LazyLock<Arc<Setup>> = LazyLock::new(|| Setup::new(EngineChoice::Auto, false).expect("a cache folder"));

/// A side that parses must print as a line that parses to the same side.
pub fn side(bytes: &[u8]) {
    let Ok(parsed) = Side::parse(&String::from_utf8_lossy(bytes)) else { return };
    parsed.side.knobs.batching().largest_call();
    let printed = parsed.side.to_string();
    let again = Side::parse(&printed).unwrap_or_else(|cause| panic!("{printed:?} doesn't parse: {cause}")).side;
    assert_eq!(again.to_string(), printed);
    assert_eq!(again.knobs.differences(&parsed.side.knobs), []);
}

/// A finding.json or a case.json, with `text` beside it as data.txt.
pub fn finding(bytes: &[u8], text: &[u8]) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for (name, content) in [("finding.json", bytes), ("data.txt", text)] {
        std::fs::write(folder.path().join(name), content).expect("room for a file");
    }
    load(folder.path());
}

pub fn zip(bytes: &[u8]) {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, bytes).expect("room for a file");
    load(file.path());
}

/// Whatever loads must name no code to run, and be safe to reason about.
fn load(path: &Path) {
    let Ok(mut stored) = Stored::open(path) else { return };
    stored.rank();
    let Ok(case) = stored.case(&LoadOptions::default(), &SETUP) else { return };
    for run in case.runs() {
        assert!(run.side.variables.is_empty() && run.side.unknown.is_empty());
        assert!(run.side.environment().values().all(|value| !value.contains('/') && !value.starts_with('.')));
        let facts = SETUP.models.facts(&run.model).expect("a model that loaded");
        rules::refusal(run, &facts, 256);
        rules::effective(run, &facts);
        cost::seconds(run, &facts, 1);
        crate::search::features(&case, &facts);
    }
    if let Ok(finding) = stored.finding(&LoadOptions::default(), &SETUP) {
        finding.minimal.rate.repeats(0.01);
        cli::print::comparison(&finding.minimal.comparison);
    }
}

pub fn gguf(bytes: &[u8]) {
    let Ok(header) = Header::parse(bytes) else { return };
    ModelFacts::of(&header);
    if let Ok(twin) = Twin::of_header(header) {
        twin.facts();
        assert!(twin.simpler().iter().all(|simpler| simpler.complexity() < twin.complexity()));
    }
}

/// What llama.cpp's programs print, and the log-probabilities that llama-perplexity saves.
pub fn tool_output(mut bytes: &[u8]) {
    let log = String::from_utf8_lossy(bytes);
    let printed = Printed::parse(&log);
    assert_eq!(printed.chunk_nlls().len(), printed.running.len());
    assert_eq!(Printed::parse(&printed.line()).running, printed.running);
    crate::case::Help::parse(&log);
    output::devices(&log);
    output::loaded_libraries(&log);
    output::token_list(&log);
    output::objection(&log);
    output::refusal(&log);
    let lines = log.lines().map(String::from).collect();
    FailureSite::of(&Failure::new(FailureKind::Crash, output::stage(&log), String::new(), lines), "");
    if let Ok(saved) = Saved::read(&mut bytes) {
        let row = &bytes[..saved.row_bytes().min(bytes.len())];
        output::decode_row(row, &mut vec![0.0; saved.vocabulary]);
    }
}

/// A message that is understood must be sent as bytes that mean the same.
pub fn protocol(bytes: &[u8]) {
    fn echo<T: serde::Serialize + serde::de::DeserializeOwned>(mut bytes: &[u8]) -> Option<Vec<u8>> {
        let message: T = protocol::receive(&mut bytes).ok()?;
        let mut sent = Vec::new();
        protocol::send(&mut sent, &message).expect("a message that was received");
        Some(sent)
    }
    // With a true length in front, the bytes reach the decoder.
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    for echo in [echo::<Request>, echo::<Response>] {
        for sent in [bytes, &framed].into_iter().filter_map(echo) {
            assert_eq!(echo(&sent), Some(sent));
        }
    }
}

/// The mutator must give a valid case, and the shrinker must never grow it or lose its fault.
pub fn search(bytes: &[u8]) {
    let mut bytes = Unstructured::new(bytes);
    let (least_tokens, share): (u8, u8) = bytes.arbitrary().unwrap_or_default();
    let case = generate::arbitrary_case(&mut bytes);
    assert!(rules::align(&mut case.clone()));
    for run in case.runs() {
        let facts = SETUP.models.facts(&run.model).expect("a generated model");
        assert_eq!(rules::refusal(run, &facts, 256), None);
    }
    // The case must keep some tokens, and beyond that the fault shows in an arbitrary share of all cases.
    let shows = |case: &Case| case.chunk_tokens() >= least_tokens.into() && fingerprint(case) as u8 >= share;
    let hit = |case: &Case| shows(case).then(|| Hit { focus: Some(fingerprint(case) as usize % case.a.text.len()) });
    let mut fault = Fault::new(&case, SHRINK_RUNS, hit);
    shrink::shrink(case.clone(), Rate { hits: 5, runs: 5 }, Hit::default(), &mut fault)
        .expect("an oracle that never fails");
    let mut shrunk = fault.smallest();
    assert!(shrunk == case || shows(&shrunk));
    assert!(rules::align(&mut shrunk));
}
