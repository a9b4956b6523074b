//! What we know of llama.cpp's metadata: a value for each key, and what it means that an architecture reads one.
//!
//! Nothing here names an architecture. ` | ` parts values to try in turn. Words in capitals stand for other entries.

/// Every model has these. All sizes begin tied together, as the strictest architectures want them.
pub const BASE: &[(&str, &str)] = &[
    ("HEADS", "kv_heads"),
    ("HEAD_SIZE", "head_size"),
    ("WIDTH", "HEADS*HEAD_SIZE"),
    ("ROTATED", "HEAD_SIZE"),
    ("context_length", "u32:32768"),
    ("block_count", "u32:layers"),
    ("embedding_length", "u32:WIDTH"),
    ("feed_forward_length", "u32:feed_forward"),
    ("attention.head_count", "u32:HEADS"),
    ("attention.head_count_kv", "u32:kv_heads"),
    ("attention.key_length", "u32:HEAD_SIZE"),
    ("attention.value_length", "u32:HEAD_SIZE"),
    ("rope.dimension_count", "u32:ROTATED"),
    ("attention.layer_norm_epsilon", "f32:1e-5"),
    ("attention.layer_norm_rms_epsilon", "f32:1e-5"),
    ("tokenizer.ggml.token_type_count", "u32:2"),
];

pub const EXPERTS: &[(&str, &str)] = &[("expert_count", "u32:experts"), ("expert_used_count", "u32:experts_used")];
pub const EXPERT_GROUPS: &[(&str, &str)] = &[("expert_group_count", "u32:2"), ("expert_group_used_count", "u32:1")];

/// Given to every architecture that reads them.
pub const WHEN_READ: &[(&str, &str)] = &[
    ("leading_dense_block_count", "u32:1"),
    ("expert_feed_forward_length", "u32:feed_forward"),
    ("expert_shared_feed_forward_length", "u32:feed_forward"),
    ("expert_chunk_feed_forward_length", "u32:32"),
    ("expert_latent_length", "u32:64"),
    ("expert_shared_count", "u32:1"),
    ("expert_gating_func", "u32:2 | u32:1 | u32:4"),
    ("expert_weights_scale", "f32:1.25"),
    ("expert_weights_norm", "bool:true"),
    ("embedding_scale", "f32:2"),
    ("residual_scale", "f32:0.75"),
    ("logit_scale", "f32:1"),
    ("attention.sliding_window", "u32:window"),
    ("attention.q_lora_rank", "u32:64"),
    ("attention.kv_lora_rank", "u32:latent_rank"),
    ("attention.key_length_mla", "u32:HEAD_SIZE+ROTATED"),
    ("attention.value_length_mla", "u32:HEAD_SIZE"),
    ("attention.indexer.head_count", "u32:16 | u32:kv_heads | u32:HEADS"),
    ("attention.indexer.key_length", "u32:128"),
    ("attention.indexer.top_k", "u32:sparse_cells"),
    ("attention.indexer.types", "u32[layers]:1,0 | u32[layers]:0,1 | u32[layers]:1"),
    ("attention.compress_ratios", "u32[layers]:4,128,0 | u32[layers]:4"),
    ("attention.gate_lora_rank", "u32:low_rank"),
    ("full_attention_interval", "u32:2"),
    ("kda.gate_lower_bound", "f32:-5"),
    // Those that need two say so, while those that need one would take two.
    ("token_shift_count", "u32:1 | u32:2"),
];

/// An architecture that can do without one of these gets it as an option of this name.
pub const OPTIONAL: &[(&str, &str, &str)] = &[
    ("attention.clamp_kqv", "f32:2", "clamped_attention"),
    ("attention.max_alibi_bias", "f32:8", "alibi"),
    ("final_logit_softcapping", "f32:30", "capped_logits"),
    ("swiglu_clamp_exp", "f32:2", "clamped_experts"),
    ("swiglu_clamp_shexp", "f32:2", "clamped_experts"),
    ("rope.dimension_sections", "i32[]:ROTATED/4,ROTATED/8,ROTATED/8,0", "rope_sections"),
    ("attention.value_scale", "f32:0.75", "scaled_values"),
    ("swin_norm", "bool:true", "norms_after"),
    ("num_loops", "u32:2", "loops"),
    ("ssm.dt_b_c_rms", "bool:true", "normed_steps"),
    ("rescale_every_n_layers", "u32:2", "rescaled"),
];

