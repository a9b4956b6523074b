//! Checks the layout that pplfuzz found for a build against that build's headers.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{Outcome, Sandbox};

/// Every field that some knob sets.
const FIELDS: &str = "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_threads n_threads_batch rope_scaling_type \
    flash_attn_type flash_attn rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast \
    yarn_beta_slow yarn_orig_ctx cb_eval type_k type_v offload_kqv op_offload swa_full kv_unified devices \
    tensor_buft_overrides n_gpu_layers split_mode load_mode main_gpu tensor_split progress_callback kv_overrides \
    use_mmap use_extra_bufts no_host";

/// Runs the command, which opens one build, and has a compiler check the layout that it found.
#[track_caller]
pub fn layout_as_declared(sandbox: &Sandbox, mut command: Command, includes: &[&Path]) -> Value {
    let cache = sandbox.path("own-cache");
    let _ = fs::remove_dir_all(&cache);
    Outcome::of(command.env("PPLFUZZ_CACHE", &cache)).exits(0);
    let file = fs::read_dir(cache.join("layouts")).unwrap().next().unwrap().unwrap().path();
    let layout: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let mut source = "#include <stddef.h>\n#include \"llama.h\"\n".to_owned();
    for (field, place) in layout["offsets"].as_object().unwrap() {
        let owner = format!("struct llama_{}_params", if place["is_of_model"] == true { "model" } else { "context" });
        let (offset, size) = (&place["offset"], &place["size"]);
        source += &format!("_Static_assert(offsetof({owner}, {field}) == {offset}, \"\");\n");
        source += &format!("_Static_assert(sizeof (({owner} *)0)->{field} == {size}, \"\");\n");
    }
    for (constant, number) in layout["constants"].as_object().unwrap() {
        source += &format!("_Static_assert({constant} == {number}, \"\");\n");
    }
    sandbox.write("layout.c", source);
    let mut compiler = Command::new("cc");
    compiler.arg("-fsyntax-only").arg(sandbox.path("layout.c"));
    Outcome::of(compiler.args(includes.iter().flat_map(|folder| [Path::new("-I"), folder]))).exits(0);
    layout
}

/// The same, and no field that the headers have is missed. Returns the idle ones.
#[track_caller]
pub fn assert_layout_is_as_declared(sandbox: &Sandbox, command: Command, includes: &[&Path]) -> BTreeSet<String> {
    let layout = layout_as_declared(sandbox, command, includes);
    let idle: BTreeSet<String> = serde_json::from_value(layout["idle"].clone()).unwrap();
    let header = fs::read_to_string(includes[0].join("llama.h")).unwrap();
    let is_declared = |field: &&str| header.lines().any(|line| line.contains(&format!(" {field};")));
    let declared = FIELDS.split_whitespace().filter(is_declared);
    let missed = Vec::from_iter(declared.filter(|it| layout["offsets"][it].is_null() && !idle.contains(*it)));
    assert!(missed.is_empty(), "{missed:?} in {includes:?}");
    idle
}
