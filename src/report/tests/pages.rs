//! What issue.md and report.html say.

use super::*;
use crate::result::{Argument, Device};

/// Both pages, without their escapes.
fn pages(finding: &Finding) -> [String; 2] {
    ["issue.md", "report.html"].map(|name| file(finding, None, name).replace('\\', "").replace("&#x2f;", "/"))
}

#[test]
fn the_pages_give_the_title_the_signature_the_arguments_and_each_version() {
    let mut finding = Finding { two_builds: true, ..finding(Verdict::Wrong, Expect::Close, run("-t 1")) };
    let weight = Argument { weight: Some("output.weight".into()), element_type: "q4_0".into(), shape: [64, 32, 1, 1] };
    finding.explanation.trace.as_mut().unwrap().culprit.as_mut().unwrap().arguments = vec![weight];
    (finding.builds[0].version, finding.builds[1].version) = ("version: 1 (abc)".into(), "version: 2 (def)".into());
    finding.minimal.case = finding.minimal.case.with_model(&Model::File("m.gguf".into()));
    let ([issue, page], title) = (pages(&finding), finding.title());
    assert!(title.starts_with("MUL_MAT gives wrong values"), "{title}");
    assert!(issue.starts_with(&format!("# Eval bug: {title}\n")) && page.contains(&format!("<h1>{title}</h1>")));
    for wanted in [&finding.signature().to_string(), "Its arguments: output.weight q4_0[64,32].", "1 (abc)", "2 (def)"]
    {
        assert!(issue.contains(wanted) && page.contains(wanted), "{wanted}");
    }
}

#[test]
fn a_cache_call_is_blamed_and_not_the_operation_that_read_the_cache() {
    let b = Run { route: Pattern::Redo { at: 5, count: 1 }.into(), ..run("-t 1") };
    for page in pages(&finding(Verdict::Wrong, Expect::Close, b)) {
        assert!(page.contains("go wrong after llama_memory_seq_rm.") && !page.contains("MUL_MAT"), "{page}");
    }
}

#[test]
fn a_crash_shows_its_backtrace() {
    let mut finding = failing(FailureKind::Crash, Stage::Decode);
    finding.minimal.comparison.b.failure.as_mut().unwrap().backtrace = vec!["inner".into(), "outer<img>".into()];
    let [issue, page] = pages(&finding);
    assert!(issue.contains("```text\ninner\nouter<img>\n```") && page.contains("<pre>inner\nouter&lt;img&gt;</pre>"));
}

#[test]
fn rounding_gets_a_note_and_no_cures() {
    let [issue, page] = pages(&finding(Verdict::Rounding, Expect::Identical, run("-t 2")));
    assert!(issue.contains("last bits") && issue.contains("worth reporting only"));
    assert!(!issue.contains("Eval bug") && !issue.contains("### GGML backends"));
    assert!(!issue.contains("goes away") && !page.contains("goes away"));
    assert!(pages(&finding(Verdict::Wrong, Expect::Close, run("-t 2"))).iter().all(|page| page.contains("goes away")));
}

#[test]
fn the_issue_names_backends_as_the_form_does_and_says_what_to_do_first() {
    let mut finding = finding(Verdict::Wrong, Expect::Close, run("-t 2"));
    let device = |backend: &str| Device {
        name: "one".into(),
        description: String::new(),
        backend: backend.into(),
        free_bytes: 0,
        is_gpu: true,
    };
    finding.builds[0].devices = ["ROCm", "MTL", "CPU", "MUSA"].map(device).into();
    finding.builds[0].version = "unknown".into();
    let issue = file(&finding, None, "issue.md");
    for wanted in ["\nCPU, HIP, Metal, Musa\n", "current master", "for the title", "prose yourself", "gives no version"]
    {
        assert!(issue.contains(wanted), "{wanted}");
    }
}

#[test]
fn the_pages_lead_with_the_users_model() {
    for page in pages(&moved_to_a_twin(true, true)) {
        let at = |words| page.find(words).unwrap_or_else(|| panic!("{words}: {page}"));
        assert!(at("On the original model") < at("The same case on a twin"));
        assert!(at("The same case on a twin") < at("A smaller case, on a twin"));
        assert!(at("and use model.gguf") < at(" -f data.txt ") && at(" -f data.txt ") < at("bash twin-repro.sh"));
        assert!(!page.contains("-m model.gguf") && !page.contains("-f twin-data.txt"));
    }
}
