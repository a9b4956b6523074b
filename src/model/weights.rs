//! Chooses each tensor's values from its name, so that recipes and twins of any architecture are scaled alike.
//!
//! The aim is a model that shows faults without amplifying rounding: activations near 1, attention scores near 1.5,
//! logits near 2, and recurrent states that last for tens to hundreds of tokens.

use std::collections::BTreeSet;

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::blocks::{self, Band, Spread};
use super::{Gains, Header, ModelError, Recipe, Tensor, TensorType};

pub(super) const NORM_OUTLIERS: &str = "norm_outliers";
pub(super) const SCORE_OUTLIERS: &str = "score_outliers";
pub(super) const DOWN_OUTLIERS: &str = "down_outliers";
pub(super) const WHOLE_RANGE: &str = "whole_range";
/// The options of a recipe that change only its values.
pub(super) const WEIGHT_OPTIONS: [&str; 4] = [NORM_OUTLIERS, SCORE_OUTLIERS, DOWN_OUTLIERS, WHOLE_RANGE];

const LOGIT_DEVIATION: f32 = 2.0;
/// Flatter scores would average a long context away, and sharper ones amplify rounding.
const SCORE_DEVIATION: f32 = 1.5;
/// With large activations, the residual stream is scaled to FP16's limit. Only norms read it, so that is harmless
/// unless a backend holds it, or sums a product into it, in FP16.
const LARGE: f32 = 65_536.0;
/// With outliers before the down projection, this keeps its weights from being too small for FP16.
const RAISED: f32 = 16.0;
/// Keeps every weight within FP16 itself.
const MOST_DEVIATION: f32 = 20_000.0;

fn around(centre: f32, deviation: f32) -> Spread {
    Spread { centre, deviation, has_whole_range: false }
}

fn power_of_two(exponent: i8) -> f32 {
    f32::from_bits(((127 + i32::from(exponent.clamp(-24, 24))) as u32) << 23)
}

fn near(centre: f32) -> Spread {
    around(centre, centre / 10.0)
}

pub(super) struct Weights<'a> {
    pub header: &'a Header,
    pub seed: u64,
    options: &'a BTreeSet<String>,
    gains: Gains,
    /// The size of whatever is added to the residual stream.
    residual: f32,
    /// Whether the embeddings double as the output matrix.
    tied: bool,
    gemma: bool,
}

impl<'a> Weights<'a> {
    pub fn new(header: &'a Header) -> Self {
        let (tied, gemma) = (header.tensor("output.weight").is_none(), header.architecture().starts_with("gemma"));
        Self {
            header,
            seed: 0,
            options: const { &BTreeSet::new() },
            gains: Gains::default(),
            residual: 1.0,
            tied,
            gemma,
        }
    }

    pub fn of_recipe(header: &'a Header, recipe: &'a Recipe) -> Self {
        let residual = match recipe.large_activations {
            true => LARGE,
            false if recipe.has(DOWN_OUTLIERS) => RAISED,
            false => 1.0,
        };
        let gains = recipe.blueprint.as_ref().map(|blueprint| blueprint.gains).unwrap_or_default();
        Self { seed: recipe.seed, options: &recipe.options, gains, residual, ..Self::new(header) }
    }

    pub fn has(&self, option: &str) -> bool {
        self.options.contains(option)
    }

    /// The whole file.
    pub fn to_gguf(&self) -> Result<Vec<u8>, ModelError> {
        let Header { bytes, data_start, .. } = *self.header;
        let mut out = self.header.encode();
        // A tensor's last span may overshoot before it is cut to size.
        let room = usize::try_from(bytes).ok().and_then(|bytes| out.try_reserve_exact(bytes.checked_add(4096)?).ok());
        room.ok_or(ModelError::OutOfMemory { bytes })?;
        for tensor in &self.header.tensors {
            out.resize((data_start + tensor.offset) as usize, 0);
            if let TensorType::I8 | TensorType::I16 | TensorType::I32 | TensorType::I64 = tensor.stored_as {
                // Integers are indices, such as a token's experts. Counting along each row keeps them small and distinct.
                let indices = (0..tensor.elements()).map(|index| (index % tensor.row_length()).to_le_bytes());
                indices.for_each(|index| out.extend(&index[..tensor.stored_as.bytes as usize]));
            } else {
                self.bands(tensor).into_iter().for_each(|band| blocks::append_random(tensor.stored_as, band, &mut out));
            }
        }
        out.resize(bytes as usize, 0);
        Ok(out)
    }

    /// Tells files apart without generating them.
    pub fn fingerprint(&self) -> u128 {
        let mut hash = Xxh3::with_seed(self.seed);
        hash.update(&self.header.encode());
        for Band { spread, .. } in self.header.tensors.iter().flat_map(|tensor| self.bands(tensor)) {
            let whole_range = f32::from(u8::from(spread.has_whole_range));
            hash.update([spread.centre, spread.deviation, whole_range].map(f32::to_le_bytes).as_flattened());
        }
        hash.digest128()
    }

