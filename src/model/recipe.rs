//! A generated model as a few numbers, from which its bytes follow.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::builder::Builder;
use super::error::excerpt;
use super::family::Source;
use super::weights::{DOWN_OUTLIERS, NORM_OUTLIERS, Weights};
use super::{
    Blueprint, Dimension, Family, Header, ModelError, ModelFacts, PRE_TOKENIZERS, Shape, TensorType, WeightType,
    tokenizer,
};

/// What quantizers keep finer than the rest, in mixes such as Q4_K_M.
const MIXED_IN: [&str; 5] = ["attn_v", "attn_qkv", "ffn_down", "ffn_down_exps", "output"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// Of the generator. The same recipe gives other bytes under another version.
    pub version: u32,
    pub family: String,
    pub weights: WeightType,
    /// The type of the matrices in `MIXED_IN`, where they have their own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mix: Option<WeightType>,
    pub seed: u64,
    pub pre_tokenizer: String,
    /// Whether the residual stream overflows FP16.
    pub large_activations: bool,
    pub shape: Shape,
    /// Among those of its family.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub options: BTreeSet<String>,
    /// For a family that was learned from a build.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blueprint: Option<Arc<Blueprint>>,
}

impl Recipe {
    pub const VERSION: u32 = 1;
    pub const MOST_BYTES: u64 = 256 << 20;

    /// The default recipe of a hand-written family.
    pub fn new(family: &str, weights: WeightType, seed: u64) -> Result<Self, ModelError> {
        Family::written(family).map(|family| family.recipe(weights, seed))
    }

    pub fn family(&self) -> Result<Family, ModelError> {
        match &self.blueprint {
            Some(blueprint) if blueprint.architecture == self.family => Ok(Family::learned(blueprint.clone())),
            Some(_) => Err(self.impossible("its blueprint is that of another architecture".into())),
            None => Family::written(&self.family),
        }
    }

    /// The same values in one other type. A quantized type is valid only if its block divides the width.
    pub fn with_weights(&self, weights: WeightType) -> Self {
        Self { weights, mix: None, ..self.clone() }
    }

    /// A dimension of the shape, or 0 if the family lacks it.
    pub fn get(&self, dimension: Dimension) -> u32 {
        self.shape.get(&dimension).copied().unwrap_or(0)
    }

    pub fn has(&self, option: &str) -> bool {
        self.options.contains(option)
    }

    /// Whether nothing but a run can tell how much it amplifies rounding.
    pub fn may_amplify_rounding(&self) -> bool {
        self.blueprint.is_some() || !self.options.is_empty()
    }

    pub fn validate(&self) -> Result<(), ModelError> {
        self.header().map(drop)
    }

    /// The same bytes on every machine.
    pub fn to_gguf(&self) -> Result<Vec<u8>, ModelError> {
        self.weights_of(&self.header()?).to_gguf()
    }

    /// An invalid recipe has only empty facts.
    pub fn facts(&self) -> ModelFacts {
        self.header().map(|header| ModelFacts::of(&header)).unwrap_or_default()
    }

    pub(super) fn weights_of<'a>(&'a self, header: &'a Header) -> Weights<'a> {
        Weights::of_recipe(header, self)
    }

    /// The type of a matrix with this role and rows of this length.
    pub(super) fn type_of(&self, role: &str, row_length: u64) -> TensorType {
        let is_mixed_in = || MIXED_IN.contains(&role.trim_end_matches(".weight"));
        self.mix.filter(|_| is_mixed_in()).unwrap_or(self.weights).for_rows_of(row_length)
    }

    pub(super) fn header(&self) -> Result<Header, ModelError> {
        let (family, mut header) = self.declare()?;
        tokenizer::add(&mut header, &self.pre_tokenizer, self.get(Dimension::Vocabulary), family.adds_bos());
        header.lay_out();
        if header.bytes > Self::MOST_BYTES {
            return Err(ModelError::TooLarge { bytes: header.bytes, limit: Self::MOST_BYTES });
        }
        Ok(header)
    }

