//! Drawing and mutating recipes.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::dimension::Range;
use super::weights::{DOWN_OUTLIERS, NORM_OUTLIERS, WEIGHT_OPTIONS, WHOLE_RANGE};
use super::{Dimension, Family, ModelFacts, PRE_TOKENIZERS, Recipe, Shape, WeightType};

/// Few seeds, so that the cache of models is hit.
const SEEDS: u64 = 4;
const ATTEMPTS: usize = 200;
/// Limits on parameters. Small models find the same faults sooner, but big heads and long blocks need room.
const SMALL: u64 = 250_000;
const MEDIUM: u64 = 900_000;
const LARGE: u64 = 3_000_000;
/// Some leave a partial tile, or hold an odd number of blocks.
const REAL_WIDTHS: [u32; 12] = [1024, 1120, 1280, 1536, 1792, 2048, 2304, 2880, 3072, 4096, 5120, 8192];
/// The most that a model of real proportions takes.
const REAL_BYTES: u64 = 96 << 20;

fn pick<T: Copy>(items: &[T], rng: &mut impl Rng) -> T {
    items[rng.random_range(0..items.len() as u32) as usize]
}

pub(super) fn draw_weights(types: &[WeightType], rng: &mut impl Rng) -> WeightType {
    let share = |weights: &WeightType| match weights {
        WeightType::F32 => 80u32,
        WeightType::F16 | WeightType::Q4_0 => 24,
        WeightType::Q8_0 => 18,
        _ if *weights > WeightType::Q5_1 => 1,
        _ if weights.tensor_type().block > 32 => 4,
        _ => 8,
    };
    types.choose_weighted(rng, share).copied().unwrap_or(WeightType::F32)
}

/// A finer type, as quantizers choose one.
fn draw_mix(weights: WeightType, rng: &mut impl Rng) -> Option<WeightType> {
    let bits = weights.tensor_type().bits;
    let mix = pick(&[WeightType::Q6_K, WeightType::Q6_K, WeightType::Q5_K, WeightType::Q4_K, WeightType::Q8_0], rng);
    (mix.tensor_type().bits > bits && rng.random_ratio(1, 6)).then_some(mix)
}

fn draw_pre_tokenizer(family: &Family, rng: &mut impl Rng) -> String {
    let any = pick(PRE_TOKENIZERS, rng);
    pick(&[PRE_TOKENIZERS[0], family.pre_tokenizer(), any], rng).to_owned()
}

/// The lowest of `tries` draws. Rows mostly hold whole blocks, or few matrices would have the type that was asked for.
fn draw_value(dimension: Dimension, values: &[u32], weights: WeightType, tries: u32, rng: &mut impl Rng) -> u32 {
    let whole_blocks = match dimension {
        Dimension::Width => true,
        Dimension::FeedForward => rng.random_ratio(4, 5),
        _ => false,
    };
    let block = if whole_blocks { weights.tensor_type().block as u32 } else { 1 };
    let whole: Vec<u32> = values.iter().copied().filter(|value| value.is_multiple_of(block)).collect();
    // These cost next to nothing, so they have no reason to be small.
    use Dimension::{ConvKernel, ExpertsUsed, SparseCells, Window};
    let tries = if matches!(dimension, Window | ExpertsUsed | ConvKernel | SparseCells) { 1 } else { tries };
    (0..tries).filter_map(|_| whole.choose(rng).copied()).min().unwrap_or(values[0])
}

/// One layer may be a dense one that comes before the experts.
fn few_layers(range: &Range) -> &'static [u32] {
    &range.drawn[..range.drawn.len().min(2)]
}

fn values_for_length(range: &Range, rng: &mut impl Rng) -> &'static [u32] {
    match range.dimension {
        Dimension::Layers => few_layers(range),
        // A tiny window's cache has the fewest cells that llama.cpp allows, however long the text is.
        Dimension::Window if rng.random_bool(0.5) => &[128, 256, 512],
        _ => range.drawn,
    }
}

fn shallow_values(range: &Range, rng: &mut impl Rng) -> &'static [u32] {
    match range.dimension {
        Dimension::Layers => few_layers(range),
        // The draws lean towards the least, so that is chosen here.
        Dimension::Width => &range.drawn[rng.random_range(0..range.drawn.len() as u32) as usize..],
        _ => range.drawn,
    }
}

/// Devices leave attention to the CPU for heads that are smaller than any real model's, so those are rare.
fn device_heads(range: &Range, rng: &mut impl Rng) -> Option<&'static [u32]> {
    let is_head = matches!(range.dimension, Dimension::HeadSize | Dimension::WindowHeadSize);
    let least = pick(&[0, 64, 64, 64, 64, 128, 128, 128], rng);
    Some(&range.drawn[range.drawn.partition_point(|size| *size < least)..]).filter(|sizes| is_head && !sizes.is_empty())
}

