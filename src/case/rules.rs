//! What llama.cpp refuses, clamps or rounds differently by design, as far as a case's knobs and model tell.

use super::{Case, Expect, Knob, Knobs, Model, Relation, Run};
use crate::model::{ModelFacts, NOT_CAUSAL};

/// Values in a block of each quantized cache type.
const CACHE_BLOCK: u32 = 32;
/// ggml gives BLAS no smaller matrix.
const LEAST_BLAS_BATCH: u32 = 32;
/// CPU flash attention splits longer caches by thread.
const UNSPLIT_CACHE_CELLS: u32 = 256;

pub fn is_quantized_cache(knobs: &Knobs, cache: Knob) -> bool {
    !matches!(knobs.get(cache), Some("f32" | "f16" | "bf16"))
}

/// Why this run is impossible or llama.cpp should refuse it, if either is so.
pub fn refusal(run: &Run, model: &ModelFacts, max_sequences: u32) -> Option<String> {
    impossibility(run, model, max_sequences).or_else(|| expected_refusal(run, model))
}

/// Why there is no point in even trying this run.
pub fn impossibility(run: &Run, model: &ModelFacts, max_sequences: u32) -> Option<String> {
    let knobs = &run.side.knobs;
    let batching = knobs.batching();
    let is_made_non_causal = knobs.get(Knob::OverrideKv).is_some_and(|it| it.contains(".attention.causal=bool:false"));
    if model.is_non_causal || is_made_non_causal {
        Some(format!("the model is not causal: it {NOT_CAUSAL}"))
    } else if batching.sequences > max_sequences {
        Some(format!("-b / -c gives {} sequences, and llama.cpp takes {max_sequences}; lower -b", batching.sequences))
    } else if !run.route.fits(batching) {
        Some(format!("the route ({}) doesn't fit the chunk and batch", run.route))
    } else if run.route.cuts_text() && !allows_cuts(run, model) {
        Some("on this model the tokens after a cut have seen those that it removes".into())
    } else if knobs.count(Knob::Snapshots).is_some_and(|snapshots| snapshots > 0 && batching.ubatch <= snapshots + 1) {
        Some("a ubatch must hold more tokens than a recurrent state has snapshots".into())
    } else {
        None
    }
}

/// Whether what is cached of a token owes nothing to earlier ones. Only of a hand-written family is that known.
pub fn allows_cuts(run: &Run, model: &ModelFacts) -> bool {
    matches!(&run.model, Model::Generated(recipe) if recipe.blueprint.is_none())
        && model.layers == 1
        && !model.recurrent
}

/// Why llama.cpp should refuse these settings. A user can type them, so a build that takes them must get them right.
pub fn expected_refusal(run: &Run, model: &ModelFacts) -> Option<String> {
    let knobs = &run.side.knobs;
    let misfit = |cache, head_size: u32| is_quantized_cache(knobs, cache) && !head_size.is_multiple_of(CACHE_BLOCK);
    if is_quantized_cache(knobs, Knob::CacheV) && knobs.is(Knob::FlashAttention, "off") {
        Some("a quantized V cache needs flash attention".into())
    } else if misfit(Knob::CacheK, model.head_size_k) || misfit(Knob::CacheV, model.head_size_v) {
        Some(format!("a quantized cache needs a head size that is a multiple of {CACHE_BLOCK}"))
    } else if model.latent_attention && knobs.get(Knob::CacheK) != knobs.get(Knob::CacheV) {
        Some("a model with latent attention needs equal K and V cache types".into())
    } else if knobs.is(Knob::SplitMode, "tensor") && knobs.is(Knob::FlashAttention, "off") {
        Some("-sm tensor needs flash attention".into())
    } else {
        None
    }
}

/// The rule that a case on a generated model breaks on purpose, if it does.
pub fn broken_rule(case: &Case) -> Option<String> {
    let facts = case.recipe()?.facts();
    case.runs().find_map(|run| expected_refusal(run, &facts))
}

/// Why a run's nodes can't be read. llama.cpp aborts if asked for a view of a tensor that is split over devices.
pub fn audit_obstacle(knobs: &Knobs) -> Option<String> {
    knobs.is(Knob::SplitMode, "tensor").then(|| "an audit can't read the tensors of -sm tensor".into())
}

