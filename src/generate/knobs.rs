//! Draws the knobs that both sides share. `Space::side` then puts the pins over them.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::numbers::{self, Length};
use super::{Constraints, Space};
use crate::case::{Batching, Draw, Expect, Knob, Knobs, Model, Relation, Scope, Together};

const SEQUENCES: &[u32] = &[2, 2, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 16, 17, 33];
const SERVER_SLOTS: u32 = 4;
const LONG_PASS_TOKENS: u32 = 8;
const MAX_HELPING_THREADS: u32 = 8;
/// Tensors that people move with `-ot`.
const TENSOR_PATTERNS: &[&str] =
    &["exps", "ffn_", "attn_", "ffn_down", "attn_(k|v)", "blk\\.0\\.", "blk\\.1\\.", "output", "ssm_"];

pub fn draw(space: &Space, wanted: Constraints, random: &mut impl Rng) -> Knobs {
    let mut knobs = Knobs::default();
    batching(space, wanted, &mut knobs, random);
    threads(space, wanted, &mut knobs, random);
    // Each set of switches needs a worker of its own, which is slow to start on a device. Relations still vary them.
    let is_cheap = |knob: &&Knob| !knob.is_switch() || space.testbed.gpus.is_empty();
    Knob::ALL.iter().filter(is_cheap).for_each(|knob| sometimes(*knob, &mut knobs, random));
    // Longer cases are few, so chance alone would seldom join the settings under which most people meet a bug.
    let may_be_served =
        matches!(wanted.length, Length::Short | Length::Medium) && wanted.relation.spec().together != Together::One;
    if may_be_served && wanted.stretch.is_none() && random.random_ratio(1, 3) {
        as_served(space, &mut knobs, random);
    }
    if wanted.relation == Relation::Slots && wanted.stretch.is_none() {
        for_slots(space, wanted.length, &mut knobs, random);
    }
    if wanted.relation == Relation::Server {
        for_server(&mut knobs, random);
    }
    // Only a removal reads them, and the stock tool can't ask for them.
    if !wanted.facts.recurrent || wanted.relation != Relation::Slots {
        knobs.unset(Knob::Snapshots);
    }
    // Most kernels, and every kernel of some backends, take one type for both caches.
    if random.random_ratio(3, 4) {
        let same = knobs.get(Knob::CacheK).map(String::from);
        knobs.put(Knob::CacheV, same.as_deref());
    }
    if let Some(aimed) = space.cache_types.choose(random).filter(|_| random.random_bool(0.5)) {
        [Knob::CacheK, Knob::CacheV].into_iter().for_each(|knob| knobs.put(knob, Some(aimed)));
    }
    // Repacking puts a type's plain kernels out of reach.
    if wanted.relation == Relation::Kernels && random.random_ratio(1, 3) {
        knobs.set(Knob::NoRepack, "on");
    }
    // Such a model has no use for these caches, but llama.cpp may refuse a type all the same.
    if !wanted.facts.has_attention {
        knobs.unset(Knob::CacheK);
        knobs.unset(Knob::CacheV);
    }
    placement(space, wanted, &mut knobs, random);
    knobs
}

pub fn vary(space: &Space, wanted: Constraints, parent: &Knobs, random: &mut impl Rng) -> Knobs {
    let mut knobs = parent.clone();
    let fresh = draw(space, wanted, random);
    let everything_is_resized = Length::of_chunk(parent.batching().chunk) != wanted.length || random.random_ratio(1, 4);
    for &knob in Knob::ALL {
        let redrawn = match knob.spec().draw {
            Draw::Never | Draw::Switched(_) | Draw::Compared(_) => true,
            // The number of sequences lives in -b and -c together.
            Draw::Batching => everything_is_resized || (knob == Knob::Ubatch && random.random_ratio(1, 3)),
            // A split needs its devices.
            Draw::Placement => space.testbed.gpus.is_empty(),
            Draw::Threads | Draw::Sometimes { .. } => random.random_ratio(1, 5),
        };
        match fresh.iter().find(|(drawn, _)| *drawn == knob) {
            Some((_, value)) if redrawn => knobs.set(knob, value),
            None if redrawn => knobs.unset(knob),
            _ => {}
        }
    }
    knobs
}

pub fn keep_loading(loaded: &Knobs, knobs: &mut Knobs) {
    for &knob in Knob::ALL {
        let spec = knob.spec();
        if matches!(spec.scope, Scope::Model | Scope::Process) && matches!(spec.draw, Draw::Sometimes { .. }) {
            knobs.put(knob, loaded.get(knob));
        }
    }
}

fn sometimes(knob: Knob, knobs: &mut Knobs, random: &mut impl Rng) {
    if let Draw::Sometimes { percent, values } = knob.spec().draw {
        knobs.put(
            knob,
            if random.random_ratio(percent, 100) { values.choose(random).copied() } else { knob.simplest() },
        );
    }
}

