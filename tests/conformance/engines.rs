//! One set of tests that the built-in, library and tool engines all pass, and then what only the tool engine needs.

use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::common::{Outcome, Sandbox};
use crate::fetched::{build, smollm2};

/// An engine, and a sandbox with a small F32 model.
struct Bench {
    sandbox: Sandbox,
    build: String,
    engine: &'static str,
}

impl Bench {
    fn new(build: String, engine: &'static str) -> Bench {
        let sandbox = Sandbox::new();
        sandbox.run("model new llama -o m.gguf").exits(0);
        Bench { sandbox, build, engine }
    }

    fn perplexity(&self, flags: &str) -> Command {
        self.sandbox.command(&format!("perplexity {} -m m.gguf -t 1 {flags} --engine {}", self.build, self.engine))
    }

    fn scores(&self, flags: &str) -> Value {
        Outcome::of(&mut self.perplexity(&format!("{flags} --json"))).exits(0).json()
    }

    fn compare(&self, b: &str, options: &str) -> Outcome {
        let Bench { build, engine, .. } = self;
        let sides = format!("--a '{build}' --b '{b}' --engine {engine} {options}");
        self.sandbox.run(&format!("compare -m m.gguf -f prose.txt {sides} --json -- -c 48 -b 96 --chunks 3 -t 1"))
    }

    /// Starts a long run, and returns pplfuzz and the process that is decoding.
    fn start_long_run(&self) -> (Child, u32) {
        self.sandbox.write("long.txt", "a b c d ".repeat(200_000));
        let mut command = self.perplexity("-f long.txt -c 2048 -ub 1");
        command.env("PPLFUZZ_CACHE", self.sandbox.path("cache")).stdout(Stdio::piped()).stderr(Stdio::piped());
        let parent = command.spawn().unwrap();
        let is_busy_child = |process: &u32| {
            let number = |field: &String| field.parse::<u32>().unwrap();
            status(*process).is_some_and(|fields| number(&fields[1]) == parent.id() && number(&fields[11]) > 100)
        };
        let processes = || std::fs::read_dir("/proc").unwrap().flatten();
        let child =
            eventually(|| processes().flat_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_busy_child));
        (parent, child)
    }
}

/// A process's state, its parent, and so on.
fn status(process: u32) -> Option<Vec<String>> {
    let line = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    Some(line.rsplit_once(')')?.1.split_whitespace().map(String::from).collect())
}

fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "it never happened"),
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn signal(process: u32, name: &str) {
    Outcome::of(Command::new("sh").arg("-c").arg(format!("kill -{name} {process}"))).exits(0);
}

#[track_caller]
fn assert_near(ours: &Value, wanted: &Value, tolerance: f64) {
    let values = |scores: &Value| -> Vec<f64> {
        scores["chunks"].as_array().unwrap().iter().map(|chunk| chunk["perplexity"].as_f64().unwrap()).collect()
    };
    assert_eq!((&ours["tokens"], values(ours).len()), (&wanted["tokens"], values(wanted).len()));
    assert!(values(ours).iter().zip(values(wanted)).all(|(a, b)| (a / b - 1.0).abs() < tolerance), "{ours} {wanted}");
}

const EXACT: &str = "-fa off -ctk f32 -ctv f32";

fn every_batching_gives_the_same_scores(bench: Bench) {
    let flags = format!("-f prose.txt -c 40 --chunks 5 {EXACT}");
    let wanted = bench.sandbox.run(&format!("perplexity -m m.gguf {flags} -b 40 --json")).exits(0).json();
    for batching in ["-b 120", "-b 7", "-b 80 -ub 1 -kvu"] {
        assert_near(&bench.scores(&format!("{flags} {batching}")), &wanted, 1e-4);
    }
}

fn exactly_one_chunk_of_any_bytes_is_enough(bench: Bench) {
    for text in ["a\\n\\t<s></s>\0 \u{feff}th", "one, two  \r\n\n\n", "and then 12", "tabs\tand é  "] {
        bench.sandbox.write("t.txt", text);
        let built_in = |chunk: &str| {
            bench
                .sandbox
                .run(&format!("perplexity -m m.gguf -bf t.txt {EXACT} -c {chunk} -b {chunk} --json"))
                .exits(0)
                .json()
        };
        let tokens = built_in("3")["tokens"].to_string();
        assert_near(&bench.scores(&format!("-bf t.txt {EXACT} -c {tokens} -b {tokens}")), &built_in(&tokens), 1e-4);
    }
}

fn less_than_a_chunk_is_refused(bench: Bench) {
    Outcome::of(&mut bench.perplexity("-f prose.txt -c 2000")).refuses(&["a chunk needs 2000", "lower -c"]);
}

