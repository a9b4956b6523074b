//! The shapes that a user's build comes in, and the ways to name one.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use crate::common::{Outcome, Sandbox};
use crate::fetched::build;
use crate::stock::compile;

/// These two give a Mamba-2 model with groups of heads very different perplexities, which tells whose code ran.
const OLD: u32 = 6191;
const NEW: u32 = 6441;
const FLAGS: &str = "-c 32 -b 32 -t 1 --chunks 2";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run("model new mamba2 --set ssm_groups=2 --set ssm_heads_per_group=2 -o m.gguf").exits(0);
    sandbox
}

fn perplexity(side: &str) -> String {
    format!("perplexity {side} -m m.gguf -f prose.txt {FLAGS}")
}

fn compare(a: &str, b: &str) -> String {
    format!("compare -m m.gguf -f prose.txt --a '{a}' --b '{b}' --json -- {FLAGS}")
}

fn copy_files(from: &Path, to: &Path, wanted: impl Fn(&str) -> bool) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().flatten().filter(|entry| wanted(&entry.file_name().to_string_lossy())) {
        fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}

/// Copies a build's own libraries and two programs, and links to the libraries of its dependencies.
fn copy_binaries(number: u32, programs: &Path, libraries: &Path) {
    let prefix = build(number);
    let (bin, lib) = (Path::new(&prefix).join("bin"), Path::new(&prefix).join("lib"));
    copy_files(&bin, programs, |name| name == "llama-perplexity" || name == "llama-tokenize");
    copy_files(&lib, libraries, |name| name.starts_with("libllama") || name.starts_with("libggml"));
    for entry in fs::read_dir(lib).unwrap().flatten().filter(|entry| entry.path().is_file()) {
        if !libraries.join(entry.file_name()).exists() {
            symlink(entry.path(), libraries.join(entry.file_name())).unwrap();
        }
    }
}

/// Leaves `checkout/build` as CMake would.
fn cmake_build(sandbox: &Sandbox, number: u32) {
    let bin = sandbox.path("checkout/build/bin");
    copy_binaries(number, &bin, &bin);
    sandbox.write("checkout/build/CMakeCache.txt", "BUILD_SHARED_LIBS:BOOL=ON\n");
}

/// Both engines run that build's code, and no other's.
#[track_caller]
fn assert_runs_as(sandbox: &Sandbox, side: &str, number: u32) {
    let wanted = sandbox.run(&perplexity(&build(number))).exits(0).stdout;
    for engine in ["library", "tool"] {
        assert_eq!(sandbox.run(&perplexity(&format!("{side} --engine {engine}"))).exits(0).stdout, wanted, "{engine}");
    }
}

#[test]
fn a_cmake_build_is_found_from_its_checkout_its_folder_or_a_program() {
    let sandbox = sandbox();
    cmake_build(&sandbox, NEW);
    for name in ["checkout", "checkout/build", "checkout/build/bin/", "checkout/build/bin/llama-perplexity"] {
        assert_runs_as(&sandbox, name, NEW);
    }
}

#[test]
fn a_release_archive_and_each_package_s_layout_give_exact_logits() {
    let sandbox = sandbox();
    copy_binaries(NEW, &sandbox.path("files"), &sandbox.path("files"));
    let layouts = [
        ("zip", "zip/build/bin"),
        ("tar", "tar/llama-b6441"),
        ("image", "image/app"),
        ("venv", "venv/lib/python3.11/site-packages/llama_cpp/lib"),
        ("site/llama_cpp", "site/llama_cpp/lib"),
        ("ollama", "ollama/lib/ollama"),
    ];
    for (name, folder) in layouts {
        fs::create_dir_all(sandbox.path(folder).parent().unwrap()).unwrap();
        fs::rename(sandbox.path("files"), sandbox.path(folder)).unwrap();
        assert_eq!(sandbox.run(&compare(name, &build(NEW))).exits(0).json()["verdict"], "identical", "{name}");
        fs::rename(sandbox.path(folder), sandbox.path("files")).unwrap();
    }
}

