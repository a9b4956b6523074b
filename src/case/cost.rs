//! How long a run should take on one ordinary core. It is the same on every machine, so a seeded search can use it.

use super::{Call, ContextCall, History, Knob, Run, rules};
use crate::model::ModelFacts;

pub const SECONDS_PER_MULTIPLY: f64 = 1.5e-10;
const SECONDS_PER_LAYER_PASS: f64 = 4e-5;
/// Every operation ends at a barrier, which costs each extra thread a sleep and a wake.
const SECONDS_PER_THREAD_LAYER_PASS: f64 = 2e-4;
/// Sparse attention scores every cell with heads of about this width together, and sorts the scores.
const INDEXER_WIDTH: f64 = 2048.0;
const SECONDS_PER_PROBABILITY: f64 = 5e-6;
const SECONDS_PER_CONTEXT: f64 = 2e-3;
const DEVICE_SECONDS_PER_CONTEXT: f64 = 3e-2;
const DEVICE_SECONDS_PER_LAYER_PASS: f64 = 4e-4;
/// Where the CPU and a device hand a layer's values to each other, each waits for its turn.
const SHARED_SECONDS_PER_LAYER_PASS: f64 = 1e-3;
/// The CPU writes each pass's mask, and scores the logits.
const SECONDS_PER_MASKED_CELL: f64 = 1e-9;
const SECONDS_PER_LOGIT: f64 = 5e-9;
/// An audit waits for a device at each node, and fetches its inputs and its output.
const AUDIT_SECONDS_PER_LAYER_PASS: f64 = 6e-3;
const AUDIT_SECONDS_PER_VALUE: f64 = 1e-8;
/// The nodes of a layer hold about this many times its width.
const WIDTHS_A_LAYER: f64 = 24.0;
/// To make a model, load it and sum its weights up.
pub const SECONDS_PER_PARAMETER: f64 = 8e-9;

struct Work {
    tokens: f64,
    /// That each token attends to.
    cells: f64,
    multiplies: f64,
    layer_passes: f64,
}

/// For the run itself, without its prelude.
pub fn seconds(run: &Run, model: &ModelFacts, chunks: usize) -> f64 {
    let Work { multiplies, layer_passes, .. } = work(run, model, chunks);
    let threads = f64::from(run.side.knobs.threads().max(run.side.knobs.batch_threads()) - 1);
    let per_layer_pass = SECONDS_PER_LAYER_PASS + threads * SECONDS_PER_THREAD_LAYER_PASS;
    SECONDS_PER_CONTEXT + multiplies * SECONDS_PER_MULTIPLY + layer_passes * per_layer_pass + answering(run, model)
}

/// A server writes every probability of a scored token as JSON.
fn answering(run: &Run, model: &ModelFacts) -> f64 {
    let completions = run.route.history.iter().flat_map(History::completions);
    let rows = completions.map(|it| it.rows(run.batching())).filter(|rows| rows.iter().any(Option::is_some));
    rows.flatten().count() as f64 * f64::from(model.vocabulary) * SECONDS_PER_PROBABILITY
}

/// The same for a build with a device that multiplies `speedup` times as fast as a core. It pays mostly by the pass.
pub fn seconds_with_device(run: &Run, model: &ModelFacts, chunks: usize, speedup: f64) -> f64 {
    let Work { tokens, cells, multiplies, layer_passes } = work(run, model, chunks);
    let computing = if needs_cpu(run, model) {
        let is_shared = !run.side.knobs.is(Knob::Devices, "none");
        seconds(run, model, chunks) + if is_shared { layer_passes * SHARED_SECONDS_PER_LAYER_PASS } else { 0.0 }
    } else {
        let on_cpu = cells * SECONDS_PER_MASKED_CELL + f64::from(model.vocabulary) * SECONDS_PER_LOGIT;
        multiplies * SECONDS_PER_MULTIPLY / speedup + tokens * on_cpu
    };
    DEVICE_SECONDS_PER_CONTEXT + computing + layer_passes * DEVICE_SECONDS_PER_LAYER_PASS
}

/// What a core would need for the multiplications that the run leaves to a device.
pub fn offloaded_seconds(run: &Run, model: &ModelFacts, chunks: usize) -> f64 {
    if needs_cpu(run, model) { 0.0 } else { work(run, model, chunks).multiplies * SECONDS_PER_MULTIPLY }
}

/// What it adds to a run on a device to audit it. That arithmetic is the CPU's.
pub fn device_audit_seconds(run: &Run, model: &ModelFacts, chunks: usize) -> f64 {
    let Work { tokens, cells, layer_passes, .. } = work(run, model, chunks);
    let scores = if run.side.knobs.is(Knob::FlashAttention, "on") { 0.0 } else { 2.0 * f64::from(model.heads) * cells };
    let values = tokens * f64::from(model.layers) * (WIDTHS_A_LAYER * f64::from(model.width) + scores);
    values * AUDIT_SECONDS_PER_VALUE + layer_passes * AUDIT_SECONDS_PER_LAYER_PASS
}