fn batching(space: &Space, wanted: Constraints, knobs: &mut Knobs, random: &mut impl Rng) {
    let (least, most) = wanted.length.range();
    let most = most
        .min(space.max_chunk)
        .min(space.max_tokens / space.pin(Knob::Chunks).unwrap_or(1))
        .min(wanted.facts.trained_context.max(512))
        .max(3);
    let least = least.min(most);
    // A fault that begins at some length mostly shows at the greatest too.
    let least =
        if wanted.length == Length::Long && random.random_ratio(1, 3) { least.max(most - most / 4) } else { least };
    let mut chunk = numbers::boundary(least, most, random);
    // A fault needs some tokens to grow out of the noise, and a few more cost next to nothing.
    if wanted.length == Length::Tiny && wanted.relation.expect() == Expect::Close {
        chunk = chunk.max(numbers::boundary(least, most, random));
    }
    let ubatch = space
        .pin(Knob::Ubatch)
        .unwrap_or_else(|| if random.random_ratio(1, 4) { 512 } else { numbers::ubatch(chunk, random) });
    if random.random_ratio(1, 3) {
        let step = space.pin(Knob::Batch).filter(|_| random.random_bool(0.5)).unwrap_or(ubatch);
        chunk = numbers::near_multiple(step, chunk, random).clamp(least, most);
    }
    let chunk = space.pin(Knob::Chunk).unwrap_or(chunk);

    let wants_several = match wanted.relation.spec().together {
        Together::Any => random.random_ratio(1, 4),
        together => together == Together::Several,
    };
    // Many chunks are drawn only where they are short.
    let room = (space.max_tokens.min(wanted.length.range().1.saturating_mul(2).max(256)) / chunk).max(2);
    let room = room.min((space.max_tokens / chunk).max(1));
    let sequences = if wants_several { SEQUENCES.choose(random).map_or(2, |count| room.min(*count)) } else { 1 };
    let smaller_batch = !wants_several && wanted.relation != Relation::Sync && random.random_ratio(1, 5);
    let batch = if smaller_batch { numbers::boundary(1, chunk, random) } else { chunk * sequences };
    let batch = space.pin(Knob::Batch).unwrap_or(batch);
    let sequences = (batch / chunk).max(1);
    let chunks = match random.random_range(0..10u32) {
        0 | 1 => sequences + 1,
        2 => sequences * 2,
        3 if sequences > 2 => sequences - 1,
        _ => sequences,
    };
    knobs.set(Knob::Chunk, chunk);
    knobs.set(Knob::Batch, batch);
    knobs.put(Knob::Ubatch, Some(&ubatch.to_string()));
    knobs.set(Knob::Chunks, chunks.min(room));
}

/// As llama-server runs by default: a few sequences share one cache, with flash attention. They divide the chunk's tokens.
fn as_served(space: &Space, knobs: &mut Knobs, random: &mut impl Rng) {
    knobs.set(Knob::FlashAttention, "on");
    knobs.set(Knob::UnifiedCache, "on");
    if [Knob::Chunk, Knob::Batch, Knob::Chunks].into_iter().all(|knob| space.is_free(knob)) {
        let sequences = random.random_range(2..=SERVER_SLOTS);
        let chunk = knobs.batching().chunk.div_ceil(sequences).max(3);
        knobs.set(Knob::Chunk, chunk);
        knobs.set(Knob::Batch, chunk * sequences);
        knobs.set(Knob::Chunks, sequences);
    }
}

pub fn slots(random: &mut impl Rng) -> u32 {
    [1, 2, 2, 3, 3, SERVER_SLOTS, SERVER_SLOTS, SERVER_SLOTS, 5, 8].choose(random).copied().unwrap_or(SERVER_SLOTS)
}

/// A batch has room for a chunk of each slot, unless it was drawn small. The slots divide the tokens of a longer case.
fn for_slots(space: &Space, length: Length, knobs: &mut Knobs, random: &mut impl Rng) {
    if random.random_ratio(if length == Length::Tiny { 1 } else { 2 }, 4) {
        knobs.set(Knob::FlashAttention, "on");
        knobs.set(Knob::UnifiedCache, "on");
        if random.random_bool(0.5) {
            knobs.unset(Knob::Ubatch);
        }
    }
    let (slots, Batching { chunk: drawn, batch, .. }) = (slots(random), knobs.batching());
    let chunk = if length == Length::Tiny { drawn } else { (drawn * 3 / (2 * slots).max(3)).max(3) };
    let chunk = space.pin(Knob::Chunk).unwrap_or(chunk);
    knobs.set(Knob::Chunk, chunk);
    knobs.set(Knob::Batch, if batch < drawn { batch } else { chunk * slots });
    knobs.set(Knob::Chunks, 1);
}

