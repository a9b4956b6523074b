//! The parts that families are declared from. Each adds its metadata and its tensors to a header.

use super::Dimension::{self, *};
use super::gguf::Item;
use super::{Header, Recipe, Tensor, TensorType, Value};

/// Long enough for any text that the search makes. No tensor grows with it.
const TRAINED_CONTEXT: u32 = 32_768;
const EPSILON: f32 = 1e-5;

pub(super) struct Builder<'a> {
    recipe: &'a Recipe,
    pub header: Header,
    pub width: u32,
    /// The layer that tensors are being added to, if any.
    layer: Option<u32>,
}

impl<'a> Builder<'a> {
    pub fn new(recipe: &'a Recipe, architecture: &str, width: u32) -> Self {
        let mut builder = Self { recipe, header: Header::default(), width, layer: None };
        builder.header.put("general.architecture", Value::one(architecture));
        builder.header.put("general.file_type", Value::one(recipe.weights.file_type()));
        builder.set("context_length", TRAINED_CONTEXT);
        builder.set("embedding_length", width);
        builder.set("block_count", builder.layers());
        builder.set("feed_forward_length", builder.get(FeedForward));
        builder.set("attention.layer_norm_rms_epsilon", EPSILON);
        builder
    }

    /// A dimension, or 0 if the family lacks it.
    pub fn get(&self, dimension: Dimension) -> u32 {
        self.recipe.get(dimension)
    }

    pub fn layers(&self) -> u32 {
        self.get(Layers) + self.get(SharedKvLayers)
    }

    fn heads(&self) -> u32 {
        self.get(KvHeads).max(1) * self.get(HeadsPerKvHead)
    }

    pub fn set(&mut self, key: &str, item: impl Item) {
        self.header.put_setting(key, Value::one(item));
    }

    pub fn set_array(&mut self, key: &str, items: impl IntoIterator<Item = impl Item>) {
        self.header.put_setting(key, Value::array(items));
    }

    pub fn each_layer(&mut self, declare: impl Fn(&mut Self, u32)) {
        for layer in 0..self.layers() {
            self.layer = Some(layer);
            declare(self, layer);
        }
        self.layer = None;
    }

    pub fn tensor(&mut self, role: &str, dimensions: &[u32], stored_as: TensorType) {
        let name = self.layer.map_or_else(|| role.to_owned(), |layer| format!("blk.{layer}.{role}"));
        let dimensions = dimensions.iter().copied().map(u64::from).collect();
        self.header.tensors.push(Tensor { name, dimensions, stored_as, offset: 0 });
    }

    /// Weights in the recipe's type.
    pub fn matrix(&mut self, stem: &str, dimensions: &[u32]) {
        self.tensor(&format!("{stem}.weight"), dimensions, self.recipe.type_of(stem, dimensions[0].into()));
    }

    /// Weights that real models keep in F32.
    pub fn exact(&mut self, stem: &str, dimensions: &[u32]) {
        self.tensor(&format!("{stem}.weight"), dimensions, TensorType::F32);
    }

    pub fn bias(&mut self, stem: &str, dimensions: &[u32]) {
        self.tensor(&format!("{stem}.bias"), dimensions, TensorType::F32);
    }

    /// Vectors as long as the model is wide.
    pub fn vectors(&mut self, stems: &[&str]) {
        stems.iter().for_each(|stem| self.exact(stem, &[self.width]));
    }

    pub fn embeddings(&mut self) {
        self.token_table("token_embd");
        self.vectors(&["output_norm"]);
        self.token_table("output");
    }

    /// Embeddings that double as the output matrix.
    pub fn tied_embeddings(&mut self, last_norm: &str) {
        self.token_table("token_embd");
        self.vectors(&[last_norm]);
    }

    fn token_table(&mut self, stem: &str) {
        self.matrix(stem, &[self.width, self.get(Vocabulary)]);
    }

    /// Declares the heads, of which `rotated` values carry the position.
    pub fn attention_heads(&mut self, rotated: u32) {
        self.set("attention.head_count", self.heads());
        self.set("attention.head_count_kv", self.get(KvHeads));
        self.set("attention.key_length", self.get(HeadSize));
        self.set("attention.value_length", self.get(HeadSize));
        self.set("rope.dimension_count", rotated);
    }

    /// Makes every second layer recurrent, starting with the first, by giving it no KV heads.
    pub fn alternate_with_recurrence(&mut self) {
        let kv_heads = self.get(KvHeads);
        self.set_array("attention.head_count_kv", (0..self.layers()).map(|layer| layer % 2 * kv_heads));
    }