/// Given only where the loader misses them.
pub const WHEN_MISSED: &[(&str, &str)] = &[
    ("interleave_moe_layer_step", "u32:2"),
    ("moe_every_n_layers", "u32:2"),
    ("experts_per_group", "u32:1"),
    ("use_parallel_residual", "bool:true"),
    ("hash_layer_count", "u32:0"),
    ("vocab_size", "u32:vocabulary"),
    ("vocab_size_unpadded", "u32:vocabulary"),
    ("moe_latent_size", "u32:64"),
    ("loop.start", "u32:2"),
    ("loop.end", "u32:4"),
    ("loop.count", "u32:2"),
    ("attention.key_length_swa", "u32:KEY_LENGTH"),
    ("attention.value_length_swa", "u32:VALUE_LENGTH"),
    ("attention.key_length_mla_swa", "u32:HEAD_SIZE+ROTATED"),
    ("attention.value_length_mla_swa", "u32:HEAD_SIZE"),
    ("attention.kv_lora_rank_swa", "u32:latent_rank"),
    ("attention.indexer.block_size", "u32:4"),
    ("attention.indexer.local_blocks", "u32:1"),
    ("attention.indexer.kpool", "u32:4"),
    ("attention.output_group_count", "u32:2"),
    ("attention.decay_lora_rank", "u32:low_rank"),
    ("attention.iclr_lora_rank", "u32:low_rank"),
    ("attention.value_residual_mix_lora_rank", "u32:low_rank"),
    ("time_mix_extra_dim", "u32:low_rank"),
    ("time_decay_extra_dim", "u32:low_rank"),
    ("wkv.head_size", "u32:wkv_head_size"),
    ("rope.scaling.yarn_log_multiplier", "f32:0.1"),
    ("ssm.conv_kernel", "u32:conv_kernel"),
    ("ssm.inner_size", "u32:2*WIDTH"),
    ("ssm.time_step_rank", "u32:2*HEADS"),
    ("ssm.state_size", "u32:HEAD_SIZE"),
    ("ssm.group_count", "u32:kv_heads | u32:0 | u32:2*HEADS"),
    ("kda.head_dim", "u32:ssm_head_size"),
    ("shortconv.l_cache", "u32:conv_kernel"),
    ("hyper_connection.count", "u32:4"),
    ("hyper_connection.sinkhorn_iterations", "u32:3"),
    ("hyper_connection.epsilon", "f32:1e-6"),
    ("attention.output_lora_rank", "u32:32"),
    ("attention.compress_rope_freq_base", "f32:40000"),
    ("hyper_connection.magnitude", "f32:2"),
    ("hyper_connection.low_rank", "u32:low_rank"),
    ("attn_res.block_size", "u32:2"),
    ("activation.situ_beta", "f32:4"),
    ("activation.situ_linear_beta", "f32:25"),
    ("hrm.layers_per_stack", "u32:1"),
    ("hrm.h_cycles", "u32:2"),
    ("hrm.l_cycles", "u32:1"),
    ("adapters.count", "u32:1"),
    ("adapters.token_ids_activate", "i32[]:298"),
    ("adapters.token_ids_substitute", "i32[]:32"),
    ("xielu.alpha_n", "f32:0.8"),
    ("xielu.alpha_p", "f32:0.8"),
    ("xielu.beta", "f32:0.5"),
    ("xielu.eps", "f32:-1e-6"),
];