    fn bands(&self, tensor: &Tensor) -> Vec<Band> {
        // Some architectures divide by the length of a token's embedding, which a scale of zero could take away.
        let has_whole_range = self.has(WHOLE_RANGE) && !tensor.name.contains("token_embd");
        let spread = Spread { has_whole_range, ..self.spread(tensor) };
        let seed = xxh3_64_with_seed(tensor.name.as_bytes(), self.seed);
        self.with_outliers(tensor, Band { values: tensor.elements(), spread, seed })
    }

    fn spread(&self, tensor: &Tensor) -> Spread {
        let (stem, part) = tensor.role().rsplit_once('.').unwrap_or((tensor.role(), "weight"));
        let matrix = |gain: f32| around(0.0, (gain / (tensor.row_length() as f32).sqrt()).min(MOST_DEVIATION));
        match (stem, part) {
            // A state decays by `exp(a * softplus(dt))` a token, and RWKV's by a sigmoid of `w0`.
            ("ssm_dt", "bias") => around(-2.5, 0.5),
            ("ssm_a", _) => around(-0.3, 0.105),
            ("time_mix_w0" | "time_mix_decay", _) => around(-3.5, 1.0),
            (_, "bias") => around(0.0, 0.1),
            (_, "scale" | "input_scale") => near(1.0),

            ("token_embd", _) => around(0.0, self.embedding_deviation()),
            ("per_layer_token_embd", _) => around(0.0, 0.1),
            ("output", _) => matrix(self.logit_deviation()),
            ("token_embd_norm", _) if !self.header.architecture().starts_with("lfm2") => near(self.residual),
            ("output_norm" | "token_embd_norm", _) => self.last_norm(tensor),

            // Gemma 3n and 4 leave their scores unscaled.
            ("attn_q_norm", _) if matches!(self.header.architecture(), "gemma3n" | "gemma4") => {
                near(SCORE_DEVIATION / (tensor.row_length() as f32).sqrt())
            }
            ("attn_q_norm", _) => near(SCORE_DEVIATION),
            ("attn_q" | "attn_q_b", _) => matrix(SCORE_DEVIATION),
            // Stored transposed: it is the latent that this one sums over.
            ("attn_k_b", _) => around(0.0, 1.0 / (tensor.dimensions.get(1).map_or(1.0, |rank| *rank as f32)).sqrt()),
            ("attn_sinks", _) => around(1.0, 0.5),
            ("post_attention_norm" | "post_ffw_norm" | "post_norm", _) if self.gemma => near(0.5 * self.residual),

            ("attn_output" | "ffn_down" | "ffn_down_shexp", _) => matrix(self.residual),
            // A near tie in routing swaps a whole expert, and the others' inputs are large already.
            ("ffn_down_exps" | "ssm_out" | "shortconv.out_proj" | "time_mix_output" | "channel_mix_value", _) => {
                matrix(0.6 * self.residual)
            }
            ("ffn_gate_inp_shexp", _) => matrix(1.0),

            ("ssm_d", _) => near(0.5),
            ("time_mix_a0" | "time_mix_v0", _) => around(-1.0, 0.3),
            ("time_mix_r_k" | "time_mix_first", _) => around(0.0, 0.1),
            _ if stem.contains("_lerp") => around(0.5, 0.15),
            _ if stem.starts_with("rope_f") => around(1.5, 0.15),
            _ if stem.contains("norm") || tensor.dimensions.len() < 2 => near(1.0),
            _ => matrix(1.0),
        }
    }

    fn float(&self, key: &str) -> Option<f32> {
        self.header.setting(key)?.float().filter(|scale| (1e-4..1e4).contains(scale))
    }

    fn embedding_deviation(&self) -> f32 {
        let width = self.header.number("embedding_length").max(1) as f32;
        let scaled_by = self.float("embedding_scale").unwrap_or(if self.gemma { width.sqrt() } else { 1.0 });
        // Large embeddings would make a poor output matrix.
        let size = if self.tied { 1.0 } else { self.residual };
        (size / scaled_by * power_of_two(self.gains.embeddings)).min(MOST_DEVIATION)
    }

    /// Of the logits before the architecture scales them.
    fn logit_deviation(&self) -> f32 {
        let scale = self.float("logit_scale").unwrap_or(1.0);
        let divides = ["granite", "minicpm"].iter().any(|name| self.header.architecture().starts_with(name));
        power_of_two(self.gains.logits) * if divides { LOGIT_DEVIATION * scale } else { LOGIT_DEVIATION / scale }
    }

    /// Where the embeddings double as the output matrix, this norm sets the size of the logits. Its weights then take
    /// both signs, or every token would predict itself with certainty.
    fn last_norm(&self, tensor: &Tensor) -> Spread {
        if !self.tied {
            return near(1.0);
        }
        around(0.0, self.logit_deviation() / self.embedding_deviation() / (tensor.row_length() as f32).sqrt())
    }
}
