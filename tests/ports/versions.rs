//! llama.cpp 1.0.0, and ik_llama.cpp.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::common::Sandbox;
use crate::common::layout::{assert_layout_is_as_declared, layout_as_declared};
use crate::common::unpacked::Unpacked;
use crate::made::{assert_healthy, port};

const SMALL: &str = "-c 16 -b 16 --chunks 1 -t 1";

/// 1.0.0 with its headers, for repro.c.
fn prefix(sandbox: &Sandbox) -> PathBuf {
    let prefix = sandbox.path("prefix");
    fs::create_dir_all(prefix.join("include")).unwrap();
    for folder in ["include", "ggml/include"].map(|folder| port(&format!("source/llama.cpp/{folder}"))) {
        for header in fs::read_dir(folder).unwrap().flatten() {
            symlink(header.path(), prefix.join("include").join(header.file_name())).unwrap();
        }
    }
    symlink(port("newest"), prefix.join("lib")).unwrap();
    prefix
}

#[test]
fn the_newest_has_its_fields_where_its_headers_do_and_is_searched_unaided() {
    let (sandbox, newest) = (Sandbox::new(), port("newest"));
    let command =
        sandbox.command(&format!("perplexity {newest} -m {} -f prose.txt {SMALL}", sandbox.model("llama", "f32")));
    assert_layout_is_as_declared(&sandbox, command, &[&prefix(&sandbox).join("include")]);
    let result = assert_healthy(&sandbox, &format!("--a {newest} --max-tokens 48"), 400);
    for relation in ["batch-calls", "cpu-variant", "kernels", "slots"] {
        assert!(result["coverage"]["relations"][relation].as_u64() > Some(0), "{relation}: {result}");
    }
}

#[test]
fn its_llama_program_is_a_server_a_tool_and_a_pasted_command() {
    let (sandbox, newest) = (Sandbox::new(), port("newest"));
    let line = format!("perplexity {newest} -m {} -f prose.txt {SMALL}", sandbox.model("llama", "q8_0"));
    assert_eq!(sandbox.run(&line).exits(0).stdout, sandbox.run(&format!("{line} --engine tool")).exits(0).stdout);
    let pasted = format!("--a '{newest}/llama serve -m llama-q8_0.gguf -c 32 -t 2 --port 8080 --jinja'");
    assert_healthy(&sandbox, &pasted, 40);
}

#[test]
fn its_reproducers_compile_without_warnings_and_choose_variants_and_batch_calls() {
    let sandbox = Sandbox::new();
    let (model, prefix) = (sandbox.model("llama", "f32"), prefix(&sandbox));
    let sides = [
        ("", "-ctk q8_0", 1),
        ("", "-ctk q8_0 --batch-calls process", 125),
        ("PPLFUZZ_CPU_VARIANT=x64", "PPLFUZZ_CPU_VARIANT=haswell", 125),
    ];
    for (index, (a, b, script_code)) in sides.into_iter().enumerate() {
        // Shrinking would drop --batch-calls, which changes nothing on a healthy build.
        let sides = format!("--a '{a} {}' --b '{b}' --shrink-time 1ms", port("newest"));
        let given = format!("-m {model} -f prose.txt {sides} --out {index} -- {SMALL}");
        let finding = Unpacked::of(&sandbox, "shrink", &given);
        let program = finding.compile(&prefix, &["-lllama", "-lggml", "-lggml-base", "-ldl"]);
        // ggml looks for its backends beside the program.
        for backend in fs::read_dir(port("newest")).unwrap().flatten() {
            symlink(backend.path(), program.with_file_name(backend.file_name())).unwrap();
        }
        finding.program(&[program], &sandbox.path(&model)).exits(1);
        finding.script(&[&port("newest")]).exits(script_code);
    }
}

#[test]
fn ik_llama_cpp_has_its_fields_where_its_headers_do_and_is_searched_unaided() {
    let (sandbox, ik) = (Sandbox::new(), port("ik"));
    let model = sandbox.model("llama", "f32");
    let command = sandbox.command(&format!("perplexity {ik} -m {model} -f prose.txt {SMALL}"));
    let includes = ["include", "ggml-include"].map(|folder| Path::new(&ik).join(folder));
    let found = layout_as_declared(&sandbox, command, &[&includes[0], &includes[1]]);
    for field in ["n_seq_max", "flash_attn", "type_k", "type_v", "cb_eval", "kv_overrides", "yarn_orig_ctx"] {
        assert!(found["offsets"][field].is_object(), "{field}");
    }
    let audit = sandbox.run(&format!("audit --a {ik} -m {model} --json -- {SMALL}")).exits(0).json();
    assert!(audit["checked"].as_u64() > Some(50), "{audit}");
    let sides = format!("--a {} --b {ik} --expect close", port("newest"));
    sandbox.run(&format!("compare -m {model} -f prose.txt {sides} -- {SMALL}")).exits(0);
    // It has bugs of its own. Each case that shows one must be sound, and so pass on 1.0.0.
    let search = sandbox.run(&format!("fuzz --a {ik} --runs 60 --max-tokens 24 --shrink-time 1s --seed 1 --json"));
    assert!(search.code <= 1, "{}", search.stderr);
    let result = search.json();
    assert!(result["coverage"]["verdicts"]["identical"].as_u64() > Some(20), "{result}");
    for finding in result["findings"].as_array().unwrap() {
        sandbox.run(&format!("replay {} --build {}", finding["path"].as_str().unwrap(), port("newest"))).exits(0);
    }
}
