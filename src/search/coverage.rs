//! The coverage features of a case.

use crate::case::{Case, Draw, Knob, Pattern, Relation, Run, fingerprint, rules};
use crate::generate::Length;
use crate::model::ModelFacts;

/// Kernels are chosen by the number of tokens in a pass, mostly by its octave.
fn kernel_class(run: &Run) -> u32 {
    let batching = run.batching();
    batching.ubatch.min(batching.largest_call()).next_power_of_two().ilog2().min(7)
}

/// The one feature that tells most about which attention kernel runs, and on how long a cache.
pub fn kernel_feature(run: &Run) -> u64 {
    let (knobs, length) = (&run.side.knobs, Length::of_chunk(run.batching().chunk));
    let is_quantized = rules::is_quantized_cache(knobs, Knob::CacheK);
    fingerprint(&(knobs.get(Knob::FlashAttention), is_quantized, kernel_class(run), length, knobs.threads() > 1))
}

pub fn relation_feature(relation: Relation, model: &ModelFacts) -> u64 {
    fingerprint(&(&model.architecture, relation))
}

/// Each feature is one combination of family, weight type, kernel class, relation, length and knob values.
pub fn features(case: &Case, model: &ModelFacts) -> Vec<u64> {
    let (family, weights) = (&model.architecture, &model.weights);
    let length = Length::of_chunk(case.chunk_tokens());
    let mut features = vec![relation_feature(case.relation, model), fingerprint(&(case.relation, length, weights))];
    if case.relation == Relation::Given && !case.b.route.is_plain() {
        features.push(fingerprint(&(family, Pattern::from(case.b.route.clone()).relation())));
    }
    if case.b.route.is_free_form() {
        let memory = (model.recurrent, model.window > 0, case.b.side.knobs.get(Knob::UnifiedCache));
        let calls = case.b.route.cache_calls();
        features.extend(calls.iter().flat_map(|call| [fingerprint(&(family, call)), fingerprint(&(memory, call))]));
    }
    for run in [&case.a, &case.b] {
        let (knobs, kernel) = (&run.side.knobs, kernel_class(run));
        let sequences = run.batching().busy_sequences().min(3);
        // Many threads are expensive, and show most when set against few.
        let threads = (case.relation == Relation::Threads)
            .then(|| knobs.threads().max(knobs.batch_threads()).next_power_of_two());
        let attention = (knobs.get(Knob::FlashAttention), knobs.get(Knob::CacheK));
        features.extend([
            fingerprint(&(family, weights, kernel)),
            fingerprint(&(family, sequences, kernel)),
            fingerprint(&(family, threads)),
            fingerprint(&(case.relation, kernel, length, sequences)),
            kernel_feature(run),
            fingerprint(&(attention, kernel)),
            fingerprint(&(attention, model.head_size_k, model.heads_per_kv_head)),
        ]);
        let is_choice = |(knob, _): &(Knob, &str)| matches!(knob.spec().draw, Draw::Sometimes { .. } | Draw::Placement);
        let settings: Vec<(Knob, &str)> = knobs.iter().filter(is_choice).collect();
        for (index, first) in settings.iter().enumerate() {
            features.extend(settings[index + 1..].iter().map(|second| fingerprint(&(first, second))));
        }
    }
    features.sort_unstable();
    features.dedup();
    features
}
