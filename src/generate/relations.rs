//! Derives side B from side A.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::slots::{self, Scene};
use super::{Constraints, Length, Space, Stretch, history, knobs, numbers, stretch};
use crate::case::{Case, Draw, Knob, MAX_SHIFTED_POSITION, Pattern, Relation, Route, Text, rules};

/// Starts from two equal runs. `None` means that the relation says nothing about this draw.
pub fn derive(
    space: &Space,
    wanted: Constraints,
    case: &mut Case,
    parent: Option<&Case>,
    random: &mut impl Rng,
) -> Option<()> {
    let batching = case.a.batching();
    let (a, b) = (&mut case.a.side.knobs, &mut case.b.side.knobs);
    let (chunk, batch) = (batching.chunk, batching.batch);
    let at = numbers::boundary(1, chunk - 2, random);
    match wanted.relation {
        Relation::Given | Relation::Repeat | Relation::Kernels => {}
        Relation::History => case.b.prelude = vec![case.b.clone(); if random.random_ratio(1, 5) { 2 } else { 1 }],
        Relation::Future => (chunk >= 4).then_some(())?,
        Relation::Neighbour => (batching.busy_sequences() > 1).then_some(())?,
        // `rules::align` gives B its batch.
        Relation::Sync => {}
        Relation::Threads => {
            let is_stretched = wanted.stretch == Some(Stretch::Threads);
            b.set(
                Knob::Threads,
                if is_stretched {
                    stretch::many_threads(random)
                } else {
                    numbers::threads(space.testbed.cores, random)
                },
            );
            b.unset(Knob::BatchThreads);
        }
        // Sizes above one mostly share their code, and so their faults.
        Relation::Ubatch if wanted.length < Length::Medium && random.random_ratio(1, 3) => b.set(Knob::Ubatch, 1),
        Relation::Ubatch => b.put(Knob::Ubatch, Some(&numbers::ubatch(batching.largest_call(), random).to_string())),
        Relation::Sequences => a.set(Knob::Batch, chunk),
        Relation::CacheType => {
            let Draw::Sometimes { values, .. } = Knob::CacheK.spec().draw else { return None };
            let (plain, other) = (["f16", "f32"].choose(random)?, values.choose(random)?);
            let changed =
                [&[Knob::CacheK, Knob::CacheV][..], &[Knob::CacheK, Knob::CacheV], &[Knob::CacheK], &[Knob::CacheV]];
            let changed = changed.choose(random)?;
            for knob in [Knob::CacheK, Knob::CacheV] {
                a.put(knob, Some(plain));
                b.put(knob, Some(if changed.contains(&knob) { other } else { plain }));
            }
        }
        Relation::Device => {
            a.set(Knob::Devices, "none");
            b.set(Knob::Devices, space.testbed.gpus.choose(random)?);
        }
        Relation::Offload => knobs::offload(space, wanted, b, random),
        Relation::Override => knobs::move_tensors(space, wanted, b, random),
        Relation::Split => {
            knobs::split(space, b, random);
            a.put(Knob::CudaDevices, b.get(Knob::CudaDevices));
            a.set(Knob::SplitMode, "none");
        }
        Relation::Plainest => {
            let one_sequence = chunk.to_string();
            let plainest = [
                (Knob::Batch, Some(one_sequence.as_str())),
                (Knob::Ubatch, None),
                (Knob::FlashAttention, Some(if rules::is_quantized_cache(a, Knob::CacheV) { "on" } else { "off" })),
                (Knob::UnifiedCache, None),
                (Knob::FullWindow, (wanted.facts.window > 0).then_some("on")),
            ];
            plainest.into_iter().filter(|(knob, _)| space.may_vary(*knob)).for_each(|(knob, value)| a.put(knob, value));
        }
        // Both sides would make the same passes.
        Relation::Irregular | Relation::Stepwise if batching.ubatch == 1 => return None,
        Relation::Irregular => {
            let sizes =
                (0..random.random_range(2..=4u32)).map(|_| numbers::ubatch(batch.min(chunk - 1), random)).collect();
            case.b.route = Pattern::Pieces { sizes }.into();
        }
        Relation::Stepwise => {
            case.b.route =
                Pattern::Stepwise { at: chunk - 1 - numbers::boundary(1, (chunk - 2).min(64), random) }.into()
        }
        Relation::Redo => case.b.route = Pattern::Redo { at, count: numbers::ubatch(chunk - at, random) }.into(),
        Relation::Copy => case.b.route = Pattern::Copy { at }.into(),
        Relation::Restore => case.b.route = Pattern::Restore { at }.into(),
        Relation::Interleave => {
            let size = numbers::ubatch(batch.min(chunk).checked_sub(1).filter(|most| *most > 0)?, random);
            case.b.route = Pattern::Interleave { size, beside: numbers::ubatch(batch - size, random) }.into();
        }
        Relation::Shift => {
            let most = MAX_SHIFTED_POSITION.checked_sub(at)?.min(chunk.max(64));
            case.b.route = Pattern::Shift { at, by: numbers::boundary(1, most, random) }.into();
        }
        Relation::Slots => {
            let slots = (batch / chunk).max(knobs::slots(random).min(batch) * u32::from(batch <= chunk));
            let scene = Scene { run: &case.b, slots, model: wanted.facts };
            let parent = parent.map(|parent| &parent.b.route).filter(|route| route.is_free_form());
            case.b.route = slots::draw(&scene, parent, random);
        }
        Relation::Server => {
            let allows_cuts = rules::allows_cuts(&case.b, wanted.facts);
            case.b.route = Route::served(history::draw(batching, knobs::slots(random), allows_cuts, random));
        }
        Relation::Switch => {
            let free = Vec::from_iter(Knob::switched().filter(|(knob, _)| space.may_vary(*knob)));
            let (knob, value) = free.choose(random)?;
            a.unset(*knob);
            b.set(*knob, value);
        }
        Relation::CpuVariant => {
            // Half of the time against the plainest, whose kernels share the least with any other's.
            let variants = &space.testbed.cpu_variants;
            let second = random.random_range(1..variants.len().max(2));
            let first = if random.random_bool(0.5) { 0 } else { random.random_range(0..second) };
            a.set(Knob::CpuVariant, variants.get(first)?);
            b.set(Knob::CpuVariant, variants.get(second)?);
            // The device would do the work.
            if space.has_device() && space.is_free(Knob::Devices) {
                [a, b].into_iter().for_each(|knobs| knobs.set(Knob::Devices, "none"));
            }
        }
        // Any other relation sets one knob against its simplest value.
        _ => {
            // The table lists a device's switch after the CPU's, which does nothing where the device does the work.
            let knob = *wanted.relation.knobs().iter().rfind(|knob| space.may_vary(**knob))?;
            a.put(knob, knob.simplest());
            match knob.spec().draw {
                Draw::Sometimes { values, .. } => b.set(knob, values.choose(random)?),
                Draw::Compared(value) => b.set(knob, value),
                _ => return None,
            }
        }
    }
    Some(())
}

/// Gives every run its text. `ends` holds the offset at which each token of `text` ends.
pub fn add_texts(case: &mut Case, text: &Text, ends: &[usize], random: &mut impl Rng) {
    *case = case.edited(|run| run.text = text.clone());
    let batching = case.a.batching();
    let chunk = batching.chunk;
    // The text begun elsewhere, and twice over, so that it is sure to be long enough.
    let turn = random.random_range(0..text.len().max(1) as u32) as usize;
    let other = [text.between(turn, text.len()), text, text].concat();
    let shared_tokens = match case.relation {
        Relation::Future => {
            let whole_chunks = chunk * random.random_range(0..batching.chunks.unwrap_or(1));
            whole_chunks + random.random_range(chunk / 2 + 1..chunk)
        }
        Relation::Neighbour => chunk * random.random_range(1..batching.busy_sequences().max(2)),
        _ => {
            let other = Text::from(other);
            case.b.prelude.iter_mut().filter(|_| random.random_bool(0.5)).for_each(|run| run.text = other.clone());
            return;
        }
    };
    let end = ends.get(shared_tokens as usize - 1).copied().unwrap_or(text.len() / 2);
    case.b.text = [text.between(0, end), &other].concat().into();
}
