//! Two devices without a GPU: Mesa runs llama.cpp's Vulkan backend on the CPU.

use std::path::Path;
use std::process::Command;

use crate::common::layout::assert_layout_is_as_declared;
use crate::common::{Outcome, Sandbox};
use crate::fetched::build;

const TWO_DEVICES: &str = "GGML_VK_VISIBLE_DEVICES=0,0";

/// Such a device is slow, so the model is as small as a mixture of experts gets.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    let shape = "--set layers=1 --set width=32 --set feed_forward=32 --set heads_per_kv_head=1 --set experts=2";
    sandbox.run(&format!("model new llama-moe {shape} -o m.gguf")).exits(0);
    sandbox
}

fn command(sandbox: &Sandbox, line: &str) -> Command {
    let driver = format!("/usr/share/vulkan/icd.d/lvp_icd.{}.json", std::env::consts::ARCH);
    assert!(Path::new(&driver).exists(), "{driver} is missing; scripts/conformance installs mesa-vulkan-drivers");
    let mut command = sandbox.command(line);
    let shaders = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shaders");
    command.env("VK_DRIVER_FILES", driver).env("MESA_SHADER_CACHE_DIR", shaders);
    command
}

fn run(sandbox: &Sandbox, line: &str) -> Outcome {
    Outcome::of(&mut command(sandbox, line))
}

/// The buffers in which llama.cpp's log says that it allocated something of this kind.
fn buffers<'a>(log: &'a str, kind: &str) -> Vec<&'a str> {
    let mark = format!(" {kind} buffer size");
    let mut names: Vec<&str> = log.lines().filter_map(|line| line.split_once(&mark)?.0.rsplit(' ').next()).collect();
    names.sort_unstable();
    names.dedup();
    names
}

/// The buffer of each tensor that didn't go where its layer went.
fn overridden(log: &str) -> Vec<(&str, &str)> {
    let lines = log.lines().filter_map(|line| line.split_once("tensor ")?.1.split_once(" buffer type overridden to "));
    lines.filter_map(|(tensor, buffer)| Some((tensor.split(' ').next()?, buffer))).collect()
}

#[track_caller]
fn assert_experts_went_to(log: &str, buffer: &str) {
    let moved = overridden(log);
    assert!(
        moved.len() == 3 && moved.iter().all(|(name, to)| name.contains("_exps") && to.starts_with(buffer)),
        "{moved:?}"
    );
}

#[test]
fn a_split_across_two_devices_runs_a_long_chunk_and_agrees_with_the_cpu() {
    let sandbox = sandbox();
    sandbox.write("long.txt", std::fs::read(sandbox.path("prose.txt")).unwrap().repeat(6));
    let scores = |side: &str| {
        let flags = "-m m.gguf -f long.txt -c 4864 -b 4864 -ub 4864 --chunks 1 -fa off -v --json";
        let outcome = run(&sandbox, &format!("perplexity {TWO_DEVICES} {} {side} {flags}", build(9222))).exits(0);
        (outcome.json()["chunks"][0]["perplexity"].as_f64().unwrap(), outcome.stderr)
    };
    // Attention over so long a chunk is too slow on these devices, so the cache stays on the CPU.
    let (split, log) = scores("-dev Vulkan0,Vulkan1 -ts 1,0 -ngl 99 -ot exps=Vulkan1 -nkvo --no-op-offload");
    assert!(log.contains("layer   0 assigned to device Vulkan0") && !log.contains("assigned to device Vulkan1"));
    assert_experts_went_to(&log, "Vulkan1");
    assert_eq!(buffers(&log, "model"), ["CPU_Mapped", "Vulkan0", "Vulkan1"]);
    assert_eq!(buffers(&log, "compute"), ["Vulkan0", "Vulkan1", "Vulkan_Host"]);
    assert_eq!(buffers(&log, "KV"), ["CPU"]);

    let (plain, log) = scores("-dev none");
    assert_eq!(buffers(&log, "model"), ["CPU_Mapped"]);
    assert!(split != plain && (split / plain - 1.0).abs() < 1e-3, "{split} against {plain}");
}

#[test]
fn each_placement_flag_moves_the_weights() {
    let sandbox = sandbox();
    sandbox.write("short.txt", "a");
    // The model is loaded before the text turns out too short, and no shader has to be compiled.
    let log = |flags: &str| {
        let line = format!("perplexity {TWO_DEVICES} {} -m m.gguf -f short.txt -v {flags}", build(9222));
        run(&sandbox, &line).exits(2).stderr
    };
    for (flags, devices) in [
        ("-ts 0,1", &["Vulkan1"][..]),
        ("-ts 1/1", &["Vulkan0", "Vulkan1"]),
        ("-dev Vulkan1,Vulkan0 -ts 1,0", &["Vulkan1"]),
        ("-sm none -mg 1", &["Vulkan1"]),
        ("-ngl 0", &[]),
    ] {
        assert_eq!(buffers(&log(flags), "model")[1..], *devices, "{flags}");
    }
    for flags in ["-dev Vulkan0 -cmoe --no-host", "-dev Vulkan0 -ncmoe 1 --no-host"] {
        assert_experts_went_to(&log(flags), "CPU");
    }
}

