//! Cases that go to one extreme. Each costs as much as hundreds of others, so they are drawn apart.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::{Constraints, Space, knobs, numbers};
use crate::case::{Knob, Knobs, Model, Relation, Together};

/// Counts and offsets overflow at this power of two, and at the next ones.
const FIRST_LIMIT: u32 = 1 << 15;
const REAL_UBATCHES: [u32; 6] = [512, 512, 512, 1024, 2048, 4096];
/// Around the sizes of large machines, and of a kernel's chunks of work.
const MANY_THREADS: [u32; 12] = [48, 64, 65, 72, 96, 127, 128, 129, 192, 255, 256, 256];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stretch {
    /// A model and a ubatch of real proportions, together.
    Large,
    /// Far more threads than cores, on a few tokens.
    Threads,
    /// More tokens than 16 bits can count.
    Far,
    /// Two llama-servers, which take long to start.
    Server,
    /// Hundreds of short chunks, each of several ubatches that pass between backends without waiting for each other.
    Races,
}

impl Stretch {
    pub const ALL: [Stretch; 5] = [Stretch::Large, Stretch::Threads, Stretch::Far, Stretch::Server, Stretch::Races];

    pub fn name(self) -> &'static str {
        ["large", "many threads", "far", "server", "races"][self as usize]
    }

    pub fn is_possible(self, space: &Space, generates_models: bool) -> bool {
        match self {
            _ if space.is_all_served() => false,
            Stretch::Server => space.relations.contains(&Relation::Server),
            Stretch::Large => generates_models && space.max_chunk >= REAL_UBATCHES[0],
            Stretch::Races => {
                let is_batching_free = [Knob::Chunk, Knob::Batch, Knob::Chunks].iter().all(|it| space.is_free(*it));
                space.has_device() && is_batching_free && !racing_relations(space).is_empty()
            }
            Stretch::Threads => space.is_free(Knob::Threads),
            Stretch::Far => space.far_tokens > FIRST_LIMIT && space.is_free(Knob::Chunk) && space.is_free(Knob::Batch),
        }
    }
}

/// Those on offer in which a race shows: by chance on either side, or because one side waits more than the other.
pub fn racing_relations(space: &Space) -> Vec<Relation> {
    use Relation::{Given, Offload, Override, Repeat, Split, Sync};
    [Given, Repeat, Sync, Offload, Override, Split].into_iter().filter(|it| space.relations.contains(it)).collect()
}

/// Each chunk has a text of its own, since what a lost race leaves behind is the last chunk's values.
fn race(space: &Space, wanted: Constraints, knobs: &mut Knobs, random: &mut impl Rng) {
    let ubatch = if random.random_bool(0.5) { 1 } else { numbers::boundary(2, 64, random) };
    let chunk = (ubatch * random.random_range(2..=6)).clamp(4, space.max_chunk.max(4));
    knobs.set(Knob::Chunk, chunk);
    knobs.set(Knob::Batch, chunk);
    knobs.set(Knob::Ubatch, ubatch);
    knobs.set(Knob::Chunks, numbers::spread(16, 512, random).min(space.max_tokens / chunk).max(1));
    // The other relations spread side B themselves.
    if wanted.relation.knobs().iter().all(|knob| *knob == Knob::Batch) {
        match random.random_range(0..4u32) {
            0 => knobs::move_tensors(space, wanted, knobs, random),
            1 => knobs::split(space, knobs, random),
            _ => knobs::offload(space, wanted, knobs, random),
        }
    }
}

pub fn many_threads(random: &mut impl Rng) -> u32 {
    MANY_THREADS[random.random_range(0..MANY_THREADS.len() as u32) as usize]
}

/// Puts the stretch's sizes over those that were drawn.
pub fn apply(stretch: Stretch, space: &Space, wanted: Constraints, knobs: &mut Knobs, random: &mut impl Rng) {
    let together = wanted.relation.spec().together;
    let has_several = together == Together::Several || (together == Together::Any && random.random_ratio(1, 3));
    let real_ubatch = REAL_UBATCHES.choose(random).copied().unwrap_or_default();
    let (chunk, sequences, ubatch) = match stretch {
        Stretch::Server => return,
        Stretch::Races => return race(space, wanted, knobs, random),
        Stretch::Large => {
            // Threads share out tiles only where there are several.
            if wanted.relation == Relation::Kernels && random.random_ratio(1, 3) {
                knobs.set(Knob::Threads, numbers::threads(space.testbed.cores, random));
            }
            // A full ubatch, or one and a partial tile.
            let tokens = real_ubatch + if random.random_bool(0.5) { numbers::boundary(1, 200, random) } else { 0 };
            let sequences = if has_several { random.random_range(2..=4) } else { 1 };
            (tokens.min(space.max_chunk) / sequences, sequences, real_ubatch)
        }
        Stretch::Threads => {
            let is_varied = wanted.relation == Relation::Threads;
            knobs.set(Knob::Threads, if is_varied { 1 } else { many_threads(random) });
            knobs.unset(Knob::BatchThreads);
            let sequences = if together == Together::Several { 2 } else { 1 };
            // One token has kernels of its own, and leaves the least work for each thread.
            if random.random_ratio(2, 3) { (3, sequences, 1) } else { (random.random_range(3..=9), sequences, 512) }
        }
        Stretch::Far => {
            let doublings = (0..).take_while(|_| random.random_ratio(2, 5)).count().min(5);
            let limit = FIRST_LIMIT << doublings.min(((space.far_tokens - 1) / FIRST_LIMIT).ilog2() as usize);
            let sequences = if has_several { numbers::boundary(2, 64, random) } else { 1 };
            let chunk =
                (limit + numbers::boundary(3, 600, random)).div_ceil(sequences).min(space.far_tokens / sequences);
            // Beyond what it was trained on, a real model amplifies rounding.
            let most =
                if matches!(wanted.models[0], Model::Generated(_)) { u32::MAX } else { wanted.facts.trained_context };
            let chunk = chunk.min(most).min(space.chunk_bound).max(3);
            (chunk, sequences, if random.random_ratio(1, 3) { chunk * sequences } else { real_ubatch })
        }
    };
    knobs.set(Knob::Chunk, chunk);
    knobs.set(Knob::Batch, chunk * sequences);
    knobs.set(Knob::Ubatch, ubatch);
    knobs.set(Knob::Chunks, sequences);
}
