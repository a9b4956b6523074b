//! The length and the statements of repro.c.

use super::*;

/// One build, no variables and no prelude, with each symptom and on each route.
pub fn simple_findings() -> Vec<Finding> {
    let sides = routes().map(|route| Run { route: route.into(), ..run("-t 1") });
    let mut all = Vec::new();
    for b in sides.into_iter().chain([run("-t 1 -ub 1"), run("-t 1 -fa on -ngl 0")]) {
        all.push(finding(Verdict::Rounding, Expect::Identical, b.clone()));
        for mut each in [Verdict::Wrong, Verdict::NonFinite, Verdict::Tokens]
            .map(|verdict| finding(verdict, Expect::Close, b.clone()))
            .into_iter()
            .chain([failing(FailureKind::Crash, Stage::Decode), failing(FailureKind::Hang, Stage::Decode)])
        {
            let case = &mut each.minimal.case;
            (case.a.route, case.b) = (b.route.reference(b.batching()), b.clone());
            case.relation = if b.route.is_plain() { Relation::Given } else { Relation::Redo };
            all.push(each);
        }
    }
    all
}

#[test]
fn a_simple_case_takes_under_100_lines() {
    let length = |finding: &Finding| {
        let Evidence { case, comparison, .. } = &finding.minimal;
        (file(finding, None, "repro.c").lines().count(), format!("{}: {}", comparison.verdict, case.b.route))
    };
    let lengths: Vec<_> = simple_findings().iter().map(length).collect();
    println!("{lengths:?}");
    assert_eq!(Vec::from_iter(lengths.iter().filter(|(lines, _)| *lines >= 100)), Vec::<&(usize, String)>::new());
}

#[test]
fn no_line_is_wider_than_120_columns() {
    let sources = simple_findings().into_iter().chain(every_kind()).map(|finding| file(&finding, None, "repro.c"));
    let lines = sources.flat_map(|source| source.lines().map(String::from).collect::<Vec<_>>());
    // A user's own words stay whole.
    let wide = lines.filter(|line| line.len() > 120 && !line.contains("<img") && !line.contains("--fork-flag"));
    assert_eq!(wide.collect::<std::collections::BTreeSet<_>>(), [].into());
}

#[test]
fn only_what_one_side_does_alone_is_under_its_name() {
    let redo = Run { route: Pattern::Redo { at: 5, count: 1 }.into(), ..run("-t 1") };
    let mut finding = finding(Verdict::Wrong, Expect::Close, redo.clone());
    finding.minimal.case.a.route = redo.route.reference(redo.batching());
    let source = file(&finding, None, "repro.c");
    let start = "    decode(0, 5, 0, TEXT);\n    if (side == 'b') {\n        decode(5, 6, 0, DRAFT);\n        \
                 bool removed = llama_memory_seq_rm(memory, 0, 5, -1);\n";
    assert!(source.contains(start) && source.contains("    }\n    decode(5, 8, 0, TEXT);\n"), "{source}");
}

#[test]
fn two_builds_on_one_route_both_take_it() {
    let finding = both_on(Pattern::Copy { at: 5 });
    let source = file(&finding, None, "repro.c");
    assert!(source.contains("\n    llama_memory_seq_cp(memory, 0, 1, -1, -1);\n    decode(5, 8, 1);\n"), "{source}");
    assert!(source.contains("execvp(argv[side == 'a' ? 0 : 2], argv);"));
    assert!(file(&finding, None, "repro.sh").contains("no way to feed a text as both sides do"));
}

#[test]
fn the_program_has_the_text_for_the_users_model_and_the_twin_has_its_own() {
    let names = |finding| files(&finding, None).into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(" ");
    assert_eq!(names(moved_to_a_twin(false, false)), "repro.sh repro.c issue.md report.html");
    assert_eq!(names(moved_to_a_twin(true, false)), "repro.sh repro.c issue.md report.html twin-repro.sh twin-repro.c");
    let [own, twin] = ["repro.c", "twin-repro.c"].map(|name| file(&moved_to_a_twin(true, true), None, name));
    assert!(own.contains("<img") && own.contains("c.n_ubatch = 3") && own.contains(" *   ./repro MODEL.gguf\n"));
    assert!(own.contains("argv[1] = \"model.gguf\"") && own.contains("? 4.74e-5 : 1.50e-4;"), "{own}");
    assert!(twin.contains("the twin's text") && twin.contains("c.n_ubatch = 1") && twin.contains("cc twin-repro.c "));
    let alone = file(&moved_to_a_twin(true, false), None, "repro.c");
    assert!(alone.contains("twin-repro.c shows") && !alone.contains("\"model.gguf\""));
}