fn narrow_device_values(range: &Range, rng: &mut impl Rng) -> &'static [u32] {
    device_heads(range, rng).unwrap_or_else(|| values_for_length(range, rng))
}

fn wide_device_values(range: &Range, rng: &mut impl Rng) -> &'static [u32] {
    device_heads(range, rng).unwrap_or_else(|| shallow_values(range, rng))
}

/// What real models have, where that is more than the small ones do.
fn real_values(range: &Range, rng: &mut impl Rng) -> &'static [u32] {
    use Dimension::*;
    match range.dimension {
        Width => &REAL_WIDTHS[rng.random_range(0..12u32).min(rng.random_range(0..16)) as usize..],
        // Each of many experts is narrow.
        FeedForward => &[96, 256, 288, 768, 1024, 1056, 1280, 1408, 1792, 2048, 2880, 4096, 4864, 8192],
        Experts if rng.random_bool(0.5) => &[128, 160, 256, 384, 512],
        Experts => &range.drawn[..range.drawn.len().min(3)],
        KvHeads => &[1, 2, 4, 8, 16, 32],
        HeadSize => &[64, 128, 256],
        SsmHeadsPerGroup | WkvHeads => &[4, 8, 12, 16, 24, 32, 40, 64],
        SsmHeadSize => &[64, 128],
        SsmState => &[128],
        _ => shallow_values(range, rng),
    }
}

fn small_limit(weights: WeightType, rng: &mut impl Rng) -> u64 {
    match rng.random_range(0..20u32) {
        0 => LARGE,
        _ if weights.tensor_type().block > 32 => 2 * MEDIUM,
        1..5 => MEDIUM,
        _ => SMALL,
    }
}

fn first_within(limit: u64, recipes: impl Iterator<Item = Recipe>) -> Option<Recipe> {
    let mut large = Vec::new();
    for recipe in recipes {
        match recipe.declare().map(|(_, header)| header.parameters()) {
            Ok(parameters) if parameters > limit => large.push((parameters, recipe)),
            Ok(_) if recipe.validate().is_ok() => return Some(recipe),
            _ => {}
        }
    }
    // Pins can put every recipe over the limit.
    large.sort();
    large.into_iter().map(|(_, recipe)| recipe).find(|recipe| recipe.validate().is_ok())
}

impl Family {
    /// A random valid recipe, most often a small one.
    pub fn draw(&self, rng: &mut impl Rng) -> Recipe {
        let weights = draw_weights(WeightType::ALL, rng);
        self.draw_with(weights, rng)
    }

    /// As [`Family::draw`], with the type given.
    pub fn draw_with(&self, weights: WeightType, rng: &mut impl Rng) -> Recipe {
        self.draw_small(weights, &Shape::new(), rng).unwrap_or(self.recipe(weights, 0))
    }

    /// With these dimensions given. `None` where the family can't have them, or not in this type.
    pub fn draw_small(&self, weights: WeightType, pinned: &Shape, rng: &mut impl Rng) -> Option<Recipe> {
        let plain = self.draw_all_but_shape(weights, rng);
        first_within(small_limit(weights, rng), self.shapes(plain, pinned, |range, _| range.drawn, rng))
    }

    /// For hundreds of tokens or more, which only a small model can afford.
    pub fn draw_for_length(&self, weights: WeightType, pinned: &Shape, rng: &mut impl Rng) -> Option<Recipe> {
        let plain = self.draw_all_but_shape(weights, rng);
        first_within(small_limit(weights, rng), self.shapes(plain, pinned, values_for_length, rng))
    }

    /// For a few tokens, where a model's width costs next to nothing and its layers do.
    pub fn draw_shallow(&self, weights: WeightType, pinned: &Shape, rng: &mut impl Rng) -> Option<Recipe> {
        let plain = self.draw_all_but_shape(weights, rng);
        first_within(LARGE, self.shapes(plain, pinned, shallow_values, rng))
    }

    /// One that is as wide as real models, and uses at most so many parameters for each token.
    pub fn draw_real(&self, weights: WeightType, pinned: &Shape, most: u64, rng: &mut impl Rng) -> Option<Recipe> {
        let plain = self.draw_all_but_shape(weights, rng);
        let is_real =
            |recipe: &Recipe| self.width(&recipe.shape) >= REAL_WIDTHS[0] || pinned.contains_key(&Dimension::Width);
        let fits = |facts: ModelFacts| (1..=most).contains(&facts.active_parameters) && facts.bytes <= REAL_BYTES;
        self.shapes(plain, pinned, real_values, rng).find(|recipe| is_real(recipe) && fits(recipe.facts()))
    }

