//! A small stand-in for a user's model, planned from its header: the same metadata, shapes and types, with random
//! weights, few layers, few experts and a small vocabulary.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::error::excerpt;
use super::tokenizer::{self, SENTENCEPIECE};
use super::twin_layers::Layers;
use super::twin_narrowing::Narrowing;
use super::weights::Weights;
use super::{Header, HeaderError, ModelError, ModelFacts, Tensor, TensorType, Value};

/// A multiple of 64, like most real vocabularies, so that the output matrix takes the same kernels.
const VOCABULARY: u32 = 320;
const KEPT_GENERAL_KEYS: [&str; 3] = ["general.architecture", "general.file_type", "general.quantization_version"];

#[derive(Debug)]
struct Original {
    /// Without its tokenizer.
    header: Header,
    layers: Layers,
    vocabulary: u64,
    pre_tokenizer: String,
    adds_bos: bool,
}

#[derive(Clone, Debug)]
pub struct Twin {
    original: Arc<Original>,
    /// The original's layers that are kept.
    layers: Vec<usize>,
    experts: u32,
    experts_used: u32,
    narrowing: Narrowing,
}

impl Twin {
    pub const MOST_BYTES: u64 = 16 << 30;

    pub fn of(path: &Path) -> Result<Self, ModelError> {
        Self::of_header(Header::read(path)?).map_err(|cause| ModelError::Read { path: path.to_owned(), cause })
    }

    pub fn of_header(mut header: Header) -> Result<Self, HeaderError> {
        header.check_is_model()?;
        if let Some(Tensor { name, stored_as, .. }) = header.tensors.iter().find(|tensor| tensor.stored_as.is_foreign())
        {
            let reason =
                format!("its tensor {:?} has type {}, which pplfuzz cannot generate", excerpt(name), stored_as.id);
            return Err(HeaderError::Malformed(reason));
        }
        let pre_tokenizer = match header.text("tokenizer.ggml.model") {
            Some("gpt2") => tokenizer::pre_tokenizer_of(&header).to_owned(),
            _ => SENTENCEPIECE.to_owned(),
        };
        let stated_bos = header.metadata.get("tokenizer.ggml.add_bos_token").and_then(|flag| flag.integers().next());
        let adds_bos = stated_bos.map_or(pre_tokenizer == SENTENCEPIECE, |flag| flag != 0);
        let vocabulary = header.vocabulary();
        let prefix = format!("{}.", header.architecture());
        header.metadata.retain(|key, _| {
            key.starts_with(&prefix) || key.starts_with("xielu.") || KEPT_GENERAL_KEYS.contains(&key.as_str())
        });

        // Some must go unused, and GPUs fuse the routing of a power of two.
        let experts_used = header.number("expert_used_count");
        let wanted = (u64::from(experts_used) + 1).next_power_of_two().max(4);
        let experts = u64::from(header.number("expert_count")).min(wanted) as u32;
        let layers = Layers::of(&header);
        let kept = layers.representatives(&header);
        let original = Arc::new(Original { header, layers, vocabulary, pre_tokenizer, adds_bos });
        Ok(Self { original, layers: kept, experts, experts_used, narrowing: Narrowing::NONE })
    }

    pub fn to_gguf(&self) -> Result<Vec<u8>, ModelError> {
        let header = self.header();
        if header.bytes > Self::MOST_BYTES {
            return Err(ModelError::TooLarge { bytes: header.bytes, limit: Self::MOST_BYTES });
        }
        Weights::new(&header).to_gguf()
    }

    pub fn bytes(&self) -> u64 {
        self.header().bytes
    }

    pub fn facts(&self) -> ModelFacts {
        ModelFacts::of(&self.header())
    }

    pub fn complexity(&self) -> u64 {
        self.header().parameters().saturating_add(self.experts_used.into())
    }

