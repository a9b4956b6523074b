//! Drawing, mutating and shrinking recipes.

use rand::Rng;
use rand::seq::IndexedRandom;

use super::dimension::Range;
use super::families::Family;
use super::{Dimension, PRE_TOKENIZERS, Recipe, Shape, WeightType, families};

/// Few seeds, so that the cache of models is hit.
const SEEDS: u64 = 4;
const ATTEMPTS: usize = 200;
/// Limits on parameters. Small models find the same faults sooner, but big heads and long blocks need room.
const SMALL: u64 = 250_000;
const MEDIUM: u64 = 900_000;
const LARGE: u64 = 3_000_000;

fn pick<T: Copy>(items: &[T], rng: &mut impl Rng) -> T {
    items[rng.random_range(0..items.len() as u32) as usize]
}

pub(super) fn draw_weights(rng: &mut impl Rng) -> WeightType {
    let share = |weights: &WeightType| match weights {
        WeightType::F32 => 35u32,
        WeightType::F16 | WeightType::Q4_0 => 12,
        WeightType::Q8_0 => 9,
        _ if weights.tensor_type().block > 32 => 2,
        _ => 4,
    };
    WeightType::ALL.choose_weighted(rng, share).copied().unwrap_or(WeightType::F32)
}

fn draw_pre_tokenizer(family: &Family, rng: &mut impl Rng) -> String {
    let any = pick(PRE_TOKENIZERS, rng);
    pick(&[PRE_TOKENIZERS[0], family.pre_tokenizer, any], rng).to_owned()
}

/// The lowest of `tries` draws. Rows mostly hold whole blocks, or few matrices would have the type that was asked for.
fn draw_value(range: Range, weights: WeightType, tries: u32, rng: &mut impl Rng) -> u32 {
    let whole_blocks = match range.dimension {
        Dimension::Width => true,
        Dimension::FeedForward => rng.random_ratio(4, 5),
        _ => false,
    };
    let block = if whole_blocks { weights.tensor_type().block as u32 } else { 1 };
    let values: Vec<u32> = range.drawn.iter().copied().filter(|value| value.is_multiple_of(block)).collect();
    // These cost next to nothing, so they have no reason to be small.
    let free = matches!(range.dimension, Dimension::Window | Dimension::ExpertsUsed | Dimension::ConvKernel);
    (0..if free { 1 } else { tries }).map(|_| pick(&values, rng)).min().unwrap_or(range.default)
}

impl Recipe {
    /// A random valid recipe, most often a small one. An unknown family is replaced by a random one.
    pub fn draw(family: &str, rng: &mut impl Rng) -> Self {
        let weights = draw_weights(rng);
        Self::draw_with(family, weights, rng)
    }

    /// As [`Recipe::draw`], with the type given.
    pub fn draw_with(family: &str, weights: WeightType, rng: &mut impl Rng) -> Self {
        let Ok(family) = Family::named(family) else { return Self::draw_with(pick(&families(), rng), weights, rng) };
        Self::draw_pinned(family.name, weights, &Shape::new(), rng).unwrap_or(Self::default_of(family, weights, 0))
    }

