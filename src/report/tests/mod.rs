//! Every kind of finding, made up, so that every branch of the templates is rendered, compiled and parsed.

mod pages;
mod program;
mod script;

use std::process::Command;

use super::*;
use crate::case::{Case, Expect, Kind, Knob, Pattern, Relation, Run, Side};
use crate::result::{
    BuildInfo, Comparison, Difference, Evidence, Explanation, Failure, FailureKind, Flip, Noise, Position, Precision,
    Rate, SideResult, Stage, Tensor, Trace, Verdict,
};

const NASTY: &str = "</script><img src=x> ``` `id` $(id) \"'\\ ??/ */ |\0\n# {{ x }}";

fn run(line: &str) -> Run {
    let side = Side::parse(&format!("{line} -c 8 -b 8 --chunks 1")).unwrap().side;
    Run::new(Model::File("/models/it's $(a) model.gguf".into()), side, NASTY.into())
}

fn finding(verdict: Verdict, expect: Expect, b: Run) -> Finding {
    let mut comparison = Comparison::new(verdict, SideResult::default(), SideResult::default());
    let at = Some(Position { chunk: 1, position: 5 });
    comparison.noise =
        Some(Noise::new(crate::result::NoiseSources { precision: Precision::F32, half_sum: 0, positions: 100 }, None));
    comparison.difference = Some(Difference {
        compared: 3,
        differing: 2,
        measured: 3,
        first: at,
        worst: at,
        top1_flips: 1,
        mean_kl: 0.01,
        median_kl: 1e-9,
        worst_kl: 0.015,
        max_logit_difference: 2.0,
        kl_by_position: vec![Some(0.0), Some(0.015), Some(1e-9)],
    });
    let build = BuildInfo { name: NASTY.into(), version: NASTY.into(), ..BuildInfo::default() };
    let culprit = Tensor {
        name: NASTY.into(),
        layer: Some(1),
        operation: "MUL_MAT".into(),
        element_type: "f32".into(),
        shape: [8, 8, 1, 1],
        backend: "CPU".into(),
        relative_difference: 0.5,
        arguments: Vec::new(),
    };
    let case = Case { a: run("-t 1"), b, relation: Relation::Given, expect };
    Finding {
        minimal: Evidence { case, comparison, rate: Rate { hits: 3, runs: 10 } },
        amplified: None,
        original: None,
        stand_in: None,
        cause: NASTY.into(),
        fully_shrunk: true,
        builds: [build.clone(), build],
        two_builds: false,
        hardware: Default::default(),
        origin: Default::default(),
        pieces: NASTY.split_inclusive(' ').map(String::from).collect(),
        explanation: Explanation {
            departs: None,
            operation: None,
            flips: vec![Flip {
                change: NASTY.into(),
                sides: "b".into(),
                verdict,
                fault_stays: Some(false),
                remark: Some(NASTY.into()),
            }],
            edges: vec![NASTY.into()],
            odd_one_out: None,
            trace: Some(Trace { vanished: false, culprit: Some(culprit), by_layer: vec![0.0, 0.5], remark: None }),
        },
    }
}

fn failing(kind: FailureKind, stage: Stage) -> Finding {
    let failure = Failure::new(kind, stage, "did nothing for 9 s".into(), vec![NASTY.into()]);
    let mut finding = finding(Verdict::of_failure(&failure), Expect::Close, run("-t 2"));
    finding.minimal.comparison.b.failure = Some(failure);
    finding
}

/// A side with every knob off its default.
fn every_knob() -> Run {
    let mut run = run(&format!("TYPED={}", crate::case::quote(NASTY)));
    for &knob in Knob::ALL.iter().filter(|knob| ![Knob::Chunk, Knob::Batch].contains(knob)) {
        let value = match (knob, knob.spec().kind) {
            (Knob::OverrideKv, _) => "a=int:1,b=float:0.5,c=bool:true,d=str:*/",
            (Knob::OverrideTensor, _) => r"blk\.1\.(a|b)=CPU",
            (_, Kind::Choice(choices)) => choices[1],
            (_, Kind::Toggle { .. }) => "on",
            _ => "2",
        };
        run.side.knobs.set(knob, value);
    }
    run
}

