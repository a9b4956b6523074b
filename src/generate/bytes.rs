//! A valid case from any bytes, for properties and coverage-guided fuzzing of the mutator and the shrinker.

#![cfg(any(test, feature = "fuzzing"))]

use arbitrary::Unstructured;
use rand::{Rng, RngCore, SeedableRng};

use super::{Constraints, Length, Random, SEEDS, Space, Testbed, Texts};
use crate::case::{Case, Knob, Model};
use crate::model::Family;

/// The bytes steer the first choices, and a generator makes the rest.
struct Steered<'a, 'b>(&'a mut Unstructured<'b>, Random);

impl RngCore for Steered<'_, '_> {
    fn next_u32(&mut self) -> u32 {
        self.1.next_u32() ^ (u32::from(self.0.arbitrary::<u8>().unwrap_or(0)) << 24)
    }

    fn next_u64(&mut self) -> u64 {
        u64::from(self.next_u32()) << 32 | u64::from(self.1.next_u32())
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        self.1.fill_bytes(bytes);
    }
}

impl Testbed {
    /// A build that has every knob, and two devices.
    pub fn everything() -> Testbed {
        let gpus = vec!["GPU0".into(), "GPU1".into()];
        Testbed {
            knobs: Knob::ALL.iter().copied().collect(),
            gpus,
            cpu_variants: vec!["x64".into(), "haswell".into()],
            max_sequences: 256,
            routes: true,
            tracing: true,
            server: true,
            backends: crate::case::rules::Backends { gpu: true, blas: false, own_kernels: false },
            compiles_shaders: false,
            two_builds: false,
            cores: 2,
            jobs: 1,
        }
    }
}

pub fn arbitrary_case(bytes: &mut Unstructured) -> Case {
    let random = &mut Steered(bytes, Random::seed_from_u64(0));
    let space = Space::new(Default::default(), None, &Testbed::everything(), 8192, None);
    let texts = Texts::new(SEEDS.iter().map(|seed| (*seed).into()).collect());
    let families = Vec::from_iter(Family::all_written());
    loop {
        let recipe = families[random.random_range(0..families.len())].draw(random);
        let facts = recipe.facts();
        let models = [0, 1].map(|_| Model::Generated(recipe.clone()));
        let relation = space.relations[random.random_range(0..space.relations.len())];
        let wanted = Constraints {
            models: &models,
            facts: &facts,
            relation,
            length: Length::ALL[random.random_range(0..4)],
            loaded: None,
            stretch: None,
        };
        let Some(first) = super::draw(&space, wanted, random) else { continue };
        let second = super::vary(&space, wanted, &first, random).filter(|_| random.random_bool(0.5));
        let mut case = second.unwrap_or(first);
        let text = texts.compose(case.a.batching().tokens() as usize + 8, &[], random);
        let ends: Vec<usize> = (1..=text.len()).collect();
        super::add_texts(&mut case, &text, &ends, random);
        return case;
    }
}