    /// Twins that are one step smaller, boldest first. An architecture may refuse some of them.
    pub fn simpler(&self) -> Vec<Self> {
        let fewer_layers =
            self.original.layers.fewer(&self.layers).into_iter().map(|layers| Self { layers, ..self.clone() });
        let narrower =
            self.narrowing.further(&self.original.header).map(|narrowing| Self { narrowing, ..self.clone() });
        let mut candidates: Vec<Self> = fewer_layers.chain(narrower).collect();
        // Where the number used differs by layer, it stays as it is.
        if self.original.header.setting("expert_used_count").is_some_and(|used| used.length.is_none()) {
            for experts in [2, self.experts / 2].into_iter().filter(|fewer| (2..self.experts).contains(fewer)) {
                candidates.push(Self { experts, experts_used: self.experts_used.min(experts / 2), ..self.clone() });
            }
            candidates.push(Self { experts_used: self.experts_used.min(1), ..self.clone() });
        }
        let complexity = self.complexity();
        candidates.retain(|twin| twin.complexity() < complexity);
        candidates.sort_by_cached_key(Self::complexity);
        candidates.dedup_by_key(|twin| (twin.layers.clone(), twin.experts, twin.experts_used, twin.narrowing));
        candidates
    }

    fn header(&self) -> Header {
        let Original { header: original, layers, pre_tokenizer, adds_bos, .. } = &*self.original;
        let mut header = Header { metadata: original.metadata.clone(), ..Header::default() };
        layers.rewrite_settings(&mut header, &self.layers);
        self.rewrite_sizes(&mut header);
        tokenizer::add(&mut header, pre_tokenizer, VOCABULARY, *adds_bos);

        header.tensors.extend(original.tensors.iter().filter(|tensor| tensor.layer().is_none()).cloned());
        let mut turns = BTreeMap::new();
        for (place, layer) in self.layers.iter().enumerate() {
            for tensor in layers.tensors(original, *layer) {
                // Quantizers vary a tensor's type by layer. The kept layers take those types in turn.
                let types = layers.types_of(tensor);
                let turn = turns.entry((tensor.role(), &tensor.dimensions)).or_insert(0);
                let (name, stored_as) = (format!("blk.{place}.{}", tensor.role()), types[*turn % types.len()]);
                header.tensors.push(Tensor { name, stored_as, ..tensor.clone() });
                *turn += 1;
            }
        }
        header.tensors.iter_mut().for_each(|tensor| self.resize(tensor));
        header.lay_out();
        header
    }

    fn rewrite_sizes(&self, header: &mut Header) {
        let mut replace = |key: &str, number: u32| {
            if header.setting(key).is_some_and(|value| value.length.is_none()) {
                header.put_setting(key, Value::one(number));
            }
        };
        replace("vocab_size", VOCABULARY);
        replace("expert_count", self.experts);
        replace("expert_used_count", self.experts_used);
        let original = &self.original.header;
        if original.number("expert_group_count") > 1 && self.experts < original.number("expert_count") {
            // A group needs two experts at least, and the one that is chosen must hold all that are used.
            let grouped = self.experts >= self.experts_used.max(2).saturating_mul(2);
            replace("expert_group_count", if grouped { 2 } else { 1 });
            replace("expert_group_used_count", 1);
        }
        self.narrowing.rewrite_settings(header);
        // llama.cpp tells DeepSeek-V2-Lite by its number of layers, and asks any other for this key.
        if header.architecture() == "deepseek2" && header.setting("attention.q_lora_rank").is_none() {
            header.put_setting("attention.q_lora_rank", Value::one(0u32));
        }
    }

    fn resize(&self, tensor: &mut Tensor) {
        let Original { header, vocabulary, .. } = &*self.original;
        self.narrowing.resize(header, tensor);
        let role = tensor.role().to_owned();
        let (stem, part) = role.rsplit_once('.').unwrap_or((&role, "weight"));
        let by_token = matches!(stem, "token_embd" | "per_layer_token_embd" | "output" | "ffn_gate_tid2eid");
        let by_expert =
            stem.ends_with("_exps") || stem.starts_with("exp_probs_b") || stem == "ffn_gate_inp" && part != "scale";
        match tensor.dimensions.last_mut() {
            Some(last) if by_token && last == vocabulary => *last = VOCABULARY.into(),
            Some(last) if by_expert && *last == u64::from(header.number("expert_count")) => *last = self.experts.into(),
            _ => {}
        }
        let layer_axis = match stem {
            "per_layer_token_embd" => tensor.dimensions.get_mut(0),
            "per_layer_model_proj" => tensor.dimensions.get_mut(1),
            _ => None,
        };
        if let Some(length) = layer_axis {
            *length = *length / u64::from(header.number("block_count")) * self.layers.len() as u64;
        }
        if !tensor.row_length().is_multiple_of(tensor.stored_as.block) {
            tensor.stored_as = TensorType::F16;
        }
    }
}