/// Whether a build with a device leaves much of the run to the CPU.
fn needs_cpu(run: &Run, model: &ModelFacts) -> bool {
    let knobs = &run.side.knobs;
    // Backends compile flash attention for the usual heads and caches only.
    let is_usual = [model.head_size_k, model.head_size_v].iter().all(|size| size.is_multiple_of(64))
        && knobs.get(Knob::CacheK) == knobs.get(Knob::CacheV)
        && matches!(knobs.get(Knob::CacheK), Some("f16" | "f32" | "bf16" | "q8_0" | "q4_0"));
    knobs.is(Knob::Devices, "none")
        || knobs.is(Knob::NoCacheOffload, "on")
        || knobs.count(Knob::GpuLayers).is_some_and(|layers| layers <= model.layers)
        || [Knob::OverrideTensor, Knob::CpuExperts, Knob::CpuExpertLayers].into_iter().any(|knob| knobs.is_set(knob))
        || (model.has_attention && !is_usual && !knobs.is(Knob::FlashAttention, "off"))
}

fn work(run: &Run, model: &ModelFacts, chunks: usize) -> Work {
    let (knobs, batching) = (&run.side.knobs, run.batching());
    // Drafts are decoded too, and attention may span them.
    let (mut calls, mut decoded) = (0, 0);
    for call in run.route.calls(batching) {
        let tokens = match &call {
            Call::Overfill { .. } => (batching.chunk * run.sequences()).next_multiple_of(256) as usize,
            // Such a state can't go back, so its sequence is decoded again.
            Call::Context(ContextCall::Remove { from, .. }) if model.recurrent => *from.min(&batching.chunk) as usize,
            _ => call.spans().iter().map(|span| span.positions.len()).sum(),
        };
        (calls, decoded) = (calls + usize::from(tokens > 0), decoded + tokens);
    }
    for completion in run.route.history.iter().flat_map(History::completions) {
        // About half of a prompt is in the cache already.
        let tokens = completion.prompts.iter().map(|prompt| prompt.length() as usize / 2 + completion.predict as usize);
        (calls, decoded) = (calls + completion.predict as usize, decoded + tokens.sum::<usize>());
    }
    let sequences = (decoded as f64 / f64::from(batching.chunk)).max(1.0);
    let tokens = f64::from(batching.chunk) * chunks as f64 * sequences;
    let live = sequences.min(run.sequences().into()) * f64::from(batching.busy_sequences());
    let sharing = if knobs.is(Knob::UnifiedCache, "on") { live } else { 1.0 };
    let usual_call = decoded.checked_div(calls).map_or(batching.batch, |size| size as u32);
    let passes = (tokens / f64::from(batching.ubatch.min(usual_call).max(1))).ceil();
    let cells = (f64::from(batching.chunk) * sharing).max(256.0) * f64::from(u8::from(model.has_attention));
    let heads_width = (f64::from(model.head_size_k) + f64::from(model.head_size_v)) * f64::from(model.heads);
    let heads_width = heads_width + if model.sparse_cells > 0 { INDEXER_WIDTH } else { 0.0 };
    // Such attention goes row by row, and not in tiles.
    let is_untiled = rules::is_quantized_cache(knobs, Knob::CacheK) || batching.ubatch.min(usual_call) < 32;
    let attention = f64::from(model.layers) * cells * heads_width * if is_untiled { 2.0 } else { 1.0 };
    let multiplies = tokens * (model.active_parameters as f64 + attention);
    Work { tokens, cells, multiplies, layer_passes: passes * f64::from(model.layers) }
}

/// The largest buffers of a pass: the mask, and without flash attention the scores.
pub fn bytes(run: &Run, model: &ModelFacts) -> u64 {
    let (knobs, batching) = (&run.side.knobs, run.batching());
    let cells =
        u64::from(batching.chunk) * u64::from(if knobs.is(Knob::UnifiedCache, "on") { run.sequences() } else { 1 });
    let keeps_scores = !knobs.is(Knob::FlashAttention, "on") || model.sparse_cells > 0;
    let of_cell = u64::from(model.has_attention) * (8 + if keeps_scores { 4 * u64::from(model.heads) } else { 0 });
    let of_indexer = if model.sparse_cells > 0 { 128 } else { 0 };
    let of_token = cells * (of_cell + of_indexer) + 256 * u64::from(model.width) + 4 * u64::from(model.vocabulary);
    of_token.saturating_mul(batching.ubatch.min(batching.largest_call()).into())
}

/// Allows for pre-tokenizers whose time grows with the square of a word's length.
pub fn tokenizing_seconds(text: &[u8]) -> f64 {
    text.len() as f64 * 2e-6
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Model, Side, Text};
    use crate::model::{Recipe, WeightType};

    #[test]
    fn a_device_makes_a_long_chunk_cheap_only_where_it_does_the_attention() {
        let recipe = Recipe::new("llama", WeightType::F32, 0).unwrap();
        let share_of_cpu_time = |flags: &str| {
            let side = Side::parse(&format!("-c 8192 -b 8192 -t 1 {flags}")).unwrap().side;
            let run = Run::new(Model::Generated(recipe.clone()), side, Text::default());
            seconds_with_device(&run, &recipe.facts(), 1, 50.0) / seconds(&run, &recipe.facts(), 1)
        };
        assert!(share_of_cpu_time("-fa off -ngl 99") < 0.1);
        for flags in ["-fa on", "-fa off -dev none", "-fa off -nkvo", "-fa off -ngl 1", "-fa off -ot attn=CPU"] {
            assert!(share_of_cpu_time(flags) >= 1.0, "{flags}");
        }
    }
}
