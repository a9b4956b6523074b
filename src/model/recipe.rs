//! A generated model as a few numbers, from which its bytes follow.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::builder::Builder;
use super::families::Family;
use super::weights::Weights;
use super::{Dimension, Header, ModelError, ModelFacts, PRE_TOKENIZERS, Shape, WeightType, tokenizer};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    /// Of the generator. The same recipe gives other bytes under another version.
    pub version: u32,
    pub family: String,
    pub weights: WeightType,
    pub seed: u64,
    pub pre_tokenizer: String,
    /// Whether the residual stream overflows FP16.
    pub large_activations: bool,
    pub shape: Shape,
}

impl Recipe {
    pub const VERSION: u32 = 1;
    pub const MOST_BYTES: u64 = 256 << 20;

    /// The family's small default shape, widened if the type's blocks need longer rows.
    pub fn new(family: &str, weights: WeightType, seed: u64) -> Result<Self, ModelError> {
        Family::named(family).map(|family| Self::default_of(family, weights, seed))
    }

    pub(super) fn default_of(family: &Family, weights: WeightType, seed: u64) -> Self {
        let mut recipe = Self {
            version: Self::VERSION,
            family: family.name.to_owned(),
            weights,
            seed,
            pre_tokenizer: PRE_TOKENIZERS[0].to_owned(),
            large_activations: false,
            shape: family.ranges().map(|range| (range.dimension, range.default)).collect(),
        };
        let block = weights.tensor_type().block as u32;
        let widening = block.div_ceil(family.width_of(&recipe));
        recipe.shape.entry(family.width.0[0]).and_modify(|factor| *factor *= widening);
        recipe.shape.entry(Dimension::FeedForward).and_modify(|hidden| *hidden = block.max(*hidden));
        recipe
    }

    /// The same values in another type. A quantized type is valid only if its block divides the width.
    pub fn with_weights(&self, weights: WeightType) -> Self {
        Self { weights, ..self.clone() }
    }

    /// A dimension of the shape, or 0 if the family lacks it.
    pub fn get(&self, dimension: Dimension) -> u32 {
        self.shape.get(&dimension).copied().unwrap_or(0)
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

    pub(super) fn weights_of<'a>(&self, header: &'a Header) -> Weights<'a> {
        Weights::new(header, self.seed, self.large_activations)
    }

    pub(super) fn header(&self) -> Result<Header, ModelError> {
        let (family, mut header) = self.declare()?;
        tokenizer::add(&mut header, &self.pre_tokenizer, self.get(Dimension::Vocabulary), family.adds_bos);
        header.lay_out();
        if header.bytes > Self::MOST_BYTES {
            return Err(ModelError::TooLarge { bytes: header.bytes, limit: Self::MOST_BYTES });
        }
        Ok(header)
    }

    /// The family's metadata and tensors, without a tokenizer or a layout.
    pub(super) fn declare(&self) -> Result<(&'static Family, Header), ModelError> {
        if self.version != Self::VERSION {
            return Err(ModelError::Version { found: self.version, supported: Self::VERSION });
        }
        let family = Family::named(&self.family)?;
        if !PRE_TOKENIZERS.contains(&self.pre_tokenizer.as_str()) {
            return Err(ModelError::unknown("pre-tokenizer", &self.pre_tokenizer, PRE_TOKENIZERS.iter().copied()));
        }
        self.check_shape(family).map_err(|reason| ModelError::Shape { family: family.name, reason })?;
        let mut builder = Builder::new(self, family.architecture, family.width_of(self));
        (family.declare)(&mut builder);
        Ok((family, builder.header))
    }

    fn check_shape(&self, family: &Family) -> Result<(), String> {
        let dimensions = family.ranges().map(|range| range.dimension);
        if let Some(stray) = self.shape.keys().find(|given| !dimensions.clone().any(|known| known == **given)) {
            let known: Vec<_> = dimensions.map(Dimension::name).collect();
            return Err(format!("it has no {stray}, only {}", known.join(", ")));
        }
        for range in family.ranges() {
            let (dimension, least) = (range.dimension, range.least);
            let value = *self.shape.get(&dimension).ok_or_else(|| format!("{dimension} is missing"))?;
            if !(least..=dimension.most()).contains(&value) {
                return Err(format!("{dimension} is {value}, and must be from {least} to {}", dimension.most()));
            }
            if !value.is_multiple_of(dimension.step()) {
                return Err(format!("{dimension} is {value}, and must be a multiple of {}", dimension.step()));
            }
        }
        let (experts, used) = (self.get(Dimension::Experts), self.get(Dimension::ExpertsUsed));
        if used > experts.max(1) {
            return Err(format!("it cannot use {used} of {experts} experts"));
        }
        let (width, block) = (family.width_of(self), self.weights.tensor_type().block);
        if width < 16 {
            return Err(format!("its heads make it {width} wide, and 16 is the least"));
        }
        if !u64::from(width).is_multiple_of(block) {
            return Err(format!("it is {width} wide, and {} needs a multiple of {block}", self.weights));
        }
        // Some builds assert this, and it holds in real models.
        let (inner, state) = (2 * width, self.get(Dimension::SsmState));
        if state > 0 && !inner.is_multiple_of(state) {
            return Err(format!("{} is {state}, and must divide the {inner} values of all heads", Dimension::SsmState));
        }
        // Per-layer embeddings multiply the residual stream with no norm between, so a healthy build would overflow.
        if self.large_activations && self.get(Dimension::PerLayerWidth) > 0 {
            return Err(format!("large activations need {} to be 0", Dimension::PerLayerWidth));
        }
        Ok(())
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", self.family.escape_debug(), self.weights)?;
        self.shape.iter().try_for_each(|(dimension, value)| write!(formatter, " {dimension}={value}"))?;
        write!(formatter, " pre_tokenizer={} seed={}", self.pre_tokenizer.escape_debug(), self.seed)?;
        formatter.write_str(if self.large_activations { " large_activations" } else { "" })
    }
}
