//! The files of a finding, on the built-in llama.cpp.

#![cfg(feature = "builtin")]

mod common;

use std::path::Path;

use common::Sandbox;
use common::unpacked::{HOSTILE_TEXT, Unpacked};
use serde_json::{Value, json};

/// Flash attention changes bits, so these sides always give a finding.
const SIDES: &str = "--a '-fa off' --b '-fa on' --shrink-time 0s -- -c 24 -b 24 -ub 7 -t 1 --chunks 2";

/// repro.c must see exactly the difference that pplfuzz saw, which it does only if it makes the same calls.
#[track_caller]
fn assert_program_sees_the_same(finding: &Unpacked, model: &Path) {
    let prefix = Path::new(env!("PPLFUZZ_BUILTIN_HEADERS")).parent().unwrap();
    let libraries = ["-lllama", "-lggml", "-lggml-cpu", "-lggml-base", "-lstdc++", "-lm", "-fopenmp", "-rdynamic"];
    let printed = finding.program(&[finding.compile(prefix, &libraries)], model).exits(1).stdout;
    let seen = &finding.record["minimal"]["comparison"]["difference"];
    let (counts, rest) = printed.split_once(" positions, by up to ").unwrap();
    assert!(counts.ends_with(&format!("differ at {} of {}", seen["differing"], seen["compared"])), "{printed}{seen}");
    let largest = format!("{:.2e}", seen["max_logit_difference"].as_f64().unwrap());
    assert_eq!(rest.lines().next().unwrap().parse::<f64>(), largest.parse(), "{printed}");
}

/// Saves a finding, edits its case, and has `shrink` confirm and save that as it is.
fn edited(sandbox: &Sandbox, plain: &Unpacked, name: &str, edit: impl FnOnce(&mut Value)) -> Unpacked {
    let mut record = plain.record.clone();
    edit(&mut record["minimal"]["case"]);
    std::fs::write(plain.folder.join("finding.json"), record.to_string()).unwrap();
    let folder = shlex::try_quote(plain.folder.to_str().unwrap()).unwrap();
    Unpacked::of(sandbox, "shrink", &format!("{folder} --shrink-time 0s --out {name}"))
}

#[test]
fn the_program_travels_every_route_as_a_worker_does() {
    assert_every_route_is_travelled(SIDES);
}

/// With one chunk the program has no loop over chunks, and finds its rows another way.
#[test]
fn the_program_for_one_chunk_travels_every_route_too() {
    assert_every_route_is_travelled(&SIDES.replace("--chunks 2", "--chunks 1"));
}

fn assert_every_route_is_travelled(sides: &str) {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let plain = Unpacked::of(&sandbox, "shrink", &format!("-m {model} -f prose.txt {sides}"));
    assert_program_sees_the_same(&plain, &sandbox.path(&model));
    let routes = json!({
        "pieces": {"sizes": [1, 9, 3]},
        "stepwise": {"at": 15},
        "split": {"at": 13},
        "redo": {"at": 16, "count": 3},
        "copy": {"at": 13},
        "restore": {"at": 17},
        "interleave": {"size": 5, "beside": 9},
        "shift": {"at": 15, "by": 100},
        "steps": [
            {"shift": {"sequence": 1, "to": 7}},
            {"decode": {"sequence": 0, "to": 14, "calls": [3, 2], "beside": {"sequence": 1, "tokens": 2}}},
            {"save": {"sequence": 0}},
            {"remove": {"sequence": 1, "from": 3}},
            {"restore": {"sequence": 2}},
            {"remove": {"sequence": 2, "from": 9}},
            {"shift": {"sequence": 2, "to": 30}},
            {"decode": {"sequence": 2, "to": null, "calls": [], "beside": null}},
        ],
    });
    let part = |sequence: u32, text: u32, draft: u32| json!({"sequence": sequence, "text": text, "draft": draft});
    let batch = |parts: &[Value], rounds: u32, mixed: bool, outputs: &str| json!({"batch": {"parts": parts, "rounds": rounds, "mixed": mixed, "outputs": outputs}});
    let to_the_end = json!({"decode": {"sequence": 0, "to": null, "calls": [], "beside": null}});
    let slots = json!({"steps": [
        batch(&[part(2, 11, 0), part(0, 13, 0)], 1, true, "few"),
        {"checkpoint": {"sequence": 0, "on_device": false}},
        {"checkpoint": {"sequence": 2, "on_device": true}},
        batch(&[part(0, 1, 0), part(1, 0, 2), part(2, 2, 0)], 4, false, "all"),
        "save-all",
        {"rollback": {"sequence": 0}},
        {"abort": {"draft": {"sequence": 0, "tokens": 9}, "after": 50}},
        {"overfill": {"sequence": 3}},
        batch(&[part(0, 3, 2)], 1, false, "last"),
        {"rollback": {"sequence": 2}},
        "restore-all",
        {"adapter": {"on": true}},
        {"embeddings": {"on": true}},
        {"draft": {"sequence": 1, "tokens": 2}},
        {"embeddings": {"on": false}},
        {"adapter": {"on": false}},
        {"keep": {"sequence": 0}},
        {"remove": {"sequence": 0, "from": 16}},
        to_the_end,
    ]});
    let idle = |call: &str, sequence: u32| json!({"idle": {"call": call, "sequence": sequence}});
    let at_the_edges = json!({"steps": [
        batch(&[part(0, 0, 9)], 1, false, "all"),
        "forget",
        idle("reload-empty", 1),
        batch(&[part(0, 15, 0), part(1, 0, 9)], 1, false, "all"),
        idle("remove-nothing", 0),
        idle("copy-to-itself", 1),
        idle("shift-by-zero", 0),
        idle("invalid-batches", 0),
        {"remove-from-all": {"from": 7}},
        to_the_end,
    ]});
    let in_other_mode = json!({"steps": [{"embeddings": {"on": true}}, {"adapter": {"on": true}}, to_the_end]});
    let named = routes.as_object().unwrap().iter().map(|(name, numbers)| (name.as_str(), json!({name: numbers})));
    for (name, route) in named.chain([("slots", slots), ("edges", at_the_edges), ("modes", in_other_mode)]) {
        let finding = edited(&sandbox, &plain, name, |case| {
            case["b"]["route"] = route.clone();
            if name == "modes" {
                case["a"]["route"] = route.clone();
            }
        });
        assert_eq!(finding.record["minimal"]["case"]["b"]["route"], route);
        assert_program_sees_the_same(&finding, &sandbox.path(&model));
        assert!(finding.script(&[]).exits(125).stdout.contains("repro.c"));
        assert!(finding.read("issue.md").contains("llama-perplexity cannot show this fault"));
    }
}

