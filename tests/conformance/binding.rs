//! The binding, which has no headers, against what each build's own headers say.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::common::layout::assert_layout_is_as_declared;
use crate::common::{Outcome, Sandbox};
use crate::fetched::build;

const BUILDS: [u32; 9] = [5649, 6191, 6441, 6999, 7126, 7880, 8224, 8646, 9222];

#[test]
fn every_field_is_found_where_the_headers_have_it() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "f32");
    let includes = BUILDS.map(|number| (build(number), Path::new(&build(number)).join("include")));
    for (name, include) in includes.into_iter().chain([("builtin".into(), env!("PPLFUZZ_BUILTIN_HEADERS").into())]) {
        let command = sandbox.command(&format!("perplexity {name} -m {model} -f prose.txt -c 8 -b 8 --chunks 1"));
        let idle = assert_layout_is_as_declared(&sandbox, command, &[&include]);
        assert_eq!(Vec::from_iter(idle), ["n_gpu_layers", "no_host", "offload_kqv", "op_offload", "tensor_split"]);
    }
}

#[test]
fn without_headers_or_a_compiler_every_build_takes_routes_traces_and_audits() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("llama", "q8_0");
    for number in BUILDS {
        let bare = format!("bare-{number}");
        fs::create_dir(sandbox.path(&bare)).unwrap();
        symlink(Path::new(&build(number)).join("lib"), sandbox.path(&bare).join("lib")).unwrap();
        let run = |line: String| Outcome::of(sandbox.command(&line).env("PATH", "").env("CC", "none"));

        let sides = format!("-m {model} -f prose.txt --a {bare} --json");
        let same = run(format!("compare {sides} --b {} -- -c 32 --chunks 2", build(number))).exits(0).json();
        assert_eq!(same["verdict"], "identical", "{number}");
        let audit = run(format!("audit {sides} -- -c 16")).exits(0).json();
        assert!(audit["checked"].as_u64().unwrap() > 100 && audit["unchecked"] == 0, "{number}: {audit}");
        let routes = "--vary restore,copy,interleave --max-tokens 12 --runs 12 --seed 1 -j 1";
        let search = run(format!("fuzz {sides} {routes} -- -fa off -ctk f16 -ctv f16")).exits(0).json();
        assert!(search["comparisons"].as_u64().unwrap() >= 10, "{number}: {search}");

        let finding =
            run(format!("shrink {sides} --b '-ctk f32' --out {bare}/out -- -c 4 -b 4 --chunks 1 -t 1 -fa off"));
        let record = sandbox.stored(&finding.exits(1).json()["findings"][0]);
        assert_eq!(record["explanation"]["trace"]["culprit"]["operation"], "MUL_MAT", "{number}");
    }
}