#[test]
fn backends_that_are_loaded_at_run_time_are_found() {
    let sandbox = sandbox();
    cmake_build(&sandbox, NEW);
    // The linked CPU backend offers nothing, and the real one comes as a plug-in, as with GGML_BACKEND_DL.
    fs::rename(sandbox.path("checkout/build/bin/libggml-cpu.so"), sandbox.path("kernels.so")).unwrap();
    compile(&sandbox, "checkout/build/bin/libggml-cpu.so", "void *ggml_backend_cpu_reg(void) { return 0; }");
    sandbox.run(&perplexity("checkout/build")).exits(125);
    let plug_in = format!(
        "#include <dlfcn.h>\nint ggml_backend_score(void) {{ return 1; }}\nvoid *ggml_backend_init(void) {{ \
         return ((void *(*)(void))dlsym(dlopen({:?}, RTLD_NOW | RTLD_DEEPBIND), \"ggml_backend_cpu_reg\"))(); }}",
        sandbox.path("kernels.so")
    );
    compile(&sandbox, "checkout/build/bin/libggml-cpu-x64.so", &plug_in);
    assert_runs_as(&sandbox, "checkout/build", NEW);
}

#[test]
fn a_bare_name_is_looked_up_on_the_path_and_a_tilde_is_the_home() {
    let sandbox = sandbox();
    let mut command = sandbox.command(&compare("llama-cli", "~/mine/bin/llama-perplexity -m ~/m.gguf"));
    symlink(build(NEW), sandbox.path("mine")).unwrap();
    command.env("PATH", format!("{}/bin:{}", build(NEW), std::env::var("PATH").unwrap()));
    assert_eq!(Outcome::of(command.env("HOME", sandbox.path("."))).exits(0).json()["verdict"], "identical");
}

#[test]
fn a_folder_is_followed_through_a_rebuild() {
    let sandbox = sandbox();
    cmake_build(&sandbox, OLD);
    assert_runs_as(&sandbox, "checkout/build", OLD);
    cmake_build(&sandbox, NEW);
    assert_runs_as(&sandbox, "checkout/build", NEW);
}

#[test]
fn a_rebuild_in_the_middle_of_a_command_ends_it() {
    let sandbox = sandbox();
    cmake_build(&sandbox, NEW);
    sandbox.write("checkout/build/bin/llama-server", "");
    for (file, engine) in [("libllama.so", "library"), ("libllama.so", "tool"), ("llama-server", "library")] {
        let touch = format!(
            "#include <utime.h>\n__attribute__((constructor)) static void touch(void) {{ \
             utime(\"checkout/build/bin/{file}\", 0); }}"
        );
        let toucher = compile(&sandbox, "touch.so", &touch);
        let side = format!("LD_PRELOAD={toucher} checkout/build --engine {engine}");
        sandbox.run(&perplexity(&side)).refuses(&["was rebuilt", "start again"]);
    }
}

#[test]
fn the_other_side_s_libraries_are_outranked_or_refused() {
    let sandbox = sandbox();
    cmake_build(&sandbox, NEW);
    assert_runs_as(&sandbox, &format!("LD_LIBRARY_PATH={}/lib checkout/build", build(OLD)), NEW);
    for (engine, library) in [("library", "libllama"), ("library", "libggml-cpu"), ("tool", "libggml-cpu")] {
        let side = format!("LD_PRELOAD={}/lib/{library}.so {} --engine {engine}", build(OLD), build(NEW));
        sandbox.run(&perplexity(&side)).refuses(&[&format!("{OLD}/lib/"), "instead of its own", "LD_PRELOAD"]);
    }
}

#[test]
fn a_pinned_knob_that_a_build_lacks_is_an_error() {
    let sandbox = sandbox();
    for engine in ["library", "tool"] {
        for (before, after, lacking) in
            [("", "--rs-snapshots 2", "--rs-snapshots"), ("GGML_CPU_DISABLE_FUSION=1", "", "FUSION")]
        {
            let side = format!("{before} {} {after} --engine {engine}", build(NEW));
            sandbox.run(&perplexity(&side)).refuses(&["lacks", lacking, "leave it out"]);
        }
    }
}

#[test]
fn a_library_that_is_not_llama_cpp_s_leaves_the_build_to_the_tool_engine() {
    let sandbox = sandbox();
    fs::create_dir(sandbox.path("odd")).unwrap();
    compile(&sandbox, "odd/libllama.so", "void llama_eval(void) {}");
    sandbox.run(&perplexity("odd")).refuses(&["has no function llama_", "llama-perplexity"]);
    sandbox.write(
        "odd/llama-perplexity",
        format!("#!/bin/sh\nLD_LIBRARY_PATH= exec {}/bin/llama-perplexity \"$@\"", build(NEW)),
    );
    fs::set_permissions(sandbox.path("odd/llama-perplexity"), PermissionsExt::from_mode(0o755)).unwrap();
    let outcome = sandbox.run(&perplexity("odd")).exits(0);
    assert!(outcome.stderr.contains("has no function llama_"), "{}", outcome.stderr);
    assert_eq!(outcome.stdout, sandbox.run(&perplexity(&build(NEW))).stdout);
}