    /// The family's metadata and tensors, without a tokenizer or a layout.
    pub(super) fn declare(&self) -> Result<(Family, Header), ModelError> {
        if self.version != Self::VERSION {
            return Err(ModelError::Version { found: self.version, supported: Self::VERSION });
        }
        let family = self.family()?;
        let tokenizers = || PRE_TOKENIZERS.iter().copied().chain(tokenizer::rare_tokenizers());
        if tokenizers().all(|known| known != self.pre_tokenizer) {
            return Err(ModelError::unknown("pre-tokenizer", &self.pre_tokenizer, tokenizers()));
        }
        if let Some(unknown) = self.options.iter().find(|option| !family.options().contains(&option.as_str())) {
            return Err(ModelError::unknown(
                "option",
                unknown,
                family.options().into_iter().filter(|it| Blueprint::is_name(it)),
            ));
        }
        self.check_shape(&family).map_err(|reason| self.impossible(reason))?;
        let header = match &family.0 {
            Source::Written(written) => {
                let mut builder = Builder::new(self, written.architecture, family.width(&self.shape));
                (written.declare)(&mut builder);
                builder.header
            }
            Source::Learned(blueprint) => blueprint.declare(self).map_err(|reason| self.impossible(reason))?,
        };
        Ok((family, header))
    }

    fn impossible(&self, reason: String) -> ModelError {
        ModelError::Shape { family: excerpt(&self.family).escape_debug().to_string(), reason }
    }

    fn check_shape(&self, family: &Family) -> Result<(), String> {
        let ranges = family.ranges();
        let dimensions = ranges.iter().map(|range| range.dimension);
        if let Some(stray) = self.shape.keys().find(|given| !dimensions.clone().any(|known| known == **given)) {
            let known: Vec<_> = dimensions.map(Dimension::name).collect();
            return Err(format!("it has no {stray}, only {}", known.join(", ")));
        }
        for range in &ranges {
            let (dimension, least) = (range.dimension, range.least);
            // A blueprint holds the tensors of only so many layers.
            let is_bounded = dimension == Dimension::Layers && self.blueprint.is_some();
            let most = range.drawn.last().copied().filter(|_| is_bounded).unwrap_or(dimension.most());
            let value = *self.shape.get(&dimension).ok_or_else(|| format!("{dimension} is missing"))?;
            if !(least..=most).contains(&value) {
                return Err(format!("{dimension} is {value}, and must be from {least} to {most}"));
            }
            if !value.is_multiple_of(dimension.step()) {
                return Err(format!("{dimension} is {value}, and must be a multiple of {}", dimension.step()));
            }
        }
        let (experts, used) = (self.get(Dimension::Experts), self.get(Dimension::ExpertsUsed));
        if used > experts.max(1) {
            return Err(format!("it cannot use {used} of {experts} experts"));
        }
        let (width, block) = (family.width(&self.shape), self.weights.tensor_type().block);
        if width < 16 {
            return Err(format!("its heads make it {width} wide, and 16 is the least"));
        }
        if !u64::from(width).is_multiple_of(block) {
            return Err(format!("it is {width} wide, and {} needs a multiple of {block}", self.weights));
        }
        // Some builds assert this, and it holds in real models.
        let (inner, state) = (2 * u64::from(width), self.get(Dimension::SsmState));
        if state > 0 && !inner.is_multiple_of(state.into()) {
            return Err(format!("{} is {state}, and must divide the {inner} values of all heads", Dimension::SsmState));
        }
        // Per-layer embeddings multiply the residual stream with no norm between, so a healthy build would overflow.
        if self.large_activations && self.get(Dimension::PerLayerWidth) > 0 {
            return Err(format!("large activations need {} to be 0", Dimension::PerLayerWidth));
        }
        if self.large_activations && self.blueprint.is_some() {
            return Err("large activations need a hand-written family".into());
        }
        if self.has(DOWN_OUTLIERS) && (self.has(NORM_OUTLIERS) || self.large_activations) {
            return Err(format!("{DOWN_OUTLIERS} would overflow FP16 with {NORM_OUTLIERS} or large activations"));
        }
        Ok(())
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.family.escape_debug(), self.weights)?;
        self.mix.iter().try_for_each(|mix| write!(formatter, " mix={mix}"))?;
        self.shape.iter().try_for_each(|(dimension, value)| write!(formatter, " {dimension}={value}"))?;
        write!(formatter, " pre_tokenizer={} seed={}", self.pre_tokenizer.escape_debug(), self.seed)?;
        self.options.iter().try_for_each(|option| write!(formatter, " {}", option.escape_debug()))?;
        formatter.write_str(if self.large_activations { " large_activations" } else { "" })
    }
}
