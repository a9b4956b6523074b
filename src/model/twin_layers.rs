//! Which of a model's layers a twin keeps, and the metadata that describes them once the rest are gone.
//!
//! llama.cpp gives a layer its kind from per-layer metadata, or from its position. Layers are kept in whole periods of
//! the positional pattern, so that each lands on a position of its own kind.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::common_divisor;
use super::{Header, Tensor, TensorType, Value};

/// What the metadata and the position say of a layer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    settings: Vec<Option<Value>>,
    phase: usize,
    leading: bool,
    shares_cache: bool,
}

/// A tensor's role and dimensions.
type Part = (String, Vec<u64>);

fn part(tensor: &Tensor) -> Part {
    (tensor.role().to_owned(), tensor.dimensions.clone())
}

#[derive(Debug)]
pub(super) struct Layers {
    /// For each layer, its tensors' indices in the header.
    tensors: Vec<Vec<usize>>,
    /// For each layer, a number that layers of the same kind share.
    kinds: Vec<usize>,
    /// For each layer, whether it has attention, and whether the metadata gives it a window.
    memories: Vec<(bool, bool)>,
    /// Layers are kept or dropped in runs of this many.
    stride: usize,
    period: usize,
    first_sharing_cache: usize,
    types: BTreeMap<Part, Vec<TensorType>>,
}

/// No model has this many per-layer settings, and each costs time for every layer.
const MOST_PER_LAYER_SETTINGS: usize = 64;

fn per_layer_settings(header: &Header) -> impl Iterator<Item = (&String, &Value)> {
    let layers = u64::from(header.number("block_count"));
    let by_layer = move |(key, value): &(&String, &Value)| value.length == Some(layers) && !key.ends_with("_sections");
    header.metadata.iter().filter(by_layer).take(MOST_PER_LAYER_SETTINGS)
}

/// After how many layers the kinds that depend on position repeat.
fn period(header: &Header) -> usize {
    let pattern = header.setting("attention.sliding_window_pattern");
    let windowed = header.number("attention.sliding_window") > 0;
    // Where the file is silent, llama.cpp has each architecture's pattern built in.
    let window = match header.architecture() {
        "llama4" | "smollm3" => 4,
        _ if pattern.is_some_and(|pattern| pattern.length.is_some()) => 1,
        _ if pattern.is_some() => header.number("attention.sliding_window_pattern"),
        "gemma2" | "gpt-oss" => 2,
        "gemma3n" => 5,
        "gemma3" | "gemma-embedding" => 6,
        "plamo3" => 8,
        "llama" | "phi3" | "qwen2" | "qwen3" | "lfm2" => 1,
        _ if windowed => 4,
        _ => 1,
    };
    let stated =
        ["full_attention_interval", "interleave_moe_layer_step", "moe_every_n_layers"].map(|key| header.number(key));
    let periods = stated.into_iter().chain([window]).filter(|period| *period > 0);
    periods.fold(1, |all: u32, period| all.saturating_mul(period / common_divisor(all, period))) as usize
}

impl Layers {
    pub fn of(header: &Header) -> Self {
        // Layers that predict further tokens come last, and take no part in ordinary decoding.
        let count = header.number("block_count").saturating_sub(header.number("nextn_predict_layers")).max(1) as usize;
        let first_sharing_cache = match header.architecture() {
            "gemma4" => count.saturating_sub(header.number("attention.shared_kv_layers") as usize),
            _ => count,
        };
        let mut tensors = vec![Vec::new(); count];
        let mut types = BTreeMap::<Part, Vec<TensorType>>::new();
        for (index, tensor) in header.tensors.iter().enumerate() {
            let Some(layer) = tensor.layer().and_then(|layer| tensors.get_mut(layer)) else { continue };
            layer.push(index);
            let seen = types.entry(part(tensor)).or_default();
            if !seen.contains(&tensor.stored_as) {
                seen.push(tensor.stored_as);
            }
        }

        let period = period(header).min(count);
        // RWKV7's later layers mix in the first one's values.
        let leading = header.number("leading_dense_block_count").max(header.architecture().ends_with("rwkv7").into());
        let settings: Vec<&Value> = per_layer_settings(header).map(|(_, value)| value).collect();
        let mut known = BTreeMap::new();
        let mut kinds = Vec::new();
        for (layer, indices) in tensors.iter().enumerate() {
            let place = Place {
                settings: settings.iter().map(|value| value.select(&[layer])).collect(),
                phase: layer % period,
                leading: layer < leading as usize,
                shares_cache: layer >= first_sharing_cache,
            };
            let parts: BTreeSet<Part> = indices.iter().map(|index| part(&header.tensors[*index])).collect();
            kinds.push(*known.entry((place, parts)).or_insert(layer));
        }
        // Tensors that differ with nothing to explain it follow a rule that only llama.cpp knows, so no layer may move.
        let places: BTreeSet<&Place> = known.keys().map(|(place, _)| place).collect();
        let stride = if places.len() < known.len() { count } else { period };
        let mut windows = header.setting("attention.sliding_window_pattern").into_iter().flat_map(Value::integers);
        let attends = |index: &usize| header.tensors[*index].role().starts_with("attn_output");
        let by_layer =
            header.setting("attention.sliding_window_pattern").is_some_and(|pattern| pattern.length.is_some());
        let memory = |indices: &Vec<usize>| (indices.iter().any(attends), by_layer && windows.next() == Some(1));
        let memories = tensors.iter().map(memory).collect();
        Self { tensors, kinds, memories, stride, period, first_sharing_cache, types }
    }