#[test]
fn a_pasted_server_command_is_a_side() {
    let sandbox = sandbox();
    let pasted =
        format!("{}/bin/llama-server -m m.gguf -c 24 --port 8080 --temp 0.6 -ngl 99 --jinja -np 4", build(NEW));
    for (engine, verdict) in [("library", "identical"), ("tool", "indistinguishable")] {
        let line = format!("compare -f prose.txt --a '{pasted}' --b '' --engine {engine} --json -- -b 24 --chunks 1");
        let outcome = sandbox.run(&line).exits(0);
        assert_eq!(
            (&outcome.json()["verdict"], &outcome.json()["difference"]["compared"]),
            (&verdict.into(), &11.into())
        );
        for note in ["touch logits: --jinja --port --temp\n", "not tested: -np\n"] {
            assert_eq!(outcome.stderr.matches(note).count(), 1, "{}", outcome.stderr);
        }
    }
}

#[test]
fn each_side_may_have_its_own_model() {
    let sandbox = sandbox();
    let [exact, rounded] = ["f32", "f16"].map(|weights| sandbox.model("llama", weights));
    sandbox.run("model new llama --seed 5 -o other.gguf").exits(0);
    for engine in ["library", "tool"] {
        for (model, verdict) in [(rounded.as_str(), "rounding"), ("other.gguf", "wrong")] {
            let sides = format!("--a '{} -m {exact}' --b '-m {model}' --engine {engine}", build(NEW));
            let outcome = sandbox.run(&format!("compare -f prose.txt {sides} --json -- {FLAGS}")).exits(1);
            assert_eq!(outcome.json()["verdict"], verdict);
        }
    }
}

fn fuzz(sandbox: &Sandbox, [a, b]: [&str; 2], options: &str) -> Outcome {
    sandbox
        .run(&format!("fuzz -m m.gguf --a {a} --b {b} --seed 1 --jobs 1 --time 1h --shrink-time 1h {options} --json"))
}

fn assert_the_fault_between_two_builds_is_found_and_shrunk(engine: &str) {
    let sandbox = sandbox();
    let options = format!("--expect close --runs 20 --max-findings 1 --engine {engine}");
    let result = fuzz(&sandbox, [&build(OLD), &build(NEW)], &options).exits(1).json();
    let finding = &result["findings"][0];
    assert!(finding["verdict"] == "wrong" && finding["chunk_tokens"].as_u64().unwrap() <= 8, "{result}");
    let path = finding["path"].as_str().unwrap();
    for (older, code) in [(OLD, 1), (6999, 0)] {
        let builds = format!("--build-a {} --build-b {}", build(older), build(NEW));
        sandbox.run(&format!("replay {path} {builds} --engine {engine}")).exits(code);
    }
}

#[test]
fn the_library_engine_finds_and_shrinks_a_real_fault_between_two_builds() {
    assert_the_fault_between_two_builds_is_found_and_shrunk("library");
}

#[test]
fn the_tool_engine_finds_and_shrinks_a_real_fault_between_two_builds() {
    assert_the_fault_between_two_builds_is_found_and_shrunk("tool");
}

#[test]
fn rounding_between_builds_and_copies_gives_no_finding() {
    let sandbox = sandbox();
    copy_binaries(NEW, &sandbox.path("copy/bin"), &sandbox.path("copy/lib"));
    // The older build does fault on such a state, which 7126 mends. The tool engine restores none.
    let real = "crash while decoding: llama_memory_recurrent::state_read_meta | m.gguf | \
                llama_state_seq_set_data of an empty sequence";
    for (engine, runs, differences) in [("library", 100, &[real][..]), ("tool", 20, &[])] {
        for (other, expect, wanted) in [(&build(7126)[..], "close", differences), ("copy", "identical", &[])] {
            let options = format!("--expect {expect} --runs {runs} --engine {engine} --out {engine}-{expect}");
            let result = fuzz(&sandbox, [&build(NEW), other], &options).exits(i32::from(!wanted.is_empty())).json();
            let signatures = Vec::from_iter(result["findings"].as_array().unwrap().iter().map(|it| &it["signature"]));
            assert_eq!(signatures, wanted);
            assert!(result["comparisons"].as_u64().unwrap() >= runs * 9 / 10, "{result}");
        }
    }
}