#[test]
fn the_tool_engine_places_tensors_too() {
    let flags = "-m m.gguf -f prose.txt -c 8 -b 8 --chunks 1 -ngl 0 --no-op-offload -ot output_norm=Vulkan1 -v";
    let line = format!("perplexity {TWO_DEVICES} {} {flags} -dev Vulkan1 --engine tool", build(8646));
    let log = run(&sandbox(), &line).exits(0).stderr;
    assert_eq!(overridden(&log), [("output_norm.weight", "Vulkan1")]);
    assert_eq!(buffers(&log, "model"), ["CPU_Mapped", "Vulkan1"]);
}

#[test]
fn an_unknown_device_is_told_from_the_build_s_own() {
    let sandbox = sandbox();
    for engine in ["library", "tool"] {
        for flags in ["-dev CUDA0", "-ot exps=CUDA0"] {
            let side = format!("{TWO_DEVICES} {} {flags} --engine {engine}", build(9222));
            run(&sandbox, &format!("perplexity {side} -m m.gguf -f prose.txt")).refuses(&["Vulkan0, Vulkan1"]);
        }
    }
}

#[test]
fn the_fields_that_place_work_are_found_on_one_device() {
    let sandbox = sandbox();
    for prefix in [8646, 9222].map(build) {
        let line = format!(
            "perplexity GGML_VK_VISIBLE_DEVICES=0 {prefix} -m m.gguf -f prose.txt -c 8 -b 8 --chunks 1 -dev none"
        );
        let idle =
            assert_layout_is_as_declared(&sandbox, command(&sandbox, &line), &[&Path::new(&prefix).join("include")]);
        assert!(idle.is_empty(), "{idle:?}");
    }
}

#[test]
fn a_search_says_that_it_waits_for_shaders_and_for_how_long() {
    let sandbox = sandbox();
    let side =
        format!("GGML_VK_VISIBLE_DEVICES=0 {} -fa off -c 4 -b 4 -ub 1 --chunks 1 -ctk f16 -ctv f16", build(9222));
    let mut cold = command(&sandbox, &format!("fuzz -m m.gguf --a '{side}' --vary repeat --time 6s -j 1 --json"));
    let outcome = Outcome::of(cold.env("MESA_SHADER_CACHE_DIR", sandbox.path("shaders"))).exits(0);
    assert!(outcome.stderr.contains("the device compiles each shader on first use"), "{}", outcome.stderr);
    assert!(outcome.json()["timing"]["compiling_shaders"].as_f64() >= Some(2.0), "{}", outcome.json());
}

#[test]
fn tensors_that_are_split_over_devices_are_not_audited() {
    let (sandbox, side) = (sandbox(), format!("--a '{TWO_DEVICES} {} -sm tensor'", build(9222)));
    run(&sandbox, &format!("audit -m m.gguf {side}")).refuses(&["an audit can't read the tensors of -sm tensor"]);
    run(&sandbox, &format!("fuzz --vary kernels {side}")).refuses(&["can't vary kernels", "-sm tensor"]);
}

#[test]
fn a_product_of_weights_too_small_for_f16_passes_the_audit() {
    let sandbox = Sandbox::new();
    sandbox.run("model new llama --set layers=1 -o m.gguf").exits(0);
    let mut model = std::fs::read(sandbox.path("m.gguf")).unwrap();
    // The file ends in the feed-forward's three matrices.
    for weight in model.rchunks_exact_mut(4).take(3 * 64 * 64) {
        let tiny = f32::from_le_bytes((&*weight).try_into().unwrap()) * 1e-6;
        weight.copy_from_slice(&tiny.to_le_bytes());
    }
    sandbox.write("m.gguf", model);
    let side = format!("--a 'GGML_VK_VISIBLE_DEVICES=0 {}'", build(9222));
    let audit = run(&sandbox, &format!("audit -m m.gguf {side} --op MUL_MAT --json -- -c 64 -fa off")).exits(0).json();
    let underflows = |op: &serde_json::Value| op["type"] == "f32" && op["error"].as_f64() > Some(0.01);
    assert!(audit["ops"].as_array().unwrap().iter().any(underflows), "{audit}");
}