    pub fn tensors<'a>(&self, header: &'a Header, layer: usize) -> impl Iterator<Item = &'a Tensor> {
        self.tensors[layer].iter().map(|index| &header.tensors[*index])
    }

    /// The types that tensors like this one have in any layer.
    pub fn types_of(&self, tensor: &Tensor) -> &[TensorType] {
        &self.types[&part(tensor)]
    }

    /// The layers whose caches later layers read.
    fn lends_cache(&self, layer: usize) -> bool {
        self.first_sharing_cache < self.kinds.len() && (layer + 1..=layer + 2).contains(&self.first_sharing_cache)
    }

    /// As few layers as hold each kind of layer, and each type of each tensor.
    pub fn representatives(&self, header: &Header) -> Vec<usize> {
        let mut kinds = BTreeSet::new();
        let mut turns = BTreeMap::<Part, usize>::new();
        let mut take = |layer: usize, only_if_new: bool| {
            let lacks_type = |tensor| turns.get(&part(tensor)).copied().unwrap_or(0) < self.types_of(tensor).len();
            let new = !kinds.contains(&self.kinds[layer]) || self.tensors(header, layer).any(lacks_type);
            if new || !only_if_new {
                kinds.insert(self.kinds[layer]);
                self.tensors(header, layer).for_each(|tensor| *turns.entry(part(tensor)).or_default() += 1);
            }
            new
        };
        let all = 0..self.kinds.len();
        let mut needed: BTreeSet<usize> = all.clone().filter(|layer| self.lends_cache(*layer)).collect();
        needed.iter().for_each(|layer| _ = take(*layer, false));
        needed.extend(all.filter(|layer| !self.lends_cache(*layer) && take(*layer, true)));

        // Layers without tensors run those of others again, by a rule that only llama.cpp knows.
        needed.extend((0..self.kinds.len()).filter(|_| self.tensors.iter().any(Vec::is_empty)));

        let runs: BTreeSet<usize> = needed.iter().map(|layer| layer / self.stride).collect();
        let last = needed.last().copied().unwrap_or(0);
        (0..=last).filter(|layer| runs.contains(&(layer / self.stride))).collect()
    }

    /// Smaller selections that keep each layer on a position of its kind.
    pub fn fewer(&self, kept: &[usize]) -> Vec<Vec<usize>> {
        let mut selections: Vec<Vec<usize>> = (self.period..kept.len()).map(|length| kept[..length].to_vec()).collect();
        for run in kept.chunks(self.stride).filter(|run| run.len() < kept.len()) {
            selections.push(kept.iter().copied().filter(|layer| !run.contains(layer)).collect());
        }
        // Healthy builds abort on a hybrid or a window model that lacks one of its kinds of layer.
        let memories = |layers: &[usize]| BTreeSet::from_iter(layers.iter().map(|layer| self.memories[*layer]));
        let lenders = |layers: &[usize]| layers.iter().filter(|layer| self.lends_cache(**layer)).count();
        let all_memories = memories(kept);
        selections.retain(|layers| {
            let borrows = layers.last().is_some_and(|last| *last >= self.first_sharing_cache);
            layers.len() >= self.period && memories(layers) == all_memories && (!borrows || lenders(layers) == 2)
        });
        selections
    }

    pub fn rewrite_settings(&self, header: &mut Header, kept: &[usize]) {
        let selected = per_layer_settings(header).filter_map(|(key, value)| Some((key.clone(), value.select(kept)?)));
        let selected: Vec<_> = selected.collect();
        header.metadata.extend(selected);
        let below = |limit: usize| kept.iter().filter(|layer| **layer < limit).count();
        for (key, number) in [
            ("leading_dense_block_count", below(header.number("leading_dense_block_count") as usize)),
            ("attention.shared_kv_layers", kept.len() - below(self.first_sharing_cache)),
            ("nextn_predict_layers", 0),
            ("block_count", kept.len()),
        ] {
            if header.setting(key).is_some() {
                header.put_setting(key, Value::one(number as u32));
            }
        }
    }
}