#[test]
fn the_program_cuts_a_middle_range_out_as_a_worker_does() {
    let sandbox = Sandbox::new();
    let one_layer = "--family llama --set layers=1 --type f16 --runs 1 --seed 1";
    let plain = Unpacked::of(&sandbox, "fuzz", &format!("{one_layer} {}", SIDES.replace("--chunks 2", "--chunks 1")));
    let cut = |tokens: u32, to: u32| json!({"cut": {"draft": {"sequence": 0, "tokens": tokens}, "to": to}});
    let route = json!({"steps": [cut(3, 5), cut(4, 11), {"decode": {"sequence": 0}}]});
    let finding = edited(&sandbox, &plain, "cut", |case| case["b"]["route"] = route);
    assert_eq!(finding.record["minimal"]["comparison"]["verdict"], "rounding");
    assert_program_sees_the_same(&finding, Path::new("none"));
}

#[test]
fn the_program_runs_a_prelude_and_gives_each_side_its_switches() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f16");
    let plain = Unpacked::of(&sandbox, "shrink", &format!("-m {model} -f prose.txt {SIDES}"));
    let finding = edited(&sandbox, &plain, "prelude", |case| {
        // This switch changes the bits of a quantized cache.
        case["b"]["side"]["knobs"]["LLAMA_ATTN_ROT_DISABLE"] = "1".into();
        case["b"]["side"]["knobs"]["cache-type-k"] = "q8_0".into();
        let mut earlier = [case["b"].clone(), case["b"].clone(), case["b"].clone()];
        earlier[0]["side"]["knobs"]["no-mmap"] = "on".into();
        earlier[1]["side"]["knobs"]["ctx-size"] = "8".into();
        case["b"]["prelude"] = json!(earlier);
    });
    let source = finding.read("repro.c");
    // The last earlier run leaves its context to the run that counts.
    assert_eq!([source.matches("release(true);").count(), source.matches("release(false);").count()], [1, 1]);
    assert_program_sees_the_same(&finding, &sandbox.path(&model));
    finding.script(&[]).exits(125);
}

#[test]
fn a_hostile_text_under_a_path_with_spaces_stays_text() {
    let sandbox = Sandbox::new();
    let model = "my $(touch ran) model.gguf";
    std::fs::rename(sandbox.path(&sandbox.model("llama", "f16")), sandbox.path(model)).unwrap();
    sandbox.write("hostile.txt", HOSTILE_TEXT.repeat(2));
    let finding = Unpacked::of(&sandbox, "shrink", &format!("-m '{model}' -f hostile.txt --out 'my findings' {SIDES}"));
    assert!(finding.read("data.txt").starts_with("</script></pre>"));
    assert_program_sees_the_same(&finding, &sandbox.path(model));
    assert!(finding.script(&["no such build"]).exits(125).stdout.contains("found no llama-perplexity"));
    assert!(!finding.ran_the_text());
    let page = finding.read("report.html");
    assert!(page.contains("&lt;") && !["</script", "<img", "\0"].iter().any(|raw| page.contains(raw)), "{page}");
    assert!(!finding.read("issue.md").contains('\0'));
}

#[test]
fn no_file_names_the_home_folder() {
    let sandbox = Sandbox::new();
    let home = sandbox.path("").canonicalize().unwrap().display().to_string();
    let model = sandbox.model("llama", "f16");
    let line =
        format!("shrink --json -m {home}/{model} -f prose.txt --a 'KERNELS={home}/kernels -fa off' --b '-fa on'");
    let mut command = sandbox.command(&format!("{line} --shrink-time 0s -- -c 8 -b 8 -t 1 --chunks 1"));
    let found = common::Outcome::of(command.env("HOME", &home)).exits(1).json();
    for name in ["repro.sh", "repro.c", "issue.md", "report.html"] {
        let path = sandbox.path(found["findings"][0]["path"].as_str().unwrap()).join(name);
        let content = std::fs::read_to_string(path).unwrap();
        assert!(content.contains("KERNELS") && !content.contains(&home), "{name}: {content}");
    }
}