    /// `query_parts` is 2 where each query comes with a gate.
    pub fn projections(&mut self, head_size: u32, query_parts: u32) {
        let (queries, keys) = (self.heads() * head_size, self.get(KvHeads) * head_size);
        self.matrix("attn_q", &[self.width, queries * query_parts]);
        self.matrix("attn_k", &[self.width, keys]);
        self.matrix("attn_v", &[self.width, keys]);
        self.matrix("attn_output", &[queries, self.width]);
    }

    pub fn attention(&mut self) {
        self.projections(self.get(HeadSize), 1);
    }

    /// Attention whose queries and keys are normalized.
    pub fn normed_attention(&mut self, head_size: u32, query_parts: u32) {
        self.projections(head_size, query_parts);
        self.exact("attn_q_norm", &[head_size]);
        self.exact("attn_k_norm", &[head_size]);
    }

    pub fn biased_attention(&mut self) {
        self.attention();
        for (stem, heads) in [("attn_q", self.heads()), ("attn_k", self.get(KvHeads)), ("attn_v", self.get(KvHeads))] {
            self.bias(stem, &[heads * self.get(HeadSize)]);
        }
    }

    pub fn sinks(&mut self) {
        self.exact("attn_sinks", &[self.heads()]);
    }

    pub fn latent_attention(&mut self) {
        let (heads, head, rank, rope) = (self.heads(), self.get(HeadSize), self.get(LatentRank), self.get(RopeSize));
        let query_rank = 32u32;
        for (key, number) in [
            ("attention.head_count", heads),
            ("attention.head_count_kv", 1),
            ("attention.key_length", rank + rope),
            ("attention.value_length", rank),
            ("attention.key_length_mla", head + rope),
            ("attention.value_length_mla", head),
            ("attention.q_lora_rank", query_rank),
            ("attention.kv_lora_rank", rank),
            ("rope.dimension_count", rope),
        ] {
            self.set(key, number);
        }
        self.exact("attn_q_a_norm", &[query_rank]);
        self.exact("attn_kv_a_norm", &[rank]);
        self.matrix("attn_q_a", &[self.width, query_rank]);
        self.matrix("attn_q_b", &[query_rank, heads * (head + rope)]);
        self.matrix("attn_kv_a_mqa", &[self.width, rank + rope]);
        self.matrix("attn_k_b", &[head, rank, heads]);
        self.matrix("attn_v_b", &[rank, head, heads]);
        self.matrix("attn_output", &[heads * head, self.width]);
    }

    fn gated_feed_forward(&mut self, ending: &str, experts: &[u32]) {
        let (width, hidden) = (self.width, self.get(FeedForward));
        for (stem, rows) in [("ffn_gate", [width, hidden]), ("ffn_up", [width, hidden]), ("ffn_down", [hidden, width])]
        {
            self.matrix(&format!("{stem}{ending}"), &[&rows, experts].concat());
        }
    }

    pub fn feed_forward(&mut self) {
        self.gated_feed_forward("", &[]);
    }

    fn router(&mut self) {
        self.set("expert_count", self.get(Experts));
        self.set("expert_used_count", self.get(ExpertsUsed));
        self.set("expert_feed_forward_length", self.get(FeedForward));
        self.exact("ffn_gate_inp", &[self.width, self.get(Experts)]);
    }

    pub fn experts(&mut self) {
        self.router();
        self.gated_feed_forward("_exps", &[self.get(Experts)]);
    }

    /// Experts whose gate and up matrices are one tensor.
    pub fn fused_experts(&mut self) {
        self.router();
        self.matrix("ffn_gate_up_exps", &[self.width, 2 * self.get(FeedForward), self.get(Experts)]);
        self.matrix("ffn_down_exps", &[self.get(FeedForward), self.width, self.get(Experts)]);
    }

    pub fn experts_with_shared_one(&mut self) {
        self.experts();
        self.set("expert_shared_count", 1u32);
        self.set("expert_shared_feed_forward_length", self.get(FeedForward));
        self.gated_feed_forward("_shexp", &[]);
    }

    /// A dense first layer if there are others, and then experts that are chosen by a biased sigmoid.
    pub fn dense_then_experts(&mut self, layer: u32) {
        let dense_layers = u32::from(self.layers() > 1);
        self.set("leading_dense_block_count", dense_layers);
        if layer < dense_layers {
            return self.feed_forward();
        }
        self.experts_with_shared_one();
        self.bias("exp_probs_b", &[self.get(Experts)]);
        self.set("expert_gating_func", 2u32);
        self.set("expert_weights_norm", true);
        self.set("expert_weights_scale", 1.25f32);
    }