    /// For cases of every length on a device, where width costs little up to so many parameters for each token.
    pub fn draw_for_device(
        &self,
        weights: WeightType,
        pinned: &Shape,
        most: u64,
        rng: &mut impl Rng,
    ) -> Option<Recipe> {
        let size = if most > LARGE { rng.random_range(0..3u32) } else { 0 };
        let real = (size == 2).then(|| self.draw_real(weights, pinned, most, rng)).flatten();
        real.or_else(|| {
            let plain = self.draw_all_but_shape(weights, rng);
            match size {
                0 => first_within(2 * MEDIUM, self.shapes(plain, pinned, narrow_device_values, rng)),
                _ => first_within(LARGE, self.shapes(plain, pinned, wide_device_values, rng)),
            }
        })
    }

    fn draw_all_but_shape(&self, weights: WeightType, rng: &mut impl Rng) -> Recipe {
        let mut recipe = self.recipe(weights, rng.random_range(0..SEEDS));
        recipe.pre_tokenizer = draw_pre_tokenizer(self, rng);
        recipe.mix = draw_mix(weights, rng);
        let is_quantized = weights.tensor_type().block > 1;
        let percent = |option: &str| match option {
            WHOLE_RANGE => 25 * u32::from(is_quantized),
            // Quantized kernels round and sum their activations, so outliers matter most there.
            _ if WEIGHT_OPTIONS.contains(&option) && is_quantized => 20,
            _ if WEIGHT_OPTIONS.contains(&option) => 4,
            _ => 25,
        };
        let drawn = self.options().into_iter().filter(|option| rng.random_ratio(percent(option), 100));
        recipe.options = drawn.map(String::from).collect();
        if recipe.has(DOWN_OUTLIERS) {
            recipe.options.remove(NORM_OUTLIERS);
        }
        recipe.large_activations = rng.random_ratio(1, 20) && self.blueprint().is_none() && !recipe.has(DOWN_OUTLIERS);
        recipe
    }

    /// Each leans further towards small values, but for one dimension, so that each reaches its extremes.
    fn shapes<R: Rng>(
        &self,
        plain: Recipe,
        pinned: &Shape,
        values: fn(&Range, &mut R) -> &'static [u32],
        rng: &mut R,
    ) -> impl Iterator<Item = Recipe> {
        let ranges = self.ranges();
        // Chosen once, or the kind that is cheaper would nearly always win.
        let values = Vec::from_iter(ranges.iter().map(|range| values(range, rng)));
        (0..ATTEMPTS as u32).map(move |attempt| {
            let (bold, mut recipe) = (pick(&ranges, rng).dimension, plain.clone());
            for (Range { dimension, .. }, values) in ranges.iter().zip(&values) {
                let tries = if *dimension == bold { 1 } else { 1 + attempt.div_ceil(4).min(3) };
                recipe.shape.insert(*dimension, draw_value(*dimension, values, plain.weights, tries, rng));
            }
            recipe.shape.extend(pinned);
            recipe = recipe.with_no_more_used_than_present();
            recipe.shape.extend(pinned);
            recipe
        })
    }
}

impl Recipe {
    /// A valid recipe of the same family that differs in one thing.
    pub fn mutate(&self, rng: &mut impl Rng) -> Self {
        let Ok((family, header)) = self.declare() else { return self.clone() };
        // Growth is rare, or a chain of mutations would drift to slow models.
        let limit = header.parameters().max(if rng.random_ratio(1, 8) { LARGE } else { SMALL });
        let ranges = family.ranges();
        let mut attempts = (0..ATTEMPTS).map(|_| {
            let mut recipe = self.clone();
            match rng.random_range(0..36u32) {
                0..5 => recipe = recipe.with_weights(draw_weights(WeightType::ALL, rng)),
                5..8 => recipe.pre_tokenizer = draw_pre_tokenizer(&family, rng),
                8..10 => recipe.seed = rng.random_range(0..SEEDS),
                10 => recipe.large_activations ^= true,
                11..15 => recipe.options = &self.options ^ &[pick(&family.options(), rng).to_owned()].into(),
                _ => {
                    let Range { dimension, drawn, .. } = pick(&ranges, rng);
                    recipe.shape.insert(dimension, draw_value(dimension, drawn, self.weights, 1, rng));
                }
            }
            recipe.with_no_more_used_than_present()
        });
        attempts.find(|recipe| recipe != self && recipe.fits(limit)).unwrap_or_else(|| self.clone())
    }

    fn fits(&self, parameters: u64) -> bool {
        self.declare().is_ok_and(|(_, header)| header.parameters() <= parameters) && self.validate().is_ok()
    }

    pub(super) fn with_no_more_used_than_present(mut self) -> Self {
        let present = self.get(Dimension::Experts).max(1);
        self.shape.entry(Dimension::ExpertsUsed).and_modify(|used| *used = present.min(*used));
        self
    }
}
