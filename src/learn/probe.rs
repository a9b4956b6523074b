//! The questions that a build is asked about an architecture. They go to a worker, as a wrong guess can abort.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::draft::Draft;
use crate::case::{Knob, Knobs, Model, Run, Side, Text};
use crate::error::Error;
use crate::model::{Blueprint, Dimension, Family, Header, NOT_CAUSAL, Recipe, Shape, Value, WeightType};
use crate::result::{FailureKind, Graph, KeptRows, Stop};
use crate::target::{Build, Engine, RunOptions, WantedTensors};

/// Two chunks of a token a letter, which differ only before their scored halves.
const TEXT: &str = "ABCDEFMNOPQRUVWXYZMNOPQR";
const CHUNK: u32 = 12;
/// A device adds nothing to an answer, and takes a second to open after each abort.
const HIDDEN_DEVICES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"];
/// More than any architecture has keys.
const MOST_COMPLAINTS: usize = 200;

/// Why a question got no answer.
pub enum Miss {
    /// The build refused or failed, in these words.
    Failed(String),
    NotCausal,
    Error(Error),
}

pub type Answer<T> = Result<T, Miss>;

impl From<Stop> for Miss {
    fn from(stop: Stop) -> Miss {
        match stop {
            Stop::Error(error) => Miss::Error(error),
            Stop::Failed(it) if it.kind == FailureKind::Unsupported && it.message.contains(NOT_CAUSAL) => {
                Miss::NotCausal
            }
            Stop::Failed(failure) => {
                let reason = failure.reason().unwrap_or(&failure.message);
                Miss::Failed(
                    reason.rsplit("error loading model: ").next().unwrap_or(reason).replace("error loading model ", ""),
                )
            }
        }
    }
}

/// `None` where the build failed.
pub fn unless_failed<T>(answer: Answer<T>) -> Answer<Option<T>> {
    match answer {
        Err(Miss::Failed(_)) => Ok(None),
        other => other.map(Some),
    }
}

/// The signs that a model computes something of interest.
#[derive(PartialEq)]
pub struct Liveliness {
    /// Of its logits.
    pub deviation: f64,
    /// How far earlier tokens move them, as a share of that.
    pub memory: f64,
}

pub struct Probe {
    engine: Box<dyn Engine>,
    side: Side,
}

impl Probe {
    pub fn new(build: &Build, variables: &BTreeMap<String, String>) -> Probe {
        // The second pass has one token, which some graphs treat apart.
        let sizes = [(Knob::Chunk, CHUNK), (Knob::Batch, CHUNK), (Knob::Ubatch, CHUNK - 1), (Knob::Threads, 1)];
        let knobs = sizes.into_iter().fold(Knobs::default(), |knobs, (knob, size)| knobs.with(knob, size));
        let knobs = knobs.with(Knob::FlashAttention, "off").with(Knob::Devices, "none");
        let mut variables = variables.clone();
        variables.extend(HIDDEN_DEVICES.map(|name| (name.to_owned(), String::new())));
        Probe { engine: build.engine(), side: Side { knobs, variables, ..Side::default() } }
    }

    /// `untried` keys get a value that the loader complains of if it reads them.
    pub fn tensors(&mut self, blueprint: &Blueprint, shape: &Shape, untried: Vec<String>) -> Answer<WantedTensors> {
        Ok(self.engine.wanted_tensors(&self.side, &metadata(blueprint, shape, untried)?)?)
    }

    pub fn size_name(&mut self, blueprint: &Blueprint, shape: &Shape) -> Answer<String> {
        Ok(self.engine.size_name(&self.side, &metadata(blueprint, shape, Vec::new())?)?)
    }

    /// Gives the draft each key that the loader asks for on the way.
    pub fn tensors_of_draft(&mut self, draft: &mut Draft, shape: &Shape) -> Answer<WantedTensors> {
        for _ in 0..MOST_COMPLAINTS {
            match self.tensors(&draft.blueprint(shape), shape, draft.untried_keys()) {
                Err(Miss::Failed(complaint)) if draft.heed(&complaint) => {}
                answer => return answer,
            }
        }
        Err(Miss::Failed("the loader asks for ever more keys".into()))
    }

    fn run_of(&self, recipe: Recipe) -> Answer<Run> {
        recipe.validate().map_err(|error| Miss::Failed(error.to_string()))?;
        Ok(Run::new(Model::Generated(recipe), self.side.clone(), Text::from(TEXT)))
    }

    pub fn run(&mut self, recipe: Recipe) -> Answer<Liveliness> {
        let scores = self.engine.run(&self.run_of(recipe)?, &RunOptions::fresh(KeptRows::Spread))?;
        let mut rows = vec![vec![0.0; scores.vocabulary]; scores.rows.len()];
        for (row, logits) in rows.iter_mut().enumerate() {
            scores.logits.read(row, 0, logits).map_err(Miss::Error)?;
            let mean = logits.iter().sum::<f32>() / logits.len() as f32;
            logits.iter_mut().for_each(|logit| *logit -= mean);
        }
        let (first, second) = rows.split_at(rows.len() / 2);
        let (first, second) = (first.concat(), second.concat());
        let size = |values: &mut dyn Iterator<Item = f32>| {
            (values.map(|it| f64::from(it).powi(2)).sum::<f64>() / first.len() as f64).sqrt()
        };
        let deviation = size(&mut first.iter().copied());
        let memory = size(&mut first.iter().zip(&second).map(|(one, other)| one - other)) / deviation;
        match memory.is_finite() {
            true => Ok(Liveliness { deviation, memory }),
            false => Err(Miss::Failed("its logits are not finite, or all alike".into())),
        }
    }

    pub fn run_with_flash(&mut self, recipe: Recipe) -> Answer<()> {
        let mut run = self.run_of(recipe)?;
        run.side.knobs.set(Knob::FlashAttention, "on");
        Ok(self.engine.run(&run, &RunOptions::fresh(KeptRows::Nothing)).map(drop)?)
    }

    pub fn graph(&mut self, recipe: Recipe) -> Answer<Graph> {
        let traced = self.engine.trace(&self.run_of(recipe)?, &RunOptions::fresh(KeptRows::Nothing), 0)?;
        Ok(traced.map(|(_, graph)| graph).unwrap_or_default())
    }
}

fn metadata(blueprint: &Blueprint, shape: &Shape, untried: Vec<String>) -> Answer<Header> {
    let mut metadata = blueprint.metadata(shape).map_err(Miss::Failed)?;
    metadata.metadata.extend(untried.into_iter().map(|key| (key, Value::unreadable())));
    Ok(metadata.with_tokenizer(shape[&Dimension::Vocabulary]))
}

/// In F32, at the blueprint's own shape.
pub fn recipe_of(blueprint: &Blueprint) -> Recipe {
    Family::learned(Arc::new(blueprint.clone())).recipe(WeightType::F32, 0)
}