/// Half have the server's own attention and cache. Its `-b` says nothing of sequences, and holds many prompts.
fn for_server(knobs: &mut Knobs, random: &mut impl Rng) {
    let Batching { chunk, batch, .. } = knobs.batching();
    if random.random_bool(0.5) {
        knobs.set(Knob::FlashAttention, "on");
        knobs.set(Knob::UnifiedCache, "on");
    }
    knobs.set(Knob::Batch, if batch < chunk { batch.max(SERVER_SLOTS) } else { chunk * SERVER_SLOTS });
    knobs.set(Knob::Chunks, 1);
}

fn threads(space: &Space, wanted: Constraints, knobs: &mut Knobs, random: &mut impl Rng) {
    let cores = space.testbed.cores;
    let has_long_passes = wanted.length >= Length::Medium && knobs.batching().ubatch >= LONG_PASS_TOKENS;
    let usual = match super::is_small(wanted.facts) {
        // A device has few jobs, so cores are free for the reference on the CPU, and for what the device lacks kernels for.
        true if space.has_device() && has_long_passes => (cores / space.testbed.jobs).clamp(1, MAX_HELPING_THREADS),
        true => 1,
        false => cores,
    };
    knobs.set(Knob::Threads, if random.random_ratio(1, 16) { numbers::threads(cores, random) } else { usual });
    if random.random_ratio(1, 32) {
        knobs.set(Knob::BatchThreads, numbers::threads(cores, random));
    }
}

/// Mostly the default, with everything on the devices, unless the relation is about placement itself.
fn placement(space: &Space, wanted: Constraints, knobs: &mut Knobs, random: &mut impl Rng) {
    use Relation::{Offload, Override, Split};
    if space.testbed.gpus.is_empty() {
        return;
    }
    // Older builds offload nothing by default. A user's model may not fit, so there the default stands.
    if matches!(wanted.models[0], Model::Generated(_)) {
        knobs.set(Knob::GpuLayers, 999);
    }
    match random.random_range(0..20u32) {
        _ if matches!(wanted.relation, Relation::Device | Offload | Override | Split) => {}
        0 | 1 => offload(space, wanted, knobs, random),
        2 => move_tensors(space, wanted, knobs, random),
        3..6 => split(space, knobs, random),
        _ => {}
    }
}

fn set_free(space: &Space, knobs: &mut Knobs, knob: Knob, value: impl ToString) {
    if space.may_vary(knob) {
        knobs.set(knob, value);
    }
}

/// Leaves part of the work on the CPU.
pub fn offload(space: &Space, wanted: Constraints, knobs: &mut Knobs, random: &mut impl Rng) {
    if random.random_ratio(2, 3) {
        set_free(space, knobs, Knob::GpuLayers, random.random_range(0..=wanted.facts.layers));
    }
    for knob in [Knob::NoCacheOffload, Knob::NoOpOffload, Knob::NoHost] {
        if random.random_ratio(1, 4) {
            set_free(space, knobs, knob, "on");
        }
    }
}

pub fn move_tensors(space: &Space, wanted: Constraints, knobs: &mut Knobs, random: &mut impl Rng) {
    match random.random_range(0..4u32) {
        0 if wanted.facts.experts > 0 => set_free(space, knobs, Knob::CpuExperts, "on"),
        1 if wanted.facts.experts > 0 => {
            set_free(space, knobs, Knob::CpuExpertLayers, random.random_range(1..=wanted.facts.layers.max(1)));
        }
        _ => {
            let other_device = space.testbed.gpus.iter().skip(1).next_back().filter(|_| random.random_bool(0.5));
            let pattern = TENSOR_PATTERNS.choose(random).unwrap_or(&"");
            set_free(
                space,
                knobs,
                Knob::OverrideTensor,
                format!("{pattern}={}", other_device.map_or("CPU", String::as_str)),
            );
        }
    }
}

pub fn split(space: &Space, knobs: &mut Knobs, random: &mut impl Rng) {
    let Some((devices, is_virtual)) = space.split_devices() else { return };
    if is_virtual {
        knobs.set(Knob::CudaDevices, devices);
    }
    if random.random_ratio(1, 6) {
        set_free(space, knobs, Knob::SplitMode, "none");
        return set_free(space, knobs, Knob::MainGpu, random.random_range(1..devices as u32));
    }
    // Where a backend or an architecture lacks one of these, llama.cpp must say so.
    match random.random_range(0..8u32) {
        0 => set_free(space, knobs, Knob::SplitMode, "row"),
        1 | 2 => set_free(space, knobs, Knob::SplitMode, "tensor"),
        _ => {}
    }
    let certain = random.random_range(0..devices as u32);
    let shares = (0..devices as u32).map(|device| random.random_range(u32::from(device == certain)..4).to_string());
    set_free(space, knobs, Knob::TensorSplit, shares.collect::<Vec<_>>().join(","));
}