/// The knobs with every value that can make no difference to this run reset, so that equal means the same work.
pub fn effective(run: &Run, model: &ModelFacts) -> Knobs {
    let mut knobs = run.side.knobs.clone();
    let batching = knobs.batching();
    let ubatch = batching.ubatch.min(batching.largest_call());
    knobs.set(Knob::BatchThreads, if ubatch == 1 { knobs.threads() } else { knobs.batch_threads() });
    knobs.set(Knob::Batch, batching.batch);
    knobs.set(Knob::Ubatch, ubatch);
    let idle = [
        (Knob::FlashAttention, !model.has_attention),
        (Knob::CacheK, !model.has_attention),
        (Knob::CacheV, !model.has_attention),
        (Knob::UnifiedCache, run.sequences() == 1),
        (Knob::FullWindow, model.window == 0),
        (Knob::Snapshots, !model.recurrent),
        (Knob::NoRepack, model.coarsest_bits > 8),
        (Knob::CpuExperts, model.experts == 0),
        (Knob::CpuExpertLayers, model.experts == 0),
    ];
    idle.into_iter().filter(|(_, idle)| *idle).for_each(|(knob, _)| knobs.unset(knob));
    knobs
}

/// What a build has besides the CPU.
#[derive(Clone, Copy, Debug)]
pub struct Backends {
    pub gpu: bool,
    pub blas: bool,
    /// Those of a fork, which need not sum in one order whatever the threads and the other tokens.
    pub own_kernels: bool,
}

/// What a derived relation expects of this case.
pub fn expectation(case: &Case, model: &ModelFacts, backends: Backends) -> Expect {
    let uses_device = backends.gpu && !case.a.side.knobs.is(Knob::Devices, "none");
    match case.relation {
        Relation::Threads | Relation::Future | Relation::Neighbour if backends.own_kernels => Expect::Close,
        // Each expert's kernel is picked by how many of the ubatch's tokens went to it, later ones included.
        Relation::Future | Relation::Neighbour if model.experts > 0 && (uses_device || model.coarsest_bits <= 8) => {
            Expect::Close
        }
        Relation::Given => case.expect,
        Relation::Threads if model.has_attention && may_split_cache_by_thread(&case.a, model) => Expect::Close,
        // A BLAS library splits its sums by the number of threads.
        Relation::Threads if backends.blas && may_use_blas(&case.a) => Expect::Close,
        relation => relation.expect(),
    }
}

/// CPU flash attention sums a long F16 or F32 cache in one part a thread, when a ubatch holds one token.
fn may_split_cache_by_thread(run: &Run, model: &ModelFacts) -> bool {
    let knobs = &run.side.knobs;
    let batching = knobs.batching();
    let sequences = batching.busy_sequences();
    let leaves_one = |call: u32| call % batching.ubatch == 1 || batching.ubatch == 1;
    // With several sequences, how a batch is cut into ubatches depends on the kind of memory.
    let one_token = !run.route.is_plain()
        || (sequences > 1 && batching.ubatch < batching.largest_call())
        || leaves_one(batching.batch.min(batching.chunk))
        || leaves_one(batching.chunk % batching.batch);
    // Sparse attention may join a second cache to the first, however few the tokens are.
    let is_long = batching.chunk * sequences > UNSPLIT_CACHE_CELLS || model.sparse_cells > 0;
    one_token
        && !knobs.is(Knob::FlashAttention, "off")
        && matches!(knobs.get(Knob::CacheK), Some("f16" | "f32"))
        && matches!(knobs.get(Knob::CacheV), Some("f16" | "f32"))
        && is_long
}

/// Restores what a relation demands of its runs after an edit, and says whether the case now is of that relation.
pub fn align(case: &mut Case) -> bool {
    let batching = case.a.side.knobs.batching();
    for run in [&mut case.a, &mut case.b] {
        // An edit may leave steps that happen to spell a named route.
        if run.route.is_free_form() || case.relation == Relation::Slots {
            run.route = run.route.repaired(run.batching());
        }
    }
    match case.relation {
        Relation::Sync => case.b.side.knobs.set(Knob::Batch, batching.ubatch),
        Relation::History => {
            let side = case.b.side.clone();
            case.b.prelude.last_mut().into_iter().for_each(|run| run.side = side.clone());
        }
        Relation::Kernels => case.a = Run { side: case.a.side.clone(), ..case.b.clone() },
        relation if relation.is_route() => case.a.route = case.b.route.reference(batching),
        _ => {}
    }
    let (a, b) = (&case.a.side.knobs, &case.b.side.knobs);
    let varied = |knob: &Knob| match case.relation {
        Relation::Given => *knob != Knob::Chunk && *knob != Knob::Chunks,
        relation => relation.knobs().contains(knob),
    };
    let same_ubatches = batching.batch == batching.chunk || batching.batch.is_multiple_of(batching.ubatch);
    (case.relation != Relation::Sync || (batching.sequences == 1 && same_ubatches))
        && a.differences(b).iter().all(varied)
}

fn may_use_blas(run: &Run) -> bool {
    let batching = run.batching();
    batching.ubatch.min(batching.largest_call()) >= LEAST_BLAS_BATCH
}
