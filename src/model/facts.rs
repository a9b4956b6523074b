//! What the rest of pplfuzz needs to know about a model, taken from its header alone.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Header, ModelError, Tensor, tokenizer};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelFacts {
    pub architecture: String,
    pub layers: u32,
    pub width: u32,
    pub vocabulary: u32,
    pub has_attention: bool,
    /// Whether any layer keeps a recurrent or convolution state.
    pub recurrent: bool,
    /// What a quantized cache's block must divide: the greatest common divisor over layers, or 0 with no attention.
    pub head_size_k: u32,
    pub head_size_v: u32,
    pub latent_attention: bool,
    pub heads: u32,
    pub heads_per_kv_head: u32,
    pub experts: u32,
    pub experts_used: u32,
    /// The sliding window in tokens, or 0.
    pub window: u32,
    /// How many cells, or blocks of them, sparse attention picks, or 0.
    #[serde(default)]
    pub sparse_cells: u32,
    pub trained_context: u32,
    pub pre_tokenizer: String,
    /// The precision of the coarsest matrix: 32 for F32, 16 for F16, 15 for BF16, and 8 or fewer when quantized.
    pub coarsest_bits: u32,
    /// The name of the type that holds the most weights.
    pub weights: String,
    pub parameters: u64,
    /// Without the experts that a token doesn't use.
    #[serde(default)]
    pub active_parameters: u64,
    pub bytes: u64,
    /// Whether the header says that tokens see later ones, or holds an encoder. Some such models don't say.
    #[serde(skip)]
    pub is_non_causal: bool,
}

pub const NOT_CAUSAL: &str = "doesn't predict each token from those before it, as a perplexity needs";

impl ModelFacts {
    /// Whether it keeps a kind of memory that `other` lacks, and so may meet bugs that `other` can't.
    pub fn has_memory_beyond(&self, other: &ModelFacts) -> bool {
        let kinds = |facts: &ModelFacts| [facts.recurrent, facts.window > 0, facts.latent_attention];
        kinds(self).into_iter().zip(kinds(other)).any(|(ours, theirs)| ours && !theirs)
    }

    /// Whether it keeps more than a plain cache of every token's keys and values.
    pub fn has_own_kind_of_memory(&self) -> bool {
        self.has_memory_beyond(&ModelFacts::default()) || self.sparse_cells > 0
    }

    pub fn read(path: &Path) -> Result<Self, ModelError> {
        Header::read(path).map(|header| Self::of(&header))
    }

    pub fn of(header: &Header) -> Self {
        let recurrent_roles = ["ssm_", "time_mix_", "shortconv"];
        let has_role = |start: &str| header.tensors.iter().any(|tensor| tensor.role().starts_with(start));
        let recurrent = recurrent_roles.into_iter().any(has_role) || header.number("full_attention_interval") > 1;
        // Purely recurrent models may declare heads too, so only their tensors tell.
        let has_attention = !recurrent || has_role("attn_output");
        let if_attention = |number| if has_attention { number } else { 0 };

        // A table that is only looked up rounds nothing, whatever its type.
        let untied = header.tensor("output.weight").is_some();
        let multiplied =
            |tensor: &&Tensor| tensor.dimensions.len() > 1 && !(untied && tensor.name == "token_embd.weight");
        let mut weights_by_type = BTreeMap::new();
        for tensor in header.tensors.iter().filter(multiplied) {
            let sum = weights_by_type.entry(tensor.stored_as).or_insert(0u64);
            *sum = sum.saturating_add(tensor.elements());
        }

        Self {
            architecture: header.architecture().to_owned(),
            layers: header.number("block_count"),
            width: header.number("embedding_length"),
            vocabulary: header.vocabulary().try_into().unwrap_or(u32::MAX),
            has_attention,
            recurrent,
            head_size_k: if_attention(head_size(header, "key")),
            head_size_v: if_attention(head_size(header, "value")),
            latent_attention: header.number("attention.key_length_mla") > 0,
            heads: if_attention(header.number("attention.head_count")),
            heads_per_kv_head: if_attention(heads_per_kv_head(header)),
            experts: header.number("expert_count"),
            experts_used: header.number("expert_used_count"),
            window: header.number("attention.sliding_window"),
            sparse_cells: header.number("attention.indexer.top_k"),
            trained_context: header.number("context_length"),
            pre_tokenizer: tokenizer::pre_tokenizer_of(header).escape_debug().take(64).collect(),
            coarsest_bits: weights_by_type.keys().map(|stored| stored.bits).min().unwrap_or(32),
            weights: weights_by_type
                .iter()
                .max_by_key(|(_, sum)| **sum)
                .map_or("f32", |(most, _)| most.name)
                .to_owned(),
            parameters: header.parameters(),
            active_parameters: active_parameters(header),
            bytes: header.bytes,
            is_non_causal: header.setting("attention.causal").is_some_and(|causal| causal.integers().eq([0]))
                || has_role("enc."),
        }
    }
}

fn active_parameters(header: &Header) -> u64 {
    let [experts, used] = ["expert_count", "expert_used_count"].map(|key| u64::from(header.number(key).max(1)));
    let active = |tensor: &Tensor| match tensor.name.contains("_exps.") {
        true => (tensor.elements() / experts).saturating_mul(used),
        false => tensor.elements(),
    };
    header.tensors.iter().map(active).fold(0, u64::saturating_add)
}

fn head_size(header: &Header, half: &str) -> u32 {
    let full = match header.number(&format!("attention.{half}_length")) {
        0 => header.number("embedding_length").checked_div(header.number("attention.head_count")).unwrap_or(0),
        stated => stated,
    };
    common_divisor(full, header.number(&format!("attention.{half}_length_swa")))
}

/// The most query heads that share a KV head in any layer.
fn heads_per_kv_head(header: &Header) -> u32 {
    let by_layer = |key| {
        let numbers: Vec<u32> = header.setting(key).into_iter().flat_map(|value| value.integers().take(4096)).collect();
        numbers.into_iter().cycle().take(header.number("block_count").min(4096) as usize)
    };
    let pairs = by_layer("attention.head_count").zip(by_layer("attention.head_count_kv"));
    pairs.filter_map(|(heads, kv_heads)| heads.checked_div(kv_heads)).max().unwrap_or(1)
}

pub(super) fn common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