    /// With these dimensions given. `None` where the family can't have them, or not in this type.
    pub fn draw_pinned(family: &str, weights: WeightType, pinned: &Shape, rng: &mut impl Rng) -> Option<Self> {
        let family = Family::named(family).ok()?;
        let mut plain = Self::default_of(family, weights, rng.random_range(0..SEEDS));
        plain.pre_tokenizer = draw_pre_tokenizer(family, rng);
        plain.large_activations = rng.random_ratio(1, 20);
        let limit = match rng.random_range(0..20u32) {
            0 => LARGE,
            _ if weights.tensor_type().block > 32 => 2 * MEDIUM,
            1..5 => MEDIUM,
            _ => SMALL,
        };
        let attempts = (0..ATTEMPTS).map(|attempt| {
            // Each failure leans further towards small values, but for one dimension, so that each reaches its extremes.
            let tries = 1 + (attempt as u32).div_ceil(4).min(3);
            let bold = pick(&Vec::from_iter(family.ranges()), rng).dimension;
            let mut recipe = plain.clone();
            for range in family.ranges() {
                let tries = if range.dimension == bold { 1 } else { tries };
                recipe.shape.insert(range.dimension, draw_value(range, weights, tries, rng));
            }
            recipe.shape.extend(pinned);
            recipe = recipe.with_no_more_used_than_present();
            recipe.shape.extend(pinned);
            recipe
        });
        let mut large = Vec::new();
        for recipe in attempts {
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

    /// A valid recipe of the same family that differs in one thing.
    pub fn mutate(&self, rng: &mut impl Rng) -> Self {
        let Ok((family, header)) = self.declare() else { return Self::draw(&self.family, rng) };
        // Growth is rare, or a chain of mutations would drift to slow models.
        let limit = header.parameters().max(if rng.random_ratio(1, 8) { LARGE } else { SMALL });
        let ranges = Vec::from_iter(family.ranges());
        let mut attempts = (0..ATTEMPTS).map(|_| {
            let mut recipe = self.clone();
            match rng.random_range(0..32u32) {
                0..5 => recipe.weights = draw_weights(rng),
                5..8 => recipe.pre_tokenizer = draw_pre_tokenizer(family, rng),
                8..10 => recipe.seed = rng.random_range(0..SEEDS),
                10 => recipe.large_activations ^= true,
                _ => {
                    let range = pick(&ranges, rng);
                    recipe.shape.insert(range.dimension, draw_value(range, self.weights, 1, rng));
                }
            }
            recipe.with_no_more_used_than_present()
        });
        attempts.find(|recipe| recipe != self && recipe.fits(limit)).unwrap_or_else(|| self.clone())
    }

    /// As much of this recipe as another family can take: all of the shape that the two share, or else its heads.
    pub fn moved_to(&self, family: &str) -> Option<Self> {
        let default = Self::new(family, self.weights, self.seed).ok()?;
        let default =
            Self { pre_tokenizer: self.pre_tokenizer.clone(), large_activations: self.large_activations, ..default };
        let heads = [Dimension::KvHeads, Dimension::HeadsPerKvHead, Dimension::HeadSize];
        let mut moved = [Dimension::ALL, &heads, &[]].into_iter().map(|kept| {
            let mut recipe = default.clone();
            let is_shared =
                |(dimension, _): &(Dimension, u32)| kept.contains(dimension) && default.shape.contains_key(dimension);
            recipe.shape.extend(self.shape.clone().into_iter().filter(is_shared));
            recipe
        });
        moved.find(|recipe| recipe.validate().is_ok())
    }

    /// Valid recipes that are one step simpler, boldest first.
    pub fn simpler(&self) -> Vec<Self> {
        let Ok(family) = Family::named(&self.family) else { return Vec::new() };
        let with = |values: &mut dyn Iterator<Item = (Dimension, u32)>| {
            let mut recipe = self.clone();
            recipe.shape.extend(values);
            recipe.with_no_more_used_than_present()
        };
        let mut smaller = vec![with(&mut family.ranges().map(|range| (range.dimension, range.least)))];
        for range in family.ranges() {
            let (value, step) = (self.get(range.dimension), range.dimension.step());
            let lower = range.drawn.iter().copied().filter(|drawn| *drawn < value);
            let values = [Some(range.least), lower.clone().min(), Some(value / 2 / step * step), lower.max()];
            smaller.extend(values.into_iter().flatten().map(|value| with(&mut [(range.dimension, value)].into_iter())));
        }
        smaller.sort_by_cached_key(|recipe| (recipe.complexity(), recipe.clone()));
        smaller.dedup();

        // F32 goes first: it has the least noise, and frees the shape from whole blocks.
        let plainer = [
            self.with_weights(WeightType::F32),
            Self { large_activations: false, ..self.clone() },
            Self { pre_tokenizer: PRE_TOKENIZERS[0].to_owned(), ..self.clone() },
        ];
        let commoner = [WeightType::F16, WeightType::Q8_0, WeightType::Q4_0].map(|weights| self.with_weights(weights));
        let complexity = self.complexity();
        let candidates = plainer.into_iter().chain(smaller).chain(commoner);
        candidates.filter(|recipe| recipe.complexity() < complexity && recipe.validate().is_ok()).collect()
    }

    /// Mostly the number of parameters. An invalid recipe has the highest.
    pub fn complexity(&self) -> u64 {
        let Ok((_, header)) = self.declare() else { return u64::MAX };
        let oddities = u64::from(self.large_activations) + u64::from(self.pre_tokenizer != PRE_TOKENIZERS[0]);
        header.parameters() + self.shape.values().copied().map(u64::from).sum::<u64>() + self.weights as u64 + oddities
    }

    fn fits(&self, parameters: u64) -> bool {
        self.declare().is_ok_and(|(_, header)| header.parameters() <= parameters) && self.validate().is_ok()
    }

    fn with_no_more_used_than_present(mut self) -> Self {
        let present = self.get(Dimension::Experts).max(1);
        self.shape.entry(Dimension::ExpertsUsed).and_modify(|used| *used = present.min(*used));
        self
    }
}