fn routes() -> [Pattern; 8] {
    [
        Pattern::Pieces { sizes: vec![1, 3] },
        Pattern::Stepwise { at: 5 },
        Pattern::Split { at: 5 },
        Pattern::Redo { at: 5, count: 1 },
        Pattern::Copy { at: 5 },
        Pattern::Restore { at: 5 },
        Pattern::Interleave { size: 2, beside: 1 },
        Pattern::Shift { at: 5, by: 9 },
    ]
}

/// A finding on the user's model that was moved to a twin, where it shrank further or not.
fn moved_to_a_twin(is_smaller: bool, has_stand_in: bool) -> Finding {
    let mut finding = finding(Verdict::Wrong, Expect::Close, run("-ub 3"));
    finding.original = Some(finding.minimal.clone());
    finding.minimal.case = finding.minimal.case.with_model(&Model::Twin("twin".into()));
    finding.minimal.comparison.difference.as_mut().unwrap().worst_kl = 0.15;
    if is_smaller {
        finding.stand_in = has_stand_in.then(|| finding.minimal.clone());
        finding.minimal.case = finding.minimal.case.with_text(&NASTY.into(), &"the twin's text".into());
        finding.minimal.case.b.side.knobs.set(Knob::Ubatch, "1");
    }
    finding
}

/// Two builds that take one route.
fn both_on(route: Pattern) -> Finding {
    let mut finding = Finding { two_builds: true, ..finding(Verdict::Wrong, Expect::Close, run("-t 1")) };
    finding.minimal.case = finding.minimal.case.edited(|run| run.route = route.clone().into());
    finding
}

fn every_kind() -> Vec<Finding> {
    let close = |b| finding(Verdict::Wrong, Expect::Close, b);
    let other_model = Run { model: Model::Twin("twin".into()), ..run("-t 2") };
    let mut all = Vec::from(routes().map(|route| close(Run { route: route.into(), ..run("-t 1") })));
    all.extend(routes().map(both_on));
    all.extend([
        moved_to_a_twin(false, false),
        moved_to_a_twin(true, false),
        moved_to_a_twin(true, true),
        close(every_knob()),
        close(run("--fork-flag '*/'")),
        close(Run { prelude: vec![other_model.clone(), run("-t 2"), run("-t 1")], ..run("-t 1") }),
        Finding { two_builds: true, amplified: Some(close(other_model).minimal), ..close(run("-t 1")) },
        finding(Verdict::Rounding, Expect::Identical, Run { text: "other".into(), ..run("-t 1") }),
        finding(Verdict::Rounding, Expect::Identical, run("-t 2")),
        finding(Verdict::NonFinite, Expect::Close, run("-t 2")),
        finding(Verdict::Tokens, Expect::Close, run("-t 2")),
        failing(FailureKind::Crash, Stage::Tokenize),
        failing(FailureKind::Refused, Stage::Load),
        failing(FailureKind::Hang, Stage::Decode),
    ]);
    all
}

fn file(finding: &Finding, stock_output: Option<&str>, name: &str) -> String {
    let (_, content) = files(finding, stock_output).into_iter().find(|(each, _)| each == name).unwrap();
    let content = String::from_utf8(content).unwrap();
    assert!(!content.starts_with("pplfuzz could not"), "{content}");
    content
}

