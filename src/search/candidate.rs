//! A case that still needs its texts.

use crate::case::{Case, Expect, Knob, Knobs, Model, Relation, Run, Text};
use crate::generate::{Length, Space, Stretch};
use crate::model::{ModelFacts, Recipe};

const SWEPT_TOKENS: u32 = 12;

pub struct Candidate {
    pub case: Case,
    pub facts: ModelFacts,
    pub length: Length,
    /// The text of the case that it was mutated from.
    pub inherited: Option<Text>,
    pub stretch: Option<Stretch>,
}

impl Candidate {
    pub fn new(case: Case, facts: &ModelFacts, length: Length) -> Candidate {
        Candidate { case, facts: facts.clone(), length, inherited: None, stretch: None }
    }

    /// The plainest of cases between side A and the base. Its second pass has one token, which some graphs treat apart.
    pub fn against_base(space: &Space, recipe: Recipe) -> Candidate {
        let chunk = SWEPT_TOKENS.min(space.max_tokens);
        let sizes = [(Knob::Chunk, chunk), (Knob::Batch, chunk), (Knob::Ubatch, chunk - 1), (Knob::Chunks, 1)];
        let knobs = sizes.into_iter().fold(Knobs::default(), |knobs, (knob, size)| knobs.with(knob, size));
        let knobs = knobs.with(Knob::Threads, 1).with(Knob::FlashAttention, "off");
        let facts = recipe.facts();
        let run = Run::new(Model::Generated(recipe), space.side(0, &knobs), Text::default());
        let case = Case { relation: Relation::Given, expect: Expect::Close, ..Case::repeating(&run) };
        Candidate::new(case, &facts, Length::of_chunk(run.batching().chunk))
    }

    /// Another case on the same model, which the same share of the time pays for.
    pub fn with_case(&self, case: Case) -> Candidate {
        Candidate { stretch: self.stretch, ..Candidate::new(case, &self.facts, self.length) }
    }
}

pub fn twice(recipe: Recipe) -> [Model; 2] {
    [recipe.clone(), recipe].map(Model::Generated)
}
