//! The hand-written families of generated models: each is one row of `FAMILIES` and one function that lists its parts.
//!
//! Patterns of layers follow the real models wherever older builds have them built in and ignore the metadata.

use super::Dimension::{self, *};
use super::builder::Builder;
use super::dimension::Range;
use super::tokenizer::{LEAST_VOCABULARY, SENTENCEPIECE};
use super::{ModelError, Shape, TensorType};

pub(super) struct Written {
    pub name: &'static str,
    pub architecture: &'static str,
    /// What the real models use.
    pub pre_tokenizer: &'static str,
    pub adds_bos: bool,
    ranges: &'static [&'static [Range]],
    /// The width is the product of these dimensions, over a divisor. Some architectures tie it to their heads.
    pub width: (&'static [Dimension], u32),
    pub declare: fn(&mut Builder),
}

const ANY_DEPTH: &[Range] = &[Range::new(Layers, 2, &[1, 2, 3, 4])];
/// llama.cpp aborts on a model that lacks one of its architecture's kinds of layer.
const TWO_KINDS: &[Range] = &[Range::new(Layers, 2, &[2, 3, 4, 5])];
const VOCABULARY: Range = Range::new(Vocabulary, 320, &[LEAST_VOCABULARY, 301, 320, 333, 384, 449]);
const WIDTH: &[Range] = &[Range::new(Width, 64, &[32, 36, 64, 72, 96, 128, 160, 256, 512]).down_to(16)];
const FEED_FORWARD: &[Range] =
    &[Range::new(FeedForward, 64, &[32, 33, 64, 96, 100, 128, 160, 256, 288, 512]).down_to(16)];
const HEAD_SIZES: &[u32] = &[32, 64, 80, 96, 128, 256];
const QUERY_HEADS: Range = Range::new(HeadsPerKvHead, 2, &[1, 2, 3, 4, 5, 6, 7, 8, 12, 16]);
const ATTENTION: &[Range] =
    &[Range::new(KvHeads, 1, &[1, 2, 3, 4, 8]), QUERY_HEADS, Range::new(HeadSize, 32, HEAD_SIZES)];
const WINDOW: &[Range] = &[Range::new(Window, 16, &[4, 7, 16, 32, 33, 64, 128, 256, 512, 1024]).down_to(2)];
const USED: &[u32] = &[1, 2, 3, 4, 6, 8];
const EXPERTS: &[Range] =
    &[Range::new(Experts, 4, &[2, 3, 4, 5, 8, 16, 32, 64]).down_to(1), Range::new(ExpertsUsed, 2, USED)];
const OPTIONAL_EXPERTS: &[Range] = &[Range::new(Experts, 0, &[0, 2, 3, 4, 8, 16]), Range::new(ExpertsUsed, 1, USED)];
const LATENT: &[Range] = &[
    QUERY_HEADS,
    Range::new(HeadSize, 32, &[32, 64, 128]),
    Range::new(LatentRank, 32, &[32, 64, 256, 512]),
    Range::new(RopeSize, 32, &[32, 64]).down_to(16),
];
const SSM_HEADS: &[Range] = &[
    // Older builds take only powers of two, which is what real models have.
    Range::new(SsmGroups, 2, &[1, 2, 4, 8]),
    Range::new(SsmHeadsPerGroup, 2, &[1, 2, 3, 4, 8]),
    Range::new(ConvKernel, 4, &[3, 4]),
];
const MAMBA2: &[Range] =
    &[Range::new(SsmHeadSize, 32, &[16, 32, 64, 80, 128]), Range::new(SsmState, 16, &[16, 32, 64, 128, 256])];
