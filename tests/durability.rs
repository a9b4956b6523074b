//! Long campaigns lose nothing: not to `kill -9`, a full disk, or another run in the same folders.

// Stray workers are looked for in /proc.
#![cfg(all(feature = "builtin", target_os = "linux"))]

mod common;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use common::samples::files_in;
use common::{Outcome, Sandbox};
use rand::{Rng, SeedableRng};
use serde_json::Value;
use sha2::{Digest, Sha256};

/// Finds a fault at once, so that most of a short run is spent saving and shrinking.
const FAULTY: &str = "fuzz --a '-t 1 -fa off' --b '-t 1 -fa on' --jobs 1 --max-tokens 64 --corpus corpus";
/// Finds none, and so adds to the corpus all the time.
const HEALTHY: &str = "fuzz --a '-t 1' --b '-t 1' --jobs 1 --max-tokens 64 --corpus corpus";
const FOLDERS: [&str; 4] = ["crashes", "crashes/unconfirmed", "corpus", "corpus/pool"];
/// Only a broken run waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

fn start(sandbox: &Sandbox, line: &str) -> Child {
    sandbox.command(line).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn listed(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn scratch_folders(sandbox: &Sandbox) -> BTreeSet<PathBuf> {
    FOLDERS.iter().flat_map(|folder| listed(&sandbox.path(folder))).filter(|path| name(path).starts_with('.')).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    listed(folder).filter(|path| path.is_dir() && !name(path).starts_with('.') && name(path).contains('-')).collect()
}

/// Processes that work in the sandbox, as a worker does since it inherits its folder.
fn processes(sandbox: &Sandbox) -> usize {
    let folder = sandbox.path("").canonicalize().unwrap();
    listed(Path::new("/proc")).filter(|process| process.join("cwd").read_link().is_ok_and(|cwd| cwd == folder)).count()
}

/// Checks an entry without the help of the code that wrote it.
fn assert_whole(entry: &Path) {
    let mut files = files_in(entry);
    let record =
        files.get("finding.json").or(files.get("case.json")).unwrap_or_else(|| panic!("{entry:?} has no record"));
    let record: Value = serde_json::from_slice(record).unwrap();
    let case = record.get("case").unwrap_or(&record["minimal"]["case"]);
    let hash = |file: &str| hex::encode(Sha256::digest(&files[file]));
    for text in [&case["a"]["text"], &case["b"]["text"]] {
        assert_eq!(hash(text["file"].as_str().unwrap()), text["sha256"], "{entry:?}");
    }
    if name(entry.parent().unwrap()) == "crashes" {
        assert_eq!(hash("model.gguf"), case["a"]["model"]["generated"]["sha256"], "{entry:?}");
        let mut zip = zip::ZipArchive::new(std::io::Cursor::new(files.remove("finding.zip").unwrap())).unwrap();
        for (file, content) in files {
            let mut packed = Vec::new();
            zip.by_name(&file).unwrap().read_to_end(&mut packed).unwrap();
            assert!(packed == content, "{file} differs from its copy in the zip of {entry:?}");
        }
    }
}

fn assert_all_whole(sandbox: &Sandbox) {
    FOLDERS.iter().flat_map(|folder| entries(&sandbox.path(folder))).for_each(|entry| assert_whole(&entry));
}

#[test]
fn fifty_kills_leave_no_broken_file_and_no_worker_and_the_run_resumes() {
    let sandbox = Sandbox::new();
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let (mut amid_writes, mut amid_workers) = (0, 0);
    for round in 0..50 {
        // A known fault isn't saved again, so every few rounds start without one.
        if round % 3 == 0 {
            entries(&sandbox.path("crashes")).iter().for_each(|entry| std::fs::remove_dir_all(entry).unwrap());
        }
        let (had_finding, left_over) = (!entries(&sandbox.path("crashes")).is_empty(), scratch_folders(&sandbox));
        let fuzz = if round % 3 == 2 { HEALTHY } else { FAULTY };
        let mut run = start(&sandbox, &format!("{fuzz} --seed {round} --time 10m"));
        // Writes take so little of a run that chance alone would seldom hit one.
        if round % 3 == 0 {
            let is_saving = |folder: &PathBuf| folder.join("new/finding.json").exists() && !left_over.contains(folder);
            let is_saved = || !entries(&sandbox.path("crashes")).is_empty();
            wait_until("a finding is written", || scratch_folders(&sandbox).iter().any(is_saving) || is_saved());
            std::thread::sleep(Duration::from_micros(random.random_range(0..5_000)));
        } else {
            wait_until("the pool has a case", || fuzz == FAULTY || !entries(&sandbox.path("corpus/pool")).is_empty());
            std::thread::sleep(Duration::from_millis(random.random_range(0..400)));
        }
        amid_workers += usize::from(processes(&sandbox) > 1);
        run.kill().unwrap();
        let outcome = Outcome::from(run.wait_with_output().unwrap());
        assert_eq!(outcome.code, -1, "it ended by itself: {}", outcome.stderr);
        wait_until("every worker has gone", || processes(&sandbox) == 0);
        amid_writes += usize::from(!scratch_folders(&sandbox).is_subset(&left_over));
        assert_all_whole(&sandbox);
        assert!(!had_finding || !entries(&sandbox.path("crashes")).is_empty(), "round {round} lost a finding");
    }
    println!("{amid_writes} kills came amid a write, and {amid_workers} amid workers");
    assert!(amid_writes > 0 && amid_workers > 0, "no kill came at a moment that matters");

    let pool = entries(&sandbox.path("corpus/pool"));
    let resumed = sandbox.run(&format!("{FAULTY} --seed 50 --runs 200 --max-findings 1")).exits(1);
    assert!(!resumed.stderr.contains("passed over"), "{}", resumed.stderr);
    assert!(!pool.is_empty() && pool.iter().all(|entry| entry.exists()));
    assert_eq!(scratch_folders(&sandbox), BTreeSet::new());
    sandbox.run("replay crashes").exits(1);
}

#[test]
fn several_runs_share_their_folders() {
    let sandbox = Sandbox::new();
    // With one seed they save the same cases at about the same moments.
    let lines = [(FAULTY, 1), (FAULTY, 1), (HEALTHY, 0), (HEALTHY, 0)];
    for (run, exit) in lines.map(|(fuzz, exit)| (start(&sandbox, &format!("{fuzz} --seed 1 --runs 20")), exit)) {
        let outcome = Outcome::from(run.wait_with_output().unwrap()).exits(exit);
        assert!(!outcome.stderr.contains("passed over"), "{}", outcome.stderr);
    }
    assert_all_whole(&sandbox);
    assert_eq!(scratch_folders(&sandbox), BTreeSet::new());
    sandbox.run("replay crashes").exits(1);
}

/// Runs `script` in a shell, which finds `pplfuzz` and its arguments in "$@".
fn in_shell(sandbox: &Sandbox, launcher: &[&str], script: &str, line: &str) -> Outcome {
    let inner = sandbox.command(line);
    let mut command = Command::new(launcher[0]);
    command.args(&launcher[1..]).args(["-c", script, "sh"]).arg(inner.get_program()).args(inner.get_args());
    command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    Outcome::of(command.current_dir(sandbox.path("")))
}

#[test]
fn a_full_disk_is_a_clear_error_and_loses_no_earlier_finding() {
    let sandbox = Sandbox::new();
    sandbox
        .run("fuzz --a '-ctk f32' --b '-ctk f16' --jobs 1 --seed 1 --max-findings 1 --runs 200 --out earlier")
        .exits(1);
    let line = format!("{FAULTY} --seed 1 --runs 200 --max-findings 1 --out disk");
    std::fs::create_dir(sandbox.path("disk")).unwrap();

    let mount = "mount -t tmpfs -o size=64m none disk";
    let mut probe = Command::new("unshare");
    let can_mount = probe.args(["-rm", "sh", "-c", mount]).current_dir(sandbox.path("")).output();
    let (outcome, cause) = if can_mount.is_ok_and(|output| output.status.success()) {
        // The room that is left holds a finding's record and text, and not its model. The mount ends with the shell.
        let script = format!(
            "{mount} && cp -R earlier/. disk && head -c 40000 /dev/zero >disk/room || exit 99
             cat /dev/zero >disk/filler 2>/dev/null; rm disk/room
             \"$@\"; code=$?; rm disk/filler; cp -R disk after; exit $code"
        );
        (in_shell(&sandbox, &["unshare", "-rm", "sh"], &script, &line), "No space left")
    } else {
        println!("no file system can be mounted here, so a limit on the size of files stands in for a full disk");
        // The same run with room fills the cache, so that the limit first bites in the output folder.
        sandbox.run(&format!("{FAULTY} --seed 1 --runs 200 --max-findings 1 --out roomy")).exits(1);
        std::fs::remove_dir_all(sandbox.path("corpus")).unwrap();
        let script =
            "cp -R earlier/. disk; (trap '' XFSZ; ulimit -f 80; exec \"$@\"); code=$?; cp -R disk after; exit $code";
        (in_shell(&sandbox, &["sh"], script, &line), "File too large")
    };
    let stderr = outcome.exits(2).stderr;
    let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error:")).collect();
    assert!(errors.len() == 1 && errors[0].contains(cause), "{stderr}");
    let [earlier, after] = ["earlier", "after"].map(|folder| {
        let mut files = files_in(&sandbox.path(folder));
        files.remove("index.html");
        files
    });
    assert!(earlier == after, "{:?} became {:?}", earlier.keys(), after.keys());
    sandbox.run("replay after").exits(1);
}
