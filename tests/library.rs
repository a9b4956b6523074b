//! The library's nine public names, used as a program written against the first release would use them.
//!
//! Never edit this to follow a change: if it stops compiling or passing, a released program has too. It has no
//! harness, because a program that uses the library must start with `serve_if_worker`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use pplfuzz::{Chunk, Error, Expect, Outcome, Summary, Verdict, compare, serve_if_worker};

const AS_COMMAND_LINE: &str = "LIBRARY_TEST_AS_COMMAND_LINE";

fn main() -> ExitCode {
    serve_if_worker();
    if std::env::var_os(AS_COMMAND_LINE).is_some() {
        return pplfuzz::main();
    }
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("PPLFUZZ_CACHE", folder.path()) };
    expectations_can_be_matched_exhaustively();
    verdicts_keep_their_order_and_names();
    errors_can_be_made_matched_and_boxed();
    let model = the_command_line_can_be_embedded(folder.path());
    two_sides_can_be_compared(&model);
    println!("library: 5 passed, 0 failed");
    ExitCode::SUCCESS
}

fn is_plain_data<T: Clone + std::fmt::Debug + Send + Sync + Unpin + std::panic::UnwindSafe + 'static>() {}

fn is_stored_data<T: PartialEq + serde::Serialize + serde::de::DeserializeOwned>() {}

fn expectations_can_be_matched_exhaustively() {
    is_plain_data::<Expect>();
    is_stored_data::<Expect>();
    for expect in <Expect as clap::ValueEnum>::value_variants().iter().copied().collect::<HashSet<Expect>>() {
        let name = match expect {
            Expect::Identical => "identical",
            Expect::Close => "close",
        };
        assert_eq!((expect.to_string(), serde_json::to_value(expect).unwrap()), (name.into(), name.into()));
    }
}

fn verdicts_keep_their_order_and_names() {
    is_plain_data::<Verdict>();
    is_stored_data::<Verdict>();
    let rising = [
        (Verdict::Skipped, "skipped"),
        (Verdict::Identical, "identical"),
        (Verdict::Indistinguishable, "indistinguishable"),
        (Verdict::Rounding, "rounding"),
        (Verdict::Wrong, "wrong"),
        (Verdict::NonFinite, "non-finite"),
        (Verdict::Tokens, "tokens"),
        (Verdict::Refused, "refused"),
        (Verdict::Crash, "crash"),
        (Verdict::Hang, "hang"),
    ];
    assert!(rising.is_sorted_by(|lower, higher| lower.0.cmp(&higher.0).is_lt()));
    assert_eq!(HashSet::from(rising).len(), rising.len());
    for (place, (verdict, name)) in rising.into_iter().enumerate() {
        assert_eq!((verdict.name(), verdict.to_string()), (name, name.into()));
        assert_eq!(serde_json::to_value(verdict).unwrap(), name);
        assert_eq!([verdict.breaks(Expect::Identical), verdict.breaks(Expect::Close)], [place >= 3, place >= 4]);
    }
}

fn errors_can_be_made_matched_and_boxed() {
    let source = std::io::Error::other("why");
    let errors = [
        (Error::Input("input".into()), "input"),
        (Error::Unusable("unusable".into()), "unusable"),
        (Error::Io { action: "read", path: PathBuf::from("file"), source }, "can't read file: why"),
        (Error::Interrupted, "interrupted"),
    ];
    for (error, message) in errors {
        let boxed: Box<dyn std::error::Error + Send + Sync> = error.into();
        assert_eq!(boxed.to_string(), message);
    }
}

fn the_command_line_can_be_embedded(folder: &Path) -> PathBuf {
    let model = folder.join("model.gguf");
    let run = |family: &str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(AS_COMMAND_LINE, "1").args(["model", "new", family, "--type", "f16", "-o"]).arg(&model);
        command.output().unwrap().status.code()
    };
    assert_eq!([run("no-such-family"), run("llama")], [Some(2), Some(0)]);
    model
}

fn two_sides_can_be_compared(model: &Path) {
    is_plain_data::<Outcome>();
    is_stored_data::<Summary>();
    is_stored_data::<Chunk>();
    let compare: fn(&Path, &Path, &str, &str, Expect) -> Result<Outcome, Error> = compare;
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpora/seeds/prose.txt");
    let (a, b) = ("-c 16 --chunks 2 -t 1 -fa off", "-c 16 --chunks 2 -t 1 -fa on");

    let Outcome { verdict, is_finding, a: summary, b: other, report, .. } =
        compare(model, &text, a, b, Expect::Identical).unwrap();
    assert_eq!((verdict, is_finding, report.lines().next()), (Verdict::Rounding, true, Some("rounding")));
    assert!(summary != other && summary != Summary::default());
    let Summary { tokens, chunks, .. } = summary;
    let (tokens, chunks): (usize, Vec<Chunk>) = (tokens, chunks);
    assert!(tokens > 32 && chunks.len() == 2);
    for Chunk { perplexity, bits, .. } in chunks {
        assert_eq!(perplexity, Some(f64::from_bits(u64::from_str_radix(&bits, 16).unwrap())));
    }

    assert!(!compare(model, &text, a, b, Expect::Close).unwrap().is_finding);
    assert_eq!(compare(model, &text, a, a, Expect::Identical).unwrap().verdict, Verdict::Identical);
    assert!(matches!(compare(model, &text, "-ub 0", b, Expect::Close), Err(Error::Input(_))));
    assert!(matches!(compare(model, Path::new("absent"), a, b, Expect::Close), Err(Error::Io { action: "read", .. })));
}
