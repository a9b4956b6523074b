//! The recipes that a shrinker tries in place of one.

use super::{Dimension, Family, PRE_TOKENIZERS, Recipe, WeightType};

impl Recipe {
    /// As much of this recipe as another family can take: all of the shape that the two share, or else its heads.
    pub fn moved_to(&self, family: &Family) -> Option<Self> {
        let default = Self {
            pre_tokenizer: self.pre_tokenizer.clone(),
            large_activations: self.large_activations,
            mix: self.mix,
            options: family.options().into_iter().filter(|option| self.has(option)).map(String::from).collect(),
            ..family.recipe(self.weights, self.seed)
        };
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

    pub fn without(&self, option: &str) -> Self {
        Self { options: self.options.iter().filter(|other| *other != option).cloned().collect(), ..self.clone() }
    }

    /// Valid recipes that are one step simpler, boldest first.
    pub fn simpler(&self) -> Vec<Self> {
        let Ok(ranges) = self.family().map(|family| family.ranges()) else { return Vec::new() };
        let with = |values: &mut dyn Iterator<Item = (Dimension, u32)>| {
            let mut recipe = self.clone();
            recipe.shape.extend(values);
            recipe.with_no_more_used_than_present()
        };
        let mut smaller = vec![with(&mut ranges.iter().map(|range| (range.dimension, range.least)))];
        for range in ranges {
            let (value, step) = (self.get(range.dimension), range.dimension.step());
            let lower = range.drawn.iter().copied().filter(|drawn| *drawn < value);
            // Nothing tells whether a learned architecture can have a size that isn't drawn.
            let half = Some(value / 2 / step * step).filter(|half| self.blueprint.is_none() || half.is_multiple_of(32));
            let values = [Some(range.least), lower.clone().min(), half, lower.max()];
            smaller.extend(values.into_iter().flatten().map(|value| with(&mut [(range.dimension, value)].into_iter())));
        }
        smaller.sort_by_cached_key(|recipe| (recipe.complexity(), recipe.clone()));
        smaller.dedup();

        // F32 goes first: it has the least noise, and frees the shape from whole blocks.
        let plainer = [
            self.with_weights(WeightType::F32),
            Self { large_activations: false, ..self.clone() },
            Self { pre_tokenizer: PRE_TOKENIZERS[0].to_owned(), ..self.clone() },
            self.with_weights(self.weights),
            self.with_weights(self.mix.unwrap_or(self.weights)),
        ];
        let plainer = plainer.into_iter().chain(self.options.iter().map(|option| self.without(option)));
        let commoner = [WeightType::F16, WeightType::Q8_0, WeightType::Q4_0].map(|weights| self.with_weights(weights));
        let complexity = self.complexity();
        let candidates = plainer.chain(smaller).chain(commoner);
        let mut simpler = Vec::from_iter(candidates.filter(|it| it.complexity() < complexity && it.validate().is_ok()));
        simpler.dedup();
        simpler
    }

    /// Mostly the number of parameters. An invalid recipe has the highest.
    pub fn complexity(&self) -> u64 {
        // An option that leaves tensors out is still one more thing that the fault needs.
        let Ok((_, header)) = Self { options: Default::default(), ..self.clone() }.declare() else { return u64::MAX };
        let oddities = u64::from(self.large_activations) + u64::from(self.pre_tokenizer != PRE_TOKENIZERS[0]);
        let types = self.weights as u64 + self.mix.map_or(0, |_| WeightType::ALL.len() as u64);
        let shape = self.shape.values().copied().map(u64::from).sum::<u64>();
        header.parameters().saturating_add(shape + types + oddities + self.options.len() as u64)
    }
}