fn inherited_settings_change_nothing(bench: Bench) {
    let flags = "-f prose.txt -c 32 -b 32 --chunks 2";
    let variables = [("LLAMA_ARG_ROPE_FREQ_BASE", "7"), ("LLAMA_LOG_VERBOSITY", "-1")];
    let plain = Outcome::of(&mut bench.perplexity(flags)).exits(0);
    assert_eq!(Outcome::of(bench.perplexity(flags).envs(variables)).exits(0).stdout, plain.stdout);
}

fn equal_sides_are_identical_only_where_every_bit_was_seen(bench: Bench) {
    let result = bench.compare("", "").exits(0).json();
    assert_eq!(result["verdict"], if bench.engine == "tool" { "indistinguishable" } else { "identical" });
    assert_eq!(result["difference"]["compared"], 3 * 23);
}

fn a_harmless_change_is_rounding(bench: Bench) {
    assert_eq!(bench.compare(EXACT, "--expect close").exits(0).json()["verdict"], "rounding");
}

fn every_override_reaches_the_model(bench: Bench) {
    let (idle, loud) = ("general.name=str:x", "llama.rope.freq_base=float:3");
    for overrides in [[idle, loud], [loud, idle]] {
        let result = bench.compare(&format!("--override-kv {}", overrides.join(",")), "--expect close").exits(1).json();
        assert_eq!(result["verdict"], "wrong");
    }
}

fn other_tokens_are_a_verdict(bench: Bench) {
    let side = "--override-kv tokenizer.ggml.add_bos_token=bool:false";
    assert_eq!(bench.compare(side, "").exits(1).json()["verdict"], "tokens");
}

fn nan_is_a_verdict(bench: Bench) {
    let result = bench.compare("-fa off --rope-freq-scale 3e38", "").exits(1).json();
    assert_eq!(result["verdict"], "non-finite");
}

fn a_model_that_does_not_load_is_a_refusal(bench: Bench) {
    let result = bench.compare("--override-kv llama.block_count=int:9", "").exits(1).json();
    assert_eq!((&result["verdict"], &result["b"]["failure"]["stage"]), (&"refused".into(), &"load".into()));
    assert!(result["b"]["failure"]["log"].to_string().contains("blk.2"), "{result}");
}

fn a_death_is_reported_with_its_signal(bench: Bench) {
    let (parent, child) = bench.start_long_run();
    signal(child, "ABRT");
    let stderr = Outcome::from(parent.wait_with_output().unwrap()).exits(1).stderr;
    assert!(stderr.contains("killed by SIGABRT"), "{stderr}");
}

fn a_stopped_process_is_a_hang(bench: Bench) {
    let (parent, child) = bench.start_long_run();
    signal(child, "STOP");
    let stderr = Outcome::from(parent.wait_with_output().unwrap()).exits(1).stderr;
    assert!(stderr.contains("did nothing for"), "{stderr}");
}

fn kill_9_leaves_no_process_and_no_scratch_file(bench: Bench) {
    let (mut parent, child) = bench.start_long_run();
    parent.kill().unwrap();
    parent.wait().unwrap();
    eventually(|| status(child).is_none_or(|fields| fields[0] == "Z").then_some(()));
    let files = walkdir::WalkDir::new(bench.sandbox.path("cache")).into_iter().flatten();
    let left =
        files.filter(|entry| entry.file_type().is_file() && !entry.path().parent().unwrap().ends_with("layouts"));
    assert_eq!(left.count(), 0);
}

macro_rules! for_every_engine {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            use super::*;

            #[test]
            fn built_in() {
                $test(Bench::new("builtin".into(), "auto"));
            }

            #[test]
            fn library() {
                $test(Bench::new(build(7880), "library"));
            }

            #[test]
            fn tool() {
                $test(Bench::new(build(7880), "tool"));
            }
        })*
    };
}

for_every_engine! {
    every_batching_gives_the_same_scores,
    exactly_one_chunk_of_any_bytes_is_enough,
    less_than_a_chunk_is_refused,
    inherited_settings_change_nothing,
    equal_sides_are_identical_only_where_every_bit_was_seen,
    a_harmless_change_is_rounding,
    every_override_reaches_the_model,
    other_tokens_are_a_verdict,
    nan_is_a_verdict,
    a_model_that_does_not_load_is_a_refusal,
    a_death_is_reported_with_its_signal,
    a_stopped_process_is_a_hang,
    kill_9_leaves_no_process_and_no_scratch_file,
}

