//! `audit`, the `kernels` relation and aiming, on the built-in llama.cpp. src/audit/tests.rs has made-up nodes.

#![cfg(feature = "builtin")]

mod common;

use common::Sandbox;

#[test]
fn every_family_passes_with_nearly_all_of_its_nodes_checked() {
    let sandbox = Sandbox::new();
    let types = ["f32", "q4_0", "f16", "q4_k", "bf16", "q4_1", "mxfp4"].into_iter().cycle();
    let flags = ["-fa on", "-fa off -ub 7", "-fa on -ctk bf16 -ctv bf16"].into_iter().cycle();
    let families = sandbox.families();
    let each = families.iter().map(String::as_str).zip(types).zip(flags);
    for ((family, weights), flags) in each.chain([(("llama", "q8_0"), "-fa on -ctk q8_0 -ctv q4_0")]) {
        let model = sandbox.model(family, weights);
        let audit = sandbox.run(&format!("audit -m {model} --json -- -c 40 {flags}")).exits(0).json();
        let [checked, unchecked] = ["checked", "unchecked"].map(|count| audit[count].as_u64().unwrap());
        assert!(checked > 19 * unchecked && checked > 100, "{family}: {audit}");
    }
}

/// This is `repack-one-head` in docs/llama-cpp-bugs.md.
#[test]
fn a_wrong_product_is_named_with_its_type_and_weight() {
    let sandbox = Sandbox::new();
    sandbox.run("model new deepseek2 --type q4_0 --set heads_per_kv_head=1 --set head_size=32 -o m.gguf").exits(0);
    let audit = sandbox.run("audit -m m.gguf --json -- -c 8 -fa off").exits(1).json();
    let worst = &audit["ops"][0];
    assert_eq!([&audit["verdict"], &worst["op"], &worst["type"]], ["wrong", "MUL_MAT", "q4_0"]);
    assert!(worst["name"].as_str().unwrap().contains("attn_"), "{worst}");
    sandbox.run("audit -m m.gguf --op rope -- -c 8 -fa off").exits(0);
    sandbox.run("audit -m m.gguf -- -c 8 -fa off --no-repack").exits(0);
}

#[test]
fn logits_that_are_not_finite_fail_the_audit_though_each_node_is_right_for_its_inputs() {
    let sandbox = Sandbox::new();
    let line = format!("audit -m {} --json -- -c 16 -fa off --rope-freq-scale 3e38", sandbox.model("llama", "f32"));
    assert_eq!(sandbox.run(&line).exits(1).json()["verdict"], "non-finite");
}

#[test]
fn an_aimed_search_that_checks_no_node_of_its_operation_is_not_clean() {
    // With no time to ask the build, the name can't be refused.
    let line = "fuzz --op MULMAT --family llama --vary kernels --max-tokens 16 --time 1ms --seed 1 -j 1";
    assert!(Sandbox::new().run(line).exits(125).stderr.contains("no node of MULMAT was checked"));
}

#[test]
fn an_operation_that_the_run_lacks_is_refused_with_those_that_it_has() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("mamba2", "f32");
    sandbox.run(&format!("audit -m {model} --op ROPE")).refuses(&["ROPE", "SSM_CONV"]);
    sandbox.run(&format!("audit -m {model} --op SSM_SCAN")).exits(0);
    sandbox.run("audit").refuses(&["-m is missing"]);
}

#[test]
fn an_aimed_search_stays_on_the_models_that_reach_its_operation() {
    let sandbox = Sandbox::new();
    let line = "fuzz --op ssm_scan --type q8_0 --set ssm_state=32 --vary kernels,ubatch --max-tokens 16 --runs 30";
    let coverage = &sandbox.run(&format!("{line} --seed 1 -j 1 --json")).exits(0).json()["coverage"];
    let names = |part: &str| Vec::from_iter(coverage[part].as_object().unwrap().keys().cloned());
    assert_eq!(names("weights"), ["q8_0"]);
    assert!(names("families").contains(&"mamba2".into()) && !names("families").contains(&"llama".into()), "{coverage}");
    assert!(coverage["nodes"]["checked"].as_u64().unwrap() > 200, "{coverage}");
}

#[test]
fn an_aim_that_nothing_reaches_is_refused_with_what_can_be_reached() {
    let sandbox = Sandbox::new();
    sandbox.run("fuzz --op CONV_2D").refuses(&["CONV_2D", "MUL_MAT_ID", "RWKV_WKV7"]);
    sandbox.run("fuzz --op FLASH_ATTN_EXT --family llama -- -fa off").refuses(&["FLASH_ATTN_EXT", "SOFT_MAX"]);
    sandbox.run("fuzz --type q4_k --set width=96").refuses(&["q4_k", "256"]);
    for (aim, listed) in [("--type q4_9", "q4_k"), ("--set girth=3", "head_size")] {
        assert!(sandbox.run(&format!("fuzz {aim}")).exits(2).stderr.contains(listed), "{aim}");
    }
}
