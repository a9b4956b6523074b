//! The numbers that make up a generated model's shape.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::ModelError;

pub type Shape = BTreeMap<Dimension, u32>;

macro_rules! dimensions {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, step $step:literal, most $most:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(into = "&'static str", try_from = "String")]
        pub enum Dimension {
            $($(#[$doc])* $variant),*
        }

        impl Dimension {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name, the number that every value is a multiple of, and the largest value.
            const fn row(self) -> (&'static str, u32, u32) {
                match self {
                    $(Self::$variant => ($name, $step, $most)),*
                }
            }
        }
    };
}

dimensions! {
    // llama.cpp tells some variants of a family by their number of layers, from 26 up.
    Layers = "layers", step 1, most 24;
    /// Further layers, which read the KV cache of earlier ones.
    SharedKvLayers = "shared_kv_layers", step 1, most 8;
    Width = "width", step 4, most 8192;
    FeedForward = "feed_forward", step 1, most 16384;
    Experts = "experts", step 1, most 512;
    ExpertsUsed = "experts_used", step 1, most 16;
    KvHeads = "kv_heads", step 1, most 32;
    HeadsPerKvHead = "heads_per_kv_head", step 1, most 128;
    HeadSize = "head_size", step 8, most 512;
    /// The head size of sliding-window layers, where it is their own.
    WindowHeadSize = "window_head_size", step 8, most 512;
    Window = "window", step 1, most 8192;
    /// The size of latent attention's compressed keys and values.
    LatentRank = "latent_rank", step 32, most 512;
    /// The part of a latent attention head that carries its position.
    RopeSize = "rope_size", step 16, most 64;
    SsmGroups = "ssm_groups", step 1, most 16;
    SsmHeadsPerGroup = "ssm_heads_per_group", step 1, most 64;
    SsmHeadSize = "ssm_head_size", step 16, most 128;
    SsmState = "ssm_state", step 16, most 256;
    ConvKernel = "conv_kernel", step 1, most 4;
    WkvHeads = "wkv_heads", step 1, most 64;
    WkvHeadSize = "wkv_head_size", step 32, most 128;
    /// The rank of RWKV's low-rank gates and decays.
    LowRank = "low_rank", step 1, most 256;
    /// The size of the embedding that each layer gets for itself.
    PerLayerWidth = "per_layer_width", step 32, most 256;
    /// How many cells of the cache, or blocks of them, sparse attention picks.
    SparseCells = "sparse_cells", step 1, most 131072;
    Vocabulary = "vocabulary", step 1, most 262144;
}

impl Dimension {
    pub fn name(self) -> &'static str {
        self.row().0
    }

    pub(super) fn step(self) -> u32 {
        self.row().1
    }

    pub(super) fn most(self) -> u32 {
        self.row().2
    }
}

/// How a family uses a dimension.
#[derive(Clone, Copy)]
pub(super) struct Range {
    pub dimension: Dimension,
    /// The smallest valid value, which only shrinking may reach.
    pub least: u32,
    pub default: u32,
    /// The values that the search draws from, rising.
    pub drawn: &'static [u32],
}

impl Range {
    pub const fn new(dimension: Dimension, default: u32, drawn: &'static [u32]) -> Self {
        Self { dimension, least: drawn[0], default, drawn }
    }

    pub const fn down_to(self, least: u32) -> Self {
        Self { least, ..self }
    }
}

/// Lets a type with `ALL` and `name()` be printed, parsed and serialized by that name.
macro_rules! known_by_name {
    ($type:ty, $what:literal) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = ModelError;

            fn from_str(name: &str) -> Result<Self, ModelError> {
                let found = Self::ALL.iter().copied().find(|known| known.name().eq_ignore_ascii_case(name));
                found.ok_or_else(|| ModelError::unknown($what, name, Self::ALL.iter().map(|known| known.name())))
            }
        }

        impl From<$type> for &'static str {
            fn from(known: $type) -> Self {
                known.name()
            }
        }

        impl TryFrom<String> for $type {
            type Error = ModelError;

            fn try_from(name: String) -> Result<Self, ModelError> {
                name.parse()
            }
        }
    };
}
pub(super) use known_by_name;

known_by_name!(Dimension, "dimension");
