//! Explanations of differences whose cause is known, because the two sides ask for it.
#![cfg(feature = "builtin")]

mod common;

use common::Sandbox;
use serde_json::Value;

fn trace(family: &str, sides: &str) -> Value {
    let sandbox = Sandbox::new();
    let model = sandbox.model(family, "f32");
    let line =
        format!("shrink --json --shrink-time 1ms -m {model} -f prose.txt {sides} -- -c 21 -b 21 --chunks 1 -t 1");
    sandbox.stored(&sandbox.run(&line).exits(1).json()["findings"][0])["explanation"]["trace"].take()
}

#[test]
fn another_rope_base_is_traced_to_rope_across_ubatch_sizes_and_attention_kernels() {
    for (family, first_layer_with_that_base) in [("llama", 0), ("deepseek2", 0), ("lfm2", 1), ("gemma3", 5)] {
        let trace = trace(family, "--a '-ub 5 -fa off' --b '-fa on --rope-freq-base 3' --expect close");
        assert_eq!(trace["culprit"]["operation"], "ROPE", "{family}: {trace}");
        assert_eq!(trace["culprit"]["layer"], first_layer_with_that_base, "{family}: {trace}");
        let before = &trace["by_layer"].as_array().unwrap()[..first_layer_with_that_base];
        assert!(before.iter().all(|difference| difference.as_f64().unwrap() < 0.05), "{family}: {trace}");
    }
}

#[test]
fn rounding_is_traced_to_the_first_operation_whose_bits_differ() {
    assert_eq!(trace("llama", "--a '-fa off' --b '-fa on'")["culprit"]["operation"], "FLASH_ATTN_EXT");
}