/// Real models have 128, and older builds abort on heads below 64.
const DELTA_NET: &[Range] = &[Range::new(SsmHeadSize, 64, &[64, 128]).down_to(16)];
const RWKV7: &[Range] = &[
    Range::new(WkvHeads, 2, &[1, 2, 3, 4, 5, 8]),
    // GPU and AVX-512 kernels take only the head sizes of real models.
    Range::new(WkvHeadSize, 64, &[64, 128]).down_to(32),
    Range::new(LowRank, 16, &[8, 16, 32, 64]).down_to(4),
];
const GEMMA4: &[Range] = &[
    Range::new(WindowHeadSize, 64, HEAD_SIZES),
    Range::new(SharedKvLayers, 0, &[0, 1, 2]),
    Range::new(PerLayerWidth, 0, &[0, 32, 64]),
];
/// Mamba-2's inner size is twice the width.
const MAMBA2_WIDTH: (&[Dimension], u32) = (&[SsmHeadsPerGroup, SsmGroups, SsmHeadSize], 2);

const fn family(
    name: &'static str,
    pre_tokenizer: &'static str,
    declare: fn(&mut Builder),
    ranges: &'static [&'static [Range]],
) -> Written {
    Written { name, architecture: name, pre_tokenizer, adds_bos: false, ranges, width: (&[Width], 1), declare }
}

#[rustfmt::skip]
const FAMILIES: &[Written] = &[
    family("llama", "llama-bpe", llama, &[ANY_DEPTH, WIDTH, FEED_FORWARD, ATTENTION]).with_bos(),
    family("llama-moe", SENTENCEPIECE, llama, &[ANY_DEPTH, WIDTH, FEED_FORWARD, ATTENTION, EXPERTS])
        .with_bos().of_architecture("llama"),
    family("qwen3", "qwen2", qwen3, &[ANY_DEPTH, WIDTH, FEED_FORWARD, ATTENTION]),
    family("qwen3moe", "qwen2", qwen3, &[ANY_DEPTH, WIDTH, FEED_FORWARD, ATTENTION, EXPERTS]),
    family("gemma3", SENTENCEPIECE, gemma3, &[&[Range::new(Layers, 6, &[6, 7])], WIDTH, FEED_FORWARD, ATTENTION, WINDOW])
        .with_bos(),
    family("gpt-oss", "gpt-4o", gpt_oss, &[TWO_KINDS, WIDTH, FEED_FORWARD, ATTENTION, WINDOW, EXPERTS]),
    family("deepseek2", "deepseek-v3", deepseek2, &[ANY_DEPTH, WIDTH, FEED_FORWARD, LATENT, EXPERTS]).with_bos(),
    family("glm4moe", "glm4", glm4moe, &[ANY_DEPTH, WIDTH, FEED_FORWARD, ATTENTION, EXPERTS]),
    family("granitehybrid", "starcoder", granitehybrid, &[TWO_KINDS, FEED_FORWARD, ATTENTION, SSM_HEADS, MAMBA2, OPTIONAL_EXPERTS])
        .with_width(MAMBA2_WIDTH),
    family("mamba2", "gpt-2", mamba2, &[ANY_DEPTH, SSM_HEADS, MAMBA2]).with_width(MAMBA2_WIDTH),
    family("rwkv7", "gpt-2", rwkv7, &[ANY_DEPTH, FEED_FORWARD, RWKV7]).with_width((&[WkvHeads, WkvHeadSize], 1)),
    family("lfm2", "llama-bpe", lfm2, &[TWO_KINDS, FEED_FORWARD, ATTENTION, &[Range::new(ConvKernel, 3, &[3, 4])]])
        .with_bos().with_width((&[KvHeads, HeadsPerKvHead, HeadSize], 1)),
    family("qwen3next", "qwen2", qwen3next,
        &[&[Range::new(Layers, 4, &[4, 5])], WIDTH, FEED_FORWARD, ATTENTION, SSM_HEADS, DELTA_NET, EXPERTS]),
    family("qwen35", "qwen2", qwen35, &[TWO_KINDS, WIDTH, FEED_FORWARD, ATTENTION, SSM_HEADS, DELTA_NET]),
    family("gemma4", SENTENCEPIECE, gemma4, &[TWO_KINDS, WIDTH, FEED_FORWARD, ATTENTION, WINDOW, GEMMA4, OPTIONAL_EXPERTS])
        .with_bos(),
];

/// The names of the hand-written families.
pub fn families() -> Vec<&'static str> {
    FAMILIES.iter().map(|family| family.name).collect()
}

impl Written {
    pub const ALL: &[Written] = FAMILIES;

