//! The effect by which each field is known: in a getter, in the graph, or in what llama.cpp logs of its own state.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use regex::Regex;

use super::block::Value::{self, Flag, Float, Integer, Pointer};
use super::functions::Handle;
use super::layout::{ESSENTIAL, Layout};
use super::lists::Lists;
use super::probe::{Probe, Scene, Seen, Sought, Usual};
use super::{Api, watching};
use crate::model::TensorType;
use crate::result::Stage;

const PLAIN: &str = "llama";
const WINDOWED: &str = "gemma3";
const ALL_LAYERS: (&str, Value) = ("n_gpu_layers", Integer(99));
const NO_LAYERS: (&str, Value) = ("n_gpu_layers", Integer(0));
/// They only say where work goes.
const OF_DEVICES: &[&str] =
    &["devices", "split_mode", "main_gpu", "n_gpu_layers", "tensor_split", "offload_kqv", "op_offload", "no_host"];
const MINUS_ONE: Usual = Usual::Integer(|number| number == -1);
const ZERO: Usual = Usual::Integer(|number| number == 0);
const ONE: Usual = Usual::Integer(|number| number == 1);
const SET: Usual = Usual::Flag(Some(true));
const CLEAR: Usual = Usual::Flag(Some(false));

fn of_model(field: &'static str, near: &'static [&'static str], usual: Usual, value: Value) -> Sought {
    Sought { field, is_of_model: true, near, usual, value }
}

fn of_context(field: &'static str, near: &'static [&'static str], usual: Usual, value: Value) -> Sought {
    Sought { field, is_of_model: false, near, usual, value }
}

impl Seen {
    /// What the pattern's group holds in each line of the log that it matches.
    fn logged(&self, pattern: &str) -> Vec<&str> {
        let pattern = Regex::new(&format!("(?-u){pattern}")).expect("a valid pattern");
        pattern.captures_iter(&self.log).map(|found| found.get(1).map_or("", |group| group.as_str())).collect()
    }

    fn logs(&self, pattern: &str) -> bool {
        !self.logged(pattern).is_empty()
    }

    fn number(&self, pattern: &str) -> Option<u32> {
        self.logged(pattern).last()?.parse().ok()
    }

    /// Whether any buffer of a kind lies on a device. `None` where the log names none at all.
    fn is_on_device(&self, kind: &str) -> Option<bool> {
        let buffers = self.logged(&format!("([[:word:]]+) +{kind} ?buffer size"));
        let is_of_device = |name: &&str| !name.starts_with("CPU") && !name.ends_with("_Host") && *name != "AMX";
        (self.is_whole && !buffers.is_empty()).then(|| buffers.iter().any(is_of_device))
    }

    fn rope(&self, index: usize) -> f32 {
        f32::from_bits(self.rope[index] as u32)
    }
}

/// A list that lives as long as the probe's worker.
fn list(fill: impl FnOnce(&mut Lists) -> Result<(), String>) -> Option<(&'static str, Value)> {
    let lists = Box::leak(Box::default());
    fill(lists).ok().and_then(|()| lists.close().pop())
}

fn devices(devices: &[Handle]) -> Option<(&'static str, Value)> {
    list(|lists| {
        devices.iter().copied().map(Some).chain([None]).for_each(|device| lists.add_device(device));
        Ok(())
    })
}

impl Api {
    /// `spent` names the trials that earlier workers died of, or made in vain.
    pub fn probe(&'static self, spent: BTreeSet<String>) -> io::Result<Layout> {
        let mut probe = Probe::new(self, &[PLAIN, WINDOWED], spent)?;
        for stored_as in TensorType::ALL {
            if probe.has_type(*stored_as)? {
                probe.constant("GGML_TYPE_", &stored_as.name.to_uppercase(), stored_as.id as i32);
            }
        }
        probe.layout.failed = probe.find_all().err();
        if !probe.layout.had_gpu {
            OF_DEVICES.iter().for_each(|field| probe.is_idle(field));
        }
        Ok(probe.layout)
    }
}

impl Probe {
    fn constant(&mut self, prefix: &str, name: &str, number: i32) {
        self.layout.constants.insert(format!("{prefix}{name}"), number);
    }

    fn is_idle(&mut self, field: &str) {
        if !self.layout.offsets.contains_key(field) {
            self.layout.idle.insert(field.into());
        }
    }

    fn baseline(&self, scene: &Scene) -> Result<Seen, Stage> {
        Some(self.watch(&scene.until.to_string(), scene)).filter(|seen| seen.is_whole).ok_or(scene.until)
    }

    fn find_all(&mut self) -> Result<(), Stage> {
        let cpu = self.api.functions.cpu().map(|cpu| cpu.device).filter(|device| !device.is_null());
        let usual = Scene { family: PLAIN, until: Stage::Load, fields: Vec::new(), is_on_gpu: self.layout.had_gpu };
        // llama.cpp takes the CPU for a device, which lets every machine verify the fields that choose among those.
        if let Some((field, value)) = cpu.and_then(|cpu| devices(&[cpu])) {
            self.find(of_model(field, &[], Usual::Null, value), &usual, |seen| seen.logs("using device CPU"));
        }
        let is_on_gpu = usual.is_on_gpu && !self.layout.has_field("devices");
        let load = Scene { is_on_gpu, ..usual.with(devices(&[])) };
        let loaded = self.baseline(&load)?;
        cpu.and_then(|cpu| self.find_split(&load, cpu));
        self.find_lists(&load);
        self.find_loading(&load, &loaded);

        let open = load.until(Stage::Context);
        let opened = self.baseline(&open)?;
        self.find_counts(&open, &opened);
        let counts = [("n_threads", 1), ("n_threads_batch", 1), ("n_ctx", 1024), ("n_ubatch", 64)];
        let counts = counts.map(|(field, count)| (field, Integer(count)));
        let open = open.with(counts);
        self.find_caching(&open);
        if self.layout.had_gpu {
            self.find_offloading(&usual.with(counts), cpu);
        }

        let decode = open.until(Stage::Decode);
        self.baseline(&decode)?;
        let observer = ("cb_eval", Pointer(watching::on_node as _));
        let sought = of_context(observer.0, &["type_k"], Usual::Null, observer.1);
        if self.api.tensors.is_some() && self.find(sought, &decode, |seen| seen.nodes > 0) {
            self.find_rope(&decode.with([observer]));
        }
        Ok(())
    }

    fn find_split(&mut self, load: &Scene, cpu: Handle) -> Option<()> {
        let two = load.with(devices(&[cpu, cpu]).filter(|(field, _)| self.layout.has_field(field)).map(|it| [it])?);
        let uses_one = |seen: &Seen| seen.logged("using device").len() == 1;
        self.find(of_model("split_mode", &["devices"], ONE, Integer(0)), &two, uses_one).then_some(())?;
        for (number, name) in (0..).zip(["NONE", "LAYER", "ROW"]) {
            self.constant("LLAMA_SPLIT_MODE_", name, number);
        }
        if self.watch("-sm tensor", &load.with([("split_mode", Integer(3))])).logs("SPLIT_MODE_TENSOR") {
            self.constant("LLAMA_SPLIT_MODE_", "TENSOR", 3);
        }
        let sought = of_model("main_gpu", &["split_mode"], ZERO, Integer(7));
        self.find(sought, &two.with([("split_mode", Integer(0))]), |seen| seen.logs("main_gpu: 7")).then_some(())
    }

    fn find_lists(&mut self, load: &Scene) {
        static HAS_PROGRESSED: AtomicBool = AtomicBool::new(false);
        extern "C" fn on_progress(_: f32, _: Handle) -> bool {
            HAS_PROGRESSED.store(true, Ordering::Relaxed);
            true
        }
        if let Some((field, value)) = list(|lists| lists.add_placement(&self.api.functions, "ffn_up=CPU")) {
            self.find(of_model(field, &["devices"], Usual::Null, value), load, |seen| seen.logs("buffer type overrid"));
        }
        let sought = of_model(
            "progress_callback",
            &["main_gpu", "tensor_buft_overrides"],
            Usual::Null,
            Pointer(on_progress as _),
        );
        self.find(sought, load, |_| HAS_PROGRESSED.load(Ordering::Relaxed));
        let overrides = [
            "general.name=str:probe",
            "llama.rope.freq_base=float:4321",
            "tokenizer.ggml.add_bos_token=bool:false",
            "llama.context_length=int:777",
        ];
        if let Some((field, value)) = list(|lists| overrides.iter().try_for_each(|item| lists.add_override(item))) {
            let shows = |seen: &Seen| seen.trained_context == 777 && seen.logs("4321") && !seen.logs("Bad metadata");
            self.find(of_model(field, &["progress_callback"], Usual::Null, value), load, shows);
        }
    }

    fn find_loading(&mut self, load: &Scene, loaded: &Seen) {
        let has_weights = |seen: &Seen| seen.is_on_device("(?:model)?").is_some();
        let is_read = |seen: &Seen| has_weights(seen) && !seen.logs("_Mapped");
        let mode = of_model("load_mode", &["split_mode"], Usual::Integer(|mode| mode.abs_diff(0) == 1), Integer(0));
        let names_mode = |seen: &Seen| is_read(seen) && seen.logs("load_mode");
        let has_mode = !is_read(loaded) && loaded.logs("load_mode") && self.find(mode, load, names_mode);
        if !is_read(loaded) && !has_mode {
            self.find(of_model("use_mmap", &["kv_overrides"], SET, Flag(false)), load, is_read);
        }
        // The loader names the first of these as the buffer that it would have preferred.
        match self.api.functions.repacking_buffers().first() {
            Some(&buffer) if loaded.log.contains(buffer) => {
                let sought = of_model("use_extra_bufts", &["kv_overrides"], SET, Flag(false));
                self.find(sought, load, |seen| has_weights(seen) && !seen.log.contains(buffer));
            }
            Some(_) => {}
            None => self.is_idle("use_extra_bufts"),
        }
    }

    /// Each is sought after the one before, whose getter might otherwise follow it.
    fn find_counts(&mut self, open: &Scene, opened: &Seen) {
        static ORDER: [&str; 6] = ESSENTIAL;
        for (index, count) in [768, 160, 96, 2, 3, 5].into_iter().enumerate() {
            let (near, usual) = (&ORDER[index.saturating_sub(1)..index], Usual::Integer(|count| count > 0));
            let sought = |count| of_context(ORDER[index], near, usual, Integer(count));
            // Where the getter gives another number, the count of sequences shows in the rows kept for their logits.
            let is_found = match (ORDER[index], opened.counts[index]) {
                ("n_seq_max", 2..) => self.find(sought(128), open, |seen| seen.logs(r"output buffer size = +0\.16 ")),
                _ => self.find(sought(count), open, |seen| seen.counts[index] == count),
            };
            if !is_found {
                return;
            }
        }
    }

    fn find_caching(&mut self, open: &Scene) {
        if self.api.functions.llama_n_rs_seq.is_some() {
            let sought = of_context("n_rs_seq", &["n_seq_max"], ZERO, Integer(3));
            self.find(sought, open, |seen| seen.number("n_rs_seq *= *([0-9]+) requested") == Some(3));
        }
        let f32 = Integer(TensorType::F32.id as i32);
        self.find(of_context("type_k", &["n_threads_batch"], ONE, f32), open, |seen| seen.logs(r"K \(f32\)"));
        self.find(of_context("type_v", &["type_k"], ONE, f32), open, |seen| seen.logs(r"V \(f32\)"));

        let usual = self.watch("the usual attention", open);
        let flash = |seen: &Seen| seen.logged("flash_attn *= *([a-z01]+)").concat();
        match flash(&usual).as_str() {
            was @ ("0" | "1") => {
                let sought = of_context("flash_attn", &["type_v"], Usual::Flag(Some(was == "1")), Flag(was == "0"));
                self.find(sought, open, |seen| seen.is_whole && flash(seen) != was)
            }
            _ => self.find(of_context("flash_attn_type", &["type_k"], MINUS_ONE, Integer(1)), open, |seen| {
                flash(seen) == "enabled"
            }),
        };

        let windowed = Scene { family: WINDOWED, ..open.clone() };
        let cells = |seen: &Seen| seen.number(" SWA KV cache, size = ([0-9]+)");
        if let Some(all) = cells(&self.watch("a window", &windowed)) {
            let sought = of_context("swa_full", &["type_v"], SET, Flag(false));
            self.find(sought, &windowed, |seen| cells(seen).is_some_and(|cells| cells < all));
        }
        if usual.logs("kv_unified *= *false") {
            let sought = of_context("kv_unified", &["swa_full", "type_v"], CLEAR, Flag(true));
            self.find(sought, open, |seen| seen.logs("kv_unified *= *true"));
        }
    }

    /// Nothing is computed on the device, which may have shaders to compile.
    fn find_offloading(&mut self, load: &Scene, cpu: Option<Handle>) -> Option<()> {
        let functions = &self.api.functions;
        let usual = Usual::Integer(|layers| !(1..99).contains(&layers) && (-1..10_000).contains(&layers));
        let sought = of_model("n_gpu_layers", &["split_mode"], usual, Integer(2));
        self.find(sought, load, |seen| seen.logs("offloaded 2/")).then_some(())?;

        let gpu = functions.units().into_iter().find(|unit| functions.is_gpu(*unit))?.device;
        let shares = |all: [&str; 2]| list(|lists| all.iter().try_for_each(|it| lists.add_share(functions, it)));
        if let (Some(cpu), Some(first), Some(second)) = (cpu, shares(["1", "0"]), shares(["0", "1"])) {
            // Left alone, the layers go by free memory, so they may all be on either.
            let both = load.with(devices(&[gpu, cpu])).with([ALL_LAYERS]);
            let was_used = self.watch("two devices", &both).is_on_device("model")?;
            let (field, value) = if was_used { second } else { first };
            let sought = of_model(field, &["progress_callback"], Usual::Null, value);
            self.find(sought, &both, |seen| seen.is_on_device("model") == Some(!was_used));
        }

        let on_host = load.with([NO_LAYERS]);
        let is_pinned = |seen: &Seen| seen.is_on_device("model").map(|_| seen.logs("_Host"));
        match is_pinned(&self.watch("no layers", &on_host)) {
            Some(true) => {
                let sought = of_model("no_host", &["use_extra_bufts", "kv_overrides"], CLEAR, Flag(true));
                self.find(sought, &on_host, |seen| is_pinned(seen) == Some(false));
            }
            Some(false) => self.is_idle("no_host"),
            None => {}
        }

        let on_device = load.with([ALL_LAYERS]).until(Stage::Context);
        self.watch("all layers", &on_device).is_on_device("KV")?.then_some(())?;
        let sought = of_context("offload_kqv", &["type_v"], SET, Flag(false));
        self.find(sought, &on_device, |seen| seen.is_on_device("KV") == Some(false));

        let on_host = on_host.until(Stage::Context);
        let splits = |seen: &Seen| seen.number("splits *= *([0-9]+)");
        match splits(&self.watch("a context with no layers", &on_host))? {
            1 => self.is_idle("op_offload"),
            usual => {
                let sought = of_context("op_offload", &["offload_kqv"], SET, Flag(false));
                self.find(sought, &on_host, |seen| splits(seen).is_some_and(|splits| splits < usual));
            }
        }
        Some(())
    }

    /// Each ends up among the parameters of a ROPE node.
    fn find_rope(&mut self, decode: &Scene) {
        const FIELDS: [&str; 6] = [
            "rope_freq_base",
            "rope_freq_scale",
            "yarn_ext_factor",
            "yarn_attn_factor",
            "yarn_beta_fast",
            "yarn_beta_slow",
        ];
        static ORDER: [&str; 6] = FIELDS;
        let (base, scale, extrapolation) = (5, 6, 7);
        let sought = of_context("rope_scaling_type", &["n_threads_batch"], MINUS_ONE, Integer(2));
        let has_scaling = self.find(sought, decode, |seen| seen.rope(extrapolation) == 1.0);
        let usual = Usual::Float(|number| [0.0, -1.0, 1.0, 32.0].contains(&number));
        for (index, field) in FIELDS.into_iter().enumerate() {
            let near = if index == 0 { &["rope_scaling_type"] } else { &ORDER[index - 1..index] };
            self.find(of_context(field, near, usual, Float(0.75)), decode, |seen| seen.rope(base + index) == 0.75);
        }
        self.find(of_context("yarn_orig_ctx", &["yarn_beta_slow"], ZERO, Integer(777)), decode, |it| it.rope[4] == 777);

        let scaled = decode.with([("rope_freq_scale", Float(0.5))]);
        for (number, (name, wanted)) in (0..).zip([("NONE", [1.0, 0.0]), ("LINEAR", [0.5, 0.0]), ("YARN", [0.5, 1.0])])
        {
            let seen = self.watch(&format!("{name} scaling"), &scaled.with([("rope_scaling_type", Integer(number))]));
            if has_scaling && [seen.rope(scale), seen.rope(extrapolation)] == wanted {
                self.constant("LLAMA_ROPE_SCALING_TYPE_", name, number);
            }
        }
    }
}