/// A folder that holds only a llama-perplexity, which runs `script` on a text and otherwise is the build's own.
/// In the script, `$real` is that one.
fn lone_tool(number: u32, script: &str) -> Bench {
    let bench = Bench::new("./lone".into(), "auto");
    std::fs::create_dir(bench.sandbox.path("lone")).unwrap();
    let real = format!("{}/bin/llama-perplexity", build(number));
    let wrapper = format!(
        "#!/bin/sh\nreal='{real}'\ncase \"$*\" in *' -c '1' '* | --*) ;; *)\n{script}\nesac\nexec \"$real\" \"$@\"\n"
    );
    bench.sandbox.write("lone/llama-perplexity", wrapper);
    std::fs::set_permissions(bench.sandbox.path("lone/llama-perplexity"), PermissionsExt::from_mode(0o755)).unwrap();
    bench
}

#[test]
fn the_tool_engine_needs_no_llama_tokenize() {
    exactly_one_chunk_of_any_bytes_is_enough(lone_tool(6441, ""));
    for number in [5649, 9222] {
        let bench = lone_tool(number, "");
        assert_eq!(bench.compare(&build(number), "").exits(0).json()["verdict"], "indistinguishable");
    }
}

#[test]
fn the_tool_engine_says_once_that_it_sees_less() {
    let stderr = Bench::new(build(6441), "tool").compare(&build(7880), "--expect close").exits(0).stderr;
    assert_eq!(stderr.matches("sees less than the library engine").count(), 1, "{stderr}");
}

#[test]
fn output_that_lost_its_end_is_asked_for_again() {
    let flags = "-f prose.txt -c 32 -b 32 --chunks 3";
    let whole = Outcome::of(&mut Bench::new(build(6441), "library").perplexity(flags)).exits(0).stdout;
    let lose_twice =
        r#"echo >>tries; [ "$(wc -l <tries)" -gt 2 ] || { "$real" "$@" 2>&1 | sed '/\[2\]/{s/\[2\].*//;q}'; exit 0; }"#;
    let bench = lone_tool(6441, lose_twice);
    assert_eq!(Outcome::of(&mut bench.perplexity(flags)).exits(0).stdout, whole);
    assert_eq!(std::fs::read(bench.sandbox.path("tries")).unwrap().len(), 3);
}

#[test]
fn exit_0_without_results_is_a_failure() {
    let bench = lone_tool(6441, "echo calculating perplexity; exit 0");
    let result = bench.compare(&build(6441), "").exits(1).json();
    assert_eq!(result["verdict"], "refused");
    assert!(result["a"]["failure"]["message"].as_str().unwrap().contains("without its results"));
    assert_eq!(Outcome::of(&mut bench.perplexity("-f prose.txt -c 32")).exits(1).stdout, "");
}

/// This build's sliding-window cache is too small for three sequences, and its tool then exits 0.
#[test]
fn a_failed_decode_is_a_refusal_with_llama_cpp_s_reason() {
    for engine in ["library", "tool"] {
        let bench = Bench::new(build(5649), engine);
        bench.sandbox.run("model new gemma3 -o window.gguf").exits(0);
        let flags = "-m window.gguf -f prose.txt -c 65 -b 200 -ub 32 --chunks 4";
        let stderr = Outcome::of(&mut bench.perplexity(flags)).exits(1).stderr;
        assert!(stderr.contains("while decoding: decode: failed to find a memory slot"), "{stderr}");
    }
}

#[test]
fn the_tool_gets_unknown_flags_and_every_setting_spelled_out() {
    let bench = lone_tool(7880, r#"echo " $* " >words"#);
    bench.scores("-f prose.txt -c 32 --chunks 1 --winogrande-tasks 7");
    let words = std::fs::read_to_string(bench.sandbox.path("words")).unwrap();
    for wanted in
        ["--winogrande-tasks 7", "-fit off", "--no-warmup", "-b 2048", "-ub 512", "-tb 1", "-fa auto", "-no-kvu"]
    {
        assert!(words.contains(&format!(" {wanted} ")), "no {wanted} in {words}");
    }
    Outcome::of(&mut bench.perplexity("-f prose.txt --fork-flag")).refuses(&["unknown flag --fork-flag"]);
    Outcome::of(&mut bench.perplexity("-f prose.txt --ppl-stride x"))
        .refuses(&["llama-perplexity says", "--ppl-stride"]);
}

/// A sure model puts most of its vocabulary, and here some next tokens, below what the tool saves.
#[test]
fn clipped_log_probabilities_make_no_difference_and_cost_no_perplexity() {
    let bench = lone_tool(7880, "");
    bench.sandbox.write("t.txt", "1, 2, 3, 4, 5, 6, 7,ocracy 9,");
    let sides = format!("--a {} --b ./lone", build(7880));
    let line = format!("compare -m {} -f t.txt {sides} --json -- -c 22 -b 22", smollm2("q8_0"));
    let result = bench.sandbox.run(&line).exits(0).json();
    assert_eq!(result["verdict"], "indistinguishable");
    assert_near(&result["a"], &result["b"], 2e-4);
}