/// Writes that file of every kind of finding, and runs a checker on them all.
fn check_every(name: &str, checker: &mut Command) {
    let folder = tempfile::tempdir().unwrap();
    for (index, finding) in every_kind().iter().chain(&program::simple_findings()).enumerate() {
        let path = folder.path().join(format!("{index}-{name}"));
        std::fs::write(&path, file(finding, None, name)).unwrap();
        checker.arg(path);
    }
    let output = checker.output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[test]
fn every_script_parses() {
    check_every("repro.sh", Command::new("bash").args(["-ec", "for script; do bash -n \"$script\"; done", "bash"]));
}

#[cfg(feature = "builtin")]
#[test]
fn every_program_compiles_without_a_warning_against_the_built_in_headers() {
    let mut compiler = Command::new("cc");
    compiler.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-S", "-I", env!("PPLFUZZ_BUILTIN_HEADERS")]);
    let scratch = tempfile::tempdir().unwrap();
    check_every("repro.c", compiler.current_dir(scratch.path()));
}

#[test]
fn the_program_can_set_every_knob() {
    assert!(!file(&finding(Verdict::Wrong, Expect::Close, every_knob()), None, "repro.c").contains("can't set"));
}

#[test]
fn text_from_a_case_stays_text() {
    for finding in every_kind() {
        let page = file(&finding, Some(NASTY), "report.html");
        assert!(page.contains("&lt;img") && !["<img", "</script", "\0"].iter().any(|raw| page.contains(raw)));
        let issue = file(&finding, Some(NASTY), "issue.md");
        let prose = issue.split("````").step_by(2).collect::<String>();
        assert_eq!(
            prose.lines().skip(1).filter(|line| line.starts_with('#')).filter(|line| line.contains("{{")).count(),
            0
        );
        assert!(!prose.contains("<img src=x>") && !issue.contains('\0'), "{issue}");
    }
}

#[test]
fn a_threshold_lies_halfway_between_the_noise_and_the_finding() {
    let finding = finding(Verdict::Wrong, Expect::Close, run("-ub 1"));
    // The worst position may reach 1.5e-7, and had 1.5e-2.
    assert!(file(&finding, None, "repro.c").contains("limit = 4.74e-5;"));
    assert!(file(&finding, None, "repro.sh").contains("threshold=4.74e-5"));
}

#[test]
fn a_fault_that_shows_three_times_in_ten_is_tried_fifteen_times() {
    let finding = finding(Verdict::Wrong, Expect::Close, run("-ub 1"));
    assert!(file(&finding, None, "repro.c").contains("atoi(getenv(\"REPEATS\")) : 15,"));
    assert!(file(&finding, None, "repro.sh").contains("${REPEATS:-15}"));
}

#[test]
fn a_stock_tool_that_missed_the_fault_is_said_to_and_vouches_for_no_build() {
    let mut finding = finding(Verdict::Rounding, Expect::Identical, run("-t 2"));
    let missed = Some("The fault does not show.\nexit code 0\n");
    assert!(file(&finding, missed, "repro.sh").contains("The fault does not show"), "a flaky one may be missed");
    finding.minimal.rate = Rate { hits: 5, runs: 5 };
    assert!(file(&finding, missed, "issue.md").contains("did not show this fault"));
    assert!(!file(&finding, missed, "repro.sh").contains("The fault does not show"));
    assert!(file(&finding, Some("exit code 1"), "issue.md").contains("llama-perplexity shows this fault"));
}

#[test]
fn the_replay_command_names_builds_and_typed_variables() {
    let mut finding = finding(Verdict::Wrong, Expect::Close, run("MODE=x GGML_CPU_DISABLE_FUSION=1"));
    finding.builds[0].name = Build::BUILTIN.into();
    finding.builds[1].name = "my build".into();
    assert_eq!(replay_command(&finding, "a b"), "pplfuzz replay 'a b' --allow-env MODE");
    assert_eq!(replay_command(&finding, "-dash/f"), "pplfuzz replay ./-dash/f --allow-env MODE");
    finding.two_builds = true;
    assert_eq!(
        replay_command(&finding, "f"),
        "pplfuzz replay f --build-a builtin --build-b 'my build' --allow-env MODE"
    );
}