/// What follows from an architecture's reading a key. Later entries win.
pub const CONSEQUENCES: &[(&str, &[(&str, &str)])] = &[
    ("attention.sliding_window", &[("attention.sliding_window_pattern", "bool[layers]:true,false | u32:2")]),
    ("wkv.head_size", &[("HEAD_SIZE", "wkv_head_size")]),
    // Latent attention that caches whole keys and values.
    (
        "attention.kv_lora_rank",
        &[("HEADS", "1*kv_heads"), ("ROTATED", "rope_size"), ("attention.key_length", "u32:HEAD_SIZE+ROTATED")],
    ),
    // Latent attention that caches the latent, as one head.
    (
        "attention.key_length_mla",
        &[
            ("HEADS", "heads_per_kv_head"),
            ("ROTATED", "rope_size | 0"),
            ("attention.head_count_kv", "u32:1"),
            ("attention.key_length", "u32:latent_rank+ROTATED"),
            ("attention.value_length", "u32:latent_rank"),
        ],
    ),
    // One head for keys and values, whose output goes through groups of heads.
    (
        "attention.output_group_count",
        &[
            ("HEADS", "2*heads_per_kv_head"),
            ("HEAD_SIZE", "2*head_size"),
            ("ROTATED", "rope_size"),
            ("attention.head_count_kv", "u32:1"),
            ("expert_gating_func", "u32:4 | u32:2"),
        ],
    ),
    // Compressed layers that read the cache of an earlier one, which must have their ratio.
    (
        "attention.kv_source_layers",
        &[
            ("attention.compress_ratios", "u32[layers]:0,2,1,1,1,1"),
            ("attention.kv_source_layers", "u32[]:1,2"),
            ("attention.indexer.source_layers", "u32[]:1,2"),
        ],
    ),
];

/// An architecture that reads one of these has recurrent layers.
pub const RECURRENT: [&str; 2] = ["ssm.conv_kernel", "shortconv.l_cache"];

/// One entry with the value that it must have, and what is then tried in place of it and others.
type Loosening = ((&'static str, &'static str), &'static [(&'static str, &'static str)]);

const OWN_INNER_SIZE: (&str, &str) = ("ssm.inner_size", "u32:ssm_groups*ssm_heads_per_group*ssm_head_size");
const OWN_SSM_HEADS: (&str, &str) = ("ssm.time_step_rank", "u32:ssm_groups*ssm_heads_per_group");
const OWN_GROUPS: (&str, &str) = ("ssm.group_count", "u32:ssm_groups");
const TIED_STATE: (&str, &str) = ("ssm.state_size", "u32:HEAD_SIZE");

/// Each unties some sizes, and is kept if the architecture then still runs.
pub const LOOSENINGS: &[Loosening] = &[
    (("HEADS", "kv_heads"), &[("HEADS", "kv_heads*heads_per_kv_head")]),
    (TIED_STATE, &[OWN_INNER_SIZE, OWN_SSM_HEADS, OWN_GROUPS, ("ssm.state_size", "u32:ssm_state")]),
    (TIED_STATE, &[OWN_INNER_SIZE, OWN_SSM_HEADS, OWN_GROUPS, ("ssm.state_size", "u32:ssm_head_size")]),
    (TIED_STATE, &[("ssm.state_size", "u32:ssm_state")]),
    (("WIDTH", "HEADS*HEAD_SIZE"), &[("WIDTH", "width")]),
];

/// For a key that is in none of these lists, by the words in its name.
pub fn guess(key: &str) -> &'static str {
    let has = |words: &[&str]| words.iter().any(|word| key.contains(word));
    match () {
        _ if has(&["eps"]) => "f32:1e-5",
        _ if has(&["freq_base"]) => "f32:10000",
        _ if has(&["capping"]) => "f32:30 | f32[]:30",
        _ if has(&["length", "size", "rank", "dim"]) => "u32:32 | u32:2 | f32:1",
        _ if has(&["scale", "factor", "alpha", "beta", "clamp", "clip", "limit"]) => "f32:1 | u32:1 | f32[layers]:1",
        _ => "u32:2 | u32:1 | u32:0 | f32:1 | bool:false | u32[layers]:1,0 | u32[]:1",
    }
}

/// Whether pplfuzz has a value of its own for it.
pub fn is_known(key: &str) -> bool {
    let consequences = CONSEQUENCES.iter().map(|(_, entries)| *entries);
    let mut lists = [BASE, EXPERTS, EXPERT_GROUPS, WHEN_READ, WHEN_MISSED].into_iter().chain(consequences);
    lists.any(|list| list.iter().any(|(known, _)| *known == key)) || OPTIONAL.iter().any(|(known, ..)| *known == key)
}
