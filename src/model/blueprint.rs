//! What a build taught about one architecture: its metadata and tensors, as formulas in the dimensions of a shape.
//!
//! A recipe carries its blueprint along, so that it gives the same bytes where no build can teach it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Dimension::{self, *};
use super::dimension::Range;
use super::error::excerpt;
use super::formula::{self, Formula};
use super::{Header, Recipe, Shape, Tensor, TensorType, Value};

/// No architecture comes near, and a stored file must not keep us busy.
const MOST_ENTRIES: usize = 4096;
static LAYER_COUNTS: [u32; 128] = {
    let (mut counts, mut index) = ([0; 128], 0);
    while index < counts.len() {
        counts[index] = index as u32 + 1;
        index += 1;
    }
    counts
};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Blueprint {
    pub architecture: String,
    /// The dimensions that its formulas use, with their defaults. That of the layers is also the fewest.
    pub shape: Shape,
    /// By GGUF key, each as `TYPE:VALUE`.
    pub settings: BTreeMap<String, String>,
    /// By name, each as a formula for every axis. A model with fewer layers has only the first ones.
    pub tensors: BTreeMap<String, String>,
    /// The roles of the tensors that take the recipe's type. All others are F32.
    pub matrices: BTreeSet<String>,
    pub options: BTreeMap<String, Variation>,
    pub gains: Gains,
}

/// What one option changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Variation {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub adds: BTreeMap<String, String>,
    /// Roles.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub removes: BTreeSet<String>,
}

/// Powers of two that make up for what an architecture scales by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gains {
    pub embeddings: i8,
    pub logits: i8,
}

impl Blueprint {
    /// Whether the name is safe in a file's name and on a page.
    pub fn is_name(name: &str) -> bool {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        (1..=64).contains(&name.len()) && name.chars().all(is_plain) && name.starts_with(char::is_alphanumeric)
    }

    /// One of the architecture's own settings, named without its prefix.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.settings.get(&format!("{}.{key}", self.architecture)).map(String::as_str)
    }

    pub(super) fn width(&self) -> Formula<'_> {
        Formula(self.setting("embedding_length").and_then(|it| it.strip_prefix("u32:")).unwrap_or("0"))
    }

    pub(super) fn ranges(&self) -> Vec<Range> {
        let last_layer = self.tensors.keys().filter_map(|name| Tensor::layer_of(name)).max().unwrap_or(0);
        let range = |(&dimension, &default): (&Dimension, &u32)| {
            let drawn = match dimension {
                Layers => {
                    let least = (default as usize).clamp(1, LAYER_COUNTS.len());
                    &LAYER_COUNTS[least - 1..last_layer.saturating_add(1).clamp(least, LAYER_COUNTS.len())]
                }
                _ => drawn(dimension),
            };
            Range::new(dimension, default, drawn)
        };
        self.shape.iter().map(range).collect()
    }

    /// The metadata alone, at any shape.
    pub fn metadata(&self, shape: &Shape) -> Result<Header, String> {
        let mut header = Header::default();
        self.put(&self.settings, shape, &mut header)?;
        Ok(header)
    }

    fn put(&self, settings: &BTreeMap<String, String>, shape: &Shape, header: &mut Header) -> Result<(), String> {
        let layers = formula::value(self.setting("block_count").unwrap_or("u32:0"), shape, 0)?.integers().next();
        for (key, setting) in settings {
            let value = formula::value(setting, shape, layers.unwrap_or(0));
            header.put(key, value.map_err(|reason| format!("its key {:?} {reason}", excerpt(key)))?);
        }
        header.put("general.architecture", Value::one(self.architecture.as_str()));
        Ok(())
    }

    pub(super) fn declare(&self, recipe: &Recipe) -> Result<Header, String> {
        let chosen = Vec::from_iter(recipe.options.iter().filter_map(|option| self.options.get(option)));
        let added = chosen.iter().flat_map(|variation| &variation.adds);
        let tensors = BTreeMap::from_iter(self.tensors.iter().chain(added));
        if !Self::is_name(&self.architecture) || tensors.len().max(self.settings.len()) > MOST_ENTRIES {
            return Err("its blueprint is not one that pplfuzz makes".into());
        }
        let mut header = self.metadata(&recipe.shape)?;
        chosen.iter().try_for_each(|variation| self.put(&variation.settings, &recipe.shape, &mut header))?;
        let [experts, used, groups] =
            ["expert_count", "expert_used_count", "expert_group_count"].map(|key| header.number(key));
        if groups > 1 && (!experts.is_multiple_of(groups) || experts / groups < used.max(2)) {
            return Err(format!("it cannot use {used} of {experts} experts from one of {groups} groups"));
        }
        header.put("general.file_type", Value::one(recipe.weights.file_type()));
        let layers = recipe.shape.get(&Layers).map_or(usize::MAX, |layers| *layers as usize);
        for (name, axes) in tensors {
            let role = Tensor::role_of(name);
            let is_removed = chosen.iter().any(|variation| variation.removes.contains(role));
            if is_removed || Tensor::layer_of(name).is_some_and(|layer| layer >= layers) {
                continue;
            }
            let dimensions = formula::axes(axes, &recipe.shape)
                .map_err(|reason| format!("its tensor {:?} {reason}", excerpt(name)))?;
            let stored_as =
                if self.matrices.contains(role) { recipe.type_of(role, dimensions[0]) } else { TensorType::F32 };
            header.tensors.push(Tensor { name: name.clone(), dimensions, stored_as, offset: 0 });
        }
        Ok(header)
    }
}

/// Nothing tells what else an architecture can bear, so these keep to what real models have.
fn drawn(dimension: Dimension) -> &'static [u32] {
    match dimension {
        Width => &[32, 64, 96, 128, 160, 256, 512],
        FeedForward => &[32, 64, 96, 100, 128, 160, 256, 288, 512],
        Experts => &[2, 3, 4, 5, 8, 16, 32, 64],
        ExpertsUsed | KvHeads | SsmHeadsPerGroup => &[1, 2, 3, 4, 8],
        HeadsPerKvHead => &[1, 2, 3, 4, 5, 6, 7, 8, 12, 16],
        HeadSize => &[32, 64, 80, 96, 128, 256],
        Window => &[4, 7, 16, 32, 33, 64, 128, 256, 512, 1024],
        LatentRank => &[32, 64, 256, 512],
        RopeSize => &[32, 64],
        SsmGroups => &[1, 2, 4, 8],
        SsmHeadSize | WkvHeadSize => &[64, 128],
        SsmState => &[16, 32, 64, 128],
        ConvKernel => &[3, 4],
        LowRank => &[32, 64],
        SparseCells => &[4, 16, 64, 256, 2048],
        Vocabulary => &[300, 301, 320, 333, 384, 449],
        Layers | SharedKvLayers | WindowHeadSize | WkvHeads | PerLayerWidth => &[1],
    }
}