    const fn with_bos(self) -> Self {
        Self { adds_bos: true, ..self }
    }

    const fn of_architecture(self, architecture: &'static str) -> Self {
        Self { architecture, ..self }
    }

    const fn with_width(self, width: (&'static [Dimension], u32)) -> Self {
        Self { width, ..self }
    }

    pub fn named(name: &str) -> Result<&'static Self, ModelError> {
        let found = FAMILIES.iter().find(|family| family.name == name);
        found.ok_or_else(|| ModelError::unknown("model family", name, families()))
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range> + Clone {
        self.ranges.iter().copied().flatten().copied().chain([VOCABULARY])
    }

    pub fn width_of(&self, shape: &Shape) -> u32 {
        let (factors, divisor) = self.width;
        factors.iter().map(|factor| shape.get(factor).copied().unwrap_or(0)).product::<u32>() / divisor
    }
}

fn dense_or_experts(model: &mut Builder) {
    if model.get(Experts) == 0 { model.feed_forward() } else { model.experts() }
}

fn llama(model: &mut Builder) {
    model.embeddings();
    model.attention_heads(model.get(HeadSize));
    model.each_layer(|layer, _| {
        layer.vectors(&["attn_norm", "ffn_norm"]);
        layer.attention();
        dense_or_experts(layer);
    });
}

fn qwen3(model: &mut Builder) {
    model.embeddings();
    model.attention_heads(model.get(HeadSize));
    model.set("rope.freq_base", 1e6f32);
    model.each_layer(|layer, _| {
        layer.vectors(&["attn_norm", "ffn_norm"]);
        layer.normed_attention(layer.get(HeadSize), 1);
        dense_or_experts(layer);
    });
}

const GEMMA_NORMS: &[&str] = &["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"];

fn windowed_heads(model: &mut Builder) {
    model.attention_heads(model.get(HeadSize));
    model.set("attention.sliding_window", model.get(Window));
    model.set("rope.freq_base", 150_000f32);
}

fn gemma3(model: &mut Builder) {
    model.tied_embeddings("output_norm");
    windowed_heads(model);
    model.each_layer(|layer, _| {
        layer.vectors(GEMMA_NORMS);
        layer.normed_attention(layer.get(HeadSize), 1);
        layer.feed_forward();
    });
}

fn gpt_oss(model: &mut Builder) {
    model.embeddings();
    windowed_heads(model);
    model.set("rope.scaling.type", "yarn");
    model.set("rope.scaling.factor", 2f32);
    model.set("rope.scaling.original_context_length", 16_384u32);
    model.each_layer(|layer, _| {
        let (width, hidden, experts) = (layer.width, layer.get(FeedForward), layer.get(Experts));
        layer.vectors(&["attn_norm", "post_attention_norm"]);
        layer.biased_attention();
        layer.bias("attn_output", &[width]);
        layer.sinks();
        layer.experts();
        layer.bias("ffn_gate_inp", &[experts]);
        for (stem, rows) in [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden), ("ffn_down_exps", width)] {
            layer.bias(stem, &[rows, experts]);
        }
    });
}

fn deepseek2(model: &mut Builder) {
    model.embeddings();
    // Older builds require this key.
    model.set("rope.scaling.yarn_log_multiplier", 0.1f32);
    model.each_layer(|layer, index| {
        layer.vectors(&["attn_norm", "ffn_norm"]);
        layer.latent_attention();
        layer.dense_then_experts(index);
    });
}

fn glm4moe(model: &mut Builder) {
    model.embeddings();
    model.attention_heads(model.get(HeadSize) / 2);
    model.each_layer(|layer, index| {
        layer.vectors(&["attn_norm", "post_attention_norm"]);
        layer.biased_attention();
        layer.dense_then_experts(index);
    });
}

fn granitehybrid(model: &mut Builder) {
    model.embeddings();
    model.attention_heads(model.get(HeadSize));
    model.alternate_with_recurrence();
    model.set("rope.scaling.finetuned", false);
    model.set("embedding_scale", 4f32);
    model.set("residual_scale", 0.75f32);
    model.set("logit_scale", 2f32);
    model.each_layer(|layer, index| {
        layer.vectors(&["attn_norm", "ffn_norm"]);
        if index % 2 == 0 {
            layer.mamba2()
        } else {
            layer.attention()
        }
        if layer.get(Experts) == 0 { layer.feed_forward() } else { layer.experts_with_shared_one() }
    });
}