    /// What Mamba-2 and the gated delta net share. Returns their heads, inner size and convolved size.
    fn state_space(&mut self, state: u32) -> (u32, u32, u32) {
        let (groups, kernel) = (self.get(SsmGroups), self.get(ConvKernel));
        let heads = groups * self.get(SsmHeadsPerGroup);
        let inner = heads * self.get(SsmHeadSize);
        let convolved = inner + 2 * groups * state;
        self.set("ssm.conv_kernel", kernel);
        self.set("ssm.inner_size", inner);
        self.set("ssm.state_size", state);
        self.set("ssm.time_step_rank", heads);
        self.set("ssm.group_count", groups);
        self.exact("ssm_conv1d", &[kernel, convolved]);
        self.bias("ssm_dt", &[heads]);
        self.matrix("ssm_out", &[inner, self.width]);
        (heads, inner, convolved)
    }

    pub fn mamba2(&mut self) {
        let (heads, inner, convolved) = self.state_space(self.get(SsmState));
        self.matrix("ssm_in", &[self.width, inner + convolved + heads]);
        self.bias("ssm_conv1d", &[convolved]);
        self.tensor("ssm_a", &[1, heads], TensorType::F32);
        self.tensor("ssm_d", &[1, heads], TensorType::F32);
        self.exact("ssm_norm", &[inner / self.get(SsmGroups), self.get(SsmGroups)]);
    }

    /// A gated delta net in all but every `interval`th layer, which has gated attention. `gates` are the matrices that
    /// give each head its two gates.
    pub fn delta_net_or_attention(&mut self, layer: u32, interval: u32, gates: &[&str]) {
        self.set("full_attention_interval", interval);
        self.vectors(&["attn_norm", "post_attention_norm"]);
        if (layer + 1).is_multiple_of(interval) {
            return self.normed_attention(self.get(HeadSize), 2);
        }
        let (heads, inner, convolved) = self.state_space(self.get(SsmHeadSize));
        self.matrix("attn_qkv", &[self.width, convolved]);
        self.matrix("attn_gate", &[self.width, inner]);
        self.tensor("ssm_a", &[heads], TensorType::F32);
        self.exact("ssm_norm", &[self.get(SsmHeadSize)]);
        gates.iter().for_each(|stem| self.matrix(stem, &[self.width, 2 * heads / gates.len() as u32]));
    }

    pub fn short_convolution(&mut self) {
        self.set("shortconv.l_cache", self.get(ConvKernel));
        self.exact("shortconv.conv", &[self.get(ConvKernel), self.width]);
        self.matrix("shortconv.in_proj", &[self.width, 3 * self.width]);
        self.matrix("shortconv.out_proj", &[self.width, self.width]);
    }

    /// Norms with a bias.
    pub fn layer_norms(&mut self, stems: &[&str]) {
        self.set("attention.layer_norm_epsilon", EPSILON);
        self.vectors(stems);
        stems.iter().for_each(|stem| self.bias(stem, &[self.width]));
    }

    pub fn rwkv7(&mut self) {
        let (width, rank, hidden) = (self.width, self.get(LowRank), self.get(FeedForward));
        self.set("wkv.head_size", self.get(WkvHeadSize));
        self.set("token_shift_count", 2u32);
        for (letter, key) in [("w", "decay"), ("a", "iclr"), ("v", "value_residual_mix"), ("g", "gate")] {
            self.set(&format!("attention.{key}_lora_rank"), rank);
            self.exact(&format!("time_mix_{letter}1"), &[width, rank]);
            self.exact(&format!("time_mix_{letter}2"), &[rank, width]);
        }
        self.layer_norms(&["attn_norm", "attn_norm_2", "time_mix_ln"]);
        self.vectors(&["time_mix_w0", "time_mix_a0", "time_mix_v0", "time_mix_k_k", "time_mix_k_a", "time_mix_r_k"]);
        self.exact("time_mix_lerp_fused", &[width, 1, 1, 6]);
        for stem in ["time_mix_key", "time_mix_value", "time_mix_receptance", "time_mix_output"] {
            self.matrix(stem, &[width, width]);
        }
        self.vectors(&["channel_mix_lerp_k"]);
        self.matrix("channel_mix_key", &[width, hidden]);
        self.matrix("channel_mix_value", &[hidden, width]);
    }
}
