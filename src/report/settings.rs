//! A run's knobs as statements of repro.c, which set the fields of `m` and `c`.

use super::escape::c_string;
use crate::case::{Batching, Conversion, EXPERT_TENSORS, Knob, Knobs, Run, Scope};

pub fn literal(text: &str) -> String {
    c_string(text.as_bytes())
}

/// The knobs of a scope that are off their defaults.
fn changed(knobs: &Knobs, scope: Scope) -> impl Iterator<Item = (Knob, &str)> {
    knobs.iter().filter(move |(knob, value)| knob.spec().scope == scope && knob.spec().default != Some(value))
}

/// A C constant, whatever way the number was typed.
fn float(typed: &str) -> String {
    format!("{:?}f", typed.trim().parse::<f32>().ok().filter(|number| number.is_finite()).unwrap_or(0.0))
}

pub fn model_settings(knobs: &Knobs) -> Vec<String> {
    let (mut lines, mut placements) = (Vec::new(), Vec::new());
    let place = |pattern: &str, buffer: &str| format!("{{{}, buffer_type({})}}", literal(pattern), literal(buffer));
    for (knob, value) in changed(knobs, Scope::Model) {
        let items = || value.split(',');
        match knob {
            Knob::NoMmap => lines.push("m.load_mode = 0; /* no mmap */".into()),
            Knob::Devices => {
                let devices = items().filter(|name| *name != "none").map(|name| format!("device({}), ", literal(name)));
                lines.push(format!("m.devices = (ggml_backend_dev_t[]){{{}NULL}};", devices.collect::<String>()));
            }
            Knob::TensorSplit => {
                let shares: Vec<String> = value.split([',', '/']).map(float).collect();
                lines.push(format!("m.tensor_split = (float[128]){{{}}};", shares.join(", ")));
            }
            Knob::OverrideTensor => {
                placements.extend(items().filter_map(|item| item.split_once('=')).map(|(from, to)| place(from, to)));
            }
            Knob::CpuExperts => placements.push(place(EXPERT_TENSORS, "CPU")),
            Knob::CpuExpertLayers => {
                let layers: Vec<String> = (0..value.parse().unwrap_or(0)).map(|layer: u32| layer.to_string()).collect();
                placements.push(place(&format!(r"blk\.({}){EXPERT_TENSORS}", layers.join("|")), "CPU"));
            }
            Knob::OverrideKv => {
                lines.push(list("kv_overrides", "kv_override", items().filter_map(metadata), ".key = \"\""))
            }
            _ => lines.push(assignment("m", knob, value)),
        }
    }
    if !placements.is_empty() {
        lines.push(list("tensor_buft_overrides", "tensor_buft_override", placements.into_iter(), "NULL, NULL"));
    }
    lines
}

fn list(field: &str, kind: &str, items: impl Iterator<Item = String>, end: &str) -> String {
    let items: String = items.map(|item| format!("\n        {item},")).collect();
    format!("m.{field} = (struct llama_model_{kind}[]){{{items}\n        {{{end}}}}};")
}

/// One `KEY=TYPE:VALUE`.
fn metadata(item: &str) -> Option<String> {
    let (key, typed) = item.split_once('=')?;
    let (kind, value) = typed.split_once(':')?;
    let field = match kind {
        "int" => format!("val_i64 = {}", value.parse::<i64>().unwrap_or(0)),
        "float" => format!("val_f64 = atof({})", literal(value)),
        "bool" => format!("val_bool = {}", value == "true"),
        "str" => format!("val_str = {}", literal(value)),
        _ => return None,
    };
    Some(format!("{{.tag = LLAMA_KV_OVERRIDE_TYPE_{}, .key = {}, .{field}}}", kind.to_uppercase(), literal(key)))
}

pub fn context_settings(run: &Run) -> Vec<String> {
    let (knobs, Batching { chunk, batch, ubatch, .. }, sequences) = (&run.side.knobs, run.batching(), run.sequences());
    let full_window = knobs.is(Knob::FullWindow, "on");
    let mut lines = vec![
        format!("c.n_ctx = {};", chunk * sequences),
        format!("c.n_seq_max = {sequences};"),
        format!("c.n_batch = {batch};"),
        format!("c.n_ubatch = {ubatch};"),
        format!("c.n_threads = {};", knobs.threads()),
        format!("c.n_threads_batch = {};", knobs.batch_threads()),
        format!("c.swa_full = {full_window};"),
    ];
    for (knob, value) in changed(knobs, Scope::Context) {
        match knob {
            Knob::Chunk | Knob::Batch | Knob::Ubatch | Knob::Threads | Knob::BatchThreads | Knob::FullWindow => {}
            Knob::BatchCalls => lines.push("uses_process = true;".into()),
            Knob::FlashAttention => lines.push(format!("c.flash_attn_type = {};", u8::from(value == "on"))),
            _ => lines.push(assignment("c", knob, value)),
        }
    }
    lines
}

/// For a knob that is one field. A test makes sure that every other is written out above.
fn assignment(parameters: &str, knob: Knob, value: &str) -> String {
    let Some((field, conversion)) = knob.spec().field else {
        return format!("stop(CANNOT_TELL, \"this program can't set {}\");", knob.spelling());
    };
    let value = match conversion {
        Conversion::Integer => value.to_owned(),
        Conversion::Float => float(value),
        Conversion::Reciprocal => format!("1 / {}", float(value)),
        Conversion::TrueIfOn => (value == "on").to_string(),
        Conversion::FalseIfOn => (value != "on").to_string(),
        Conversion::Constant(prefix) => format!("{prefix}{}", value.to_uppercase()),
    };
    format!("{parameters}.{field} = {value};")
}