fn mamba2(model: &mut Builder) {
    model.embeddings();
    // Some builds take the number of SSM heads from this key.
    model.set("attention.head_count", model.get(SsmGroups) * model.get(SsmHeadsPerGroup));
    model.each_layer(|layer, _| {
        layer.vectors(&["attn_norm"]);
        layer.mamba2();
    });
}

fn rwkv7(model: &mut Builder) {
    let table = [model.width, model.get(Vocabulary)];
    // The heads force a wide model, which is mostly embeddings. Looking them up in F16 rounds nothing.
    model.tensor("token_embd.weight", &table, TensorType::F16);
    model.matrix("output", &table);
    model.layer_norms(&["token_embd_norm", "output_norm"]);
    model.set("attention.head_count", 0u32);
    model.each_layer(|layer, _| layer.rwkv7());
}

fn lfm2(model: &mut Builder) {
    model.tied_embeddings("token_embd_norm");
    model.attention_heads(model.get(HeadSize));
    model.alternate_with_recurrence();
    model.each_layer(|layer, index| {
        layer.vectors(&["attn_norm", "ffn_norm"]);
        if index % 2 == 0 {
            layer.short_convolution()
        } else {
            layer.normed_attention(layer.get(HeadSize), 1)
        }
        layer.feed_forward();
    });
}

fn qwen3next(model: &mut Builder) {
    model.embeddings();
    model.attention_heads(model.get(HeadSize) / 4);
    model.each_layer(|layer, index| {
        layer.delta_net_or_attention(index, 4, &["ssm_ba"]);
        layer.experts_with_shared_one();
        layer.vectors(&["ffn_gate_inp_shexp"]);
    });
}

fn qwen35(model: &mut Builder) {
    let pairs = model.get(HeadSize) as i32 / 8;
    model.embeddings();
    model.attention_heads(model.get(HeadSize) / 4);
    model.set_array("rope.dimension_sections", [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0]);
    model.each_layer(|layer, index| {
        layer.delta_net_or_attention(index, 2, &["ssm_beta", "ssm_alpha"]);
        layer.feed_forward();
    });
}

fn gemma4(model: &mut Builder) {
    let (width, own, layers) = (model.width, model.get(PerLayerWidth), model.layers());
    // The last two layers with a cache must be a windowed and a full one, since later layers read them.
    let cached = model.get(Layers);
    let windowed = |index: u32| (index + cached).is_multiple_of(2);
    model.tied_embeddings("output_norm");
    windowed_heads(model);
    for key in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"] {
        model.set(key, model.get(WindowHeadSize));
    }
    model.set_array("attention.sliding_window_pattern", (0..layers).map(windowed));
    model.set("attention.shared_kv_layers", model.get(SharedKvLayers));
    model.set("embedding_length_per_layer_input", own);
    model.set("final_logit_softcapping", 30f32);
    model.exact("rope_freqs", &[model.get(HeadSize) / 2]);
    if own > 0 {
        model.matrix("per_layer_token_embd", &[own * layers, model.get(Vocabulary)]);
        model.matrix("per_layer_model_proj", &[width, own * layers]);
        model.exact("per_layer_proj_norm", &[own]);
    }
    model.each_layer(|layer, index| {
        layer.vectors(GEMMA_NORMS);
        layer.normed_attention(layer.get(if windowed(index) { WindowHeadSize } else { HeadSize }), 1);
        layer.feed_forward();
        if layer.get(Experts) > 0 {
            layer.fused_experts();
            layer.tensor("ffn_gate_inp.scale", &[width], TensorType::F32);
            layer.vectors(&["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]);
        }
        if own > 0 {
            layer.matrix("inp_gate", &[width, own]);
            layer.matrix("proj", &[own, width]);
            layer.vectors(&["post_norm"]);
        }
    });
}
