//! Learns from a build how to make a model of each of its architectures. docs/models.md describes the method.

mod depths;
mod draft;
mod fit;
mod keys;
mod lesson;
mod options;
mod probe;
mod shelf;

use std::collections::BTreeMap;
use std::sync::Arc;

use draft::Draft;
use lesson::Lesson;
use probe::{Miss, Probe};
use serde::{Deserialize, Serialize};
use shelf::Shelf;

use crate::error::Result;
use crate::model::{Blueprint, Family, Header, Recipe, WeightType};
use crate::target::Build;

/// How many nodes of each operation a family's default model has.
pub type Operations = BTreeMap<String, u32>;

/// Why an architecture has no family.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LeftOut {
    NotCausal,
    Failed(String),
}

impl std::fmt::Display for LeftOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            LeftOut::NotCausal => f.write_str("it is not causal"),
            LeftOut::Failed(cause) => f.write_str(cause),
        }
    }
}

/// What the user knows of the keys that we don't.
#[derive(Clone, Debug, Default, Hash)]
pub struct Hints {
    /// Each `TYPE:VALUE` by its key, with the architecture's prefix.
    pub given: BTreeMap<String, String>,
    /// The same from real models.
    pub examples: BTreeMap<String, String>,
}

impl Hints {
    pub fn add_examples(&mut self, header: &Header) {
        let own = header.metadata.iter().filter(|(key, _)| !key.starts_with("tokenizer."));
        self.examples.extend(own.filter_map(|(key, value)| Some((key.clone(), value.as_setting()?))));
    }
}

/// A build that is asked about its architectures, with what it has said before.
pub struct Teacher {
    pub build: Arc<Build>,
    variables: BTreeMap<String, String>,
    hints: Hints,
    shelf: Shelf,
}

impl Teacher {
    /// `variables` are those that the build needs to load.
    pub fn new(build: &Arc<Build>, variables: &BTreeMap<String, String>, hints: Hints) -> Teacher {
        let shelf = Shelf::open(&build.setup().cache, &(build.edition(), variables, &hints));
        Teacher { build: build.clone(), variables: variables.clone(), hints, shelf }
    }

    /// Those that it can teach.
    pub fn all_architectures(&self) -> Vec<String> {
        let capabilities = self.build.capabilities();
        capabilities
            .architectures
            .iter()
            .filter(|name| capabilities.teaches && Blueprint::is_name(name))
            .cloned()
            .collect()
    }

    /// Those of them that no hand-written family covers.
    pub fn architectures(&self) -> Vec<String> {
        let is_written = |name: &str| Family::all_written().any(|family| family.name() == name);
        self.all_architectures().into_iter().filter(|name| !is_written(name)).collect()
    }

    /// It must stay on its thread, as its worker ends with that.
    pub fn pupil(&self) -> Pupil<'_> {
        Pupil { teacher: self, probe: Probe::new(&self.build, &self.variables) }
    }
}

pub struct Pupil<'a> {
    teacher: &'a Teacher,
    probe: Probe,
}

impl Pupil<'_> {
    pub fn learn(&mut self, architecture: &str) -> Result<Result<Family, LeftOut>> {
        let Teacher { hints, shelf, .. } = self.teacher;
        let learned = shelf.get_or_make(architecture, || {
            let mut draft = Draft::new(architecture);
            let own = |all: &BTreeMap<String, String>| {
                let is_own = |key: &str| draft.short_key(key) != key || key.starts_with("xielu.");
                let own = all.iter().filter(|(key, _)| is_own(key));
                own.map(|(key, value)| (draft.short_key(key).to_owned(), value.clone())).collect()
            };
            (draft.given, draft.examples) = (own(&hints.given), own(&hints.examples));
            let mut lesson = Lesson::new(&mut self.probe, draft);
            match (lesson.learn(), lesson.draft.guessed_keys().join(", ")) {
                (Ok(blueprint), _) => Ok(Ok(Arc::new(blueprint))),
                (Err(Miss::NotCausal), _) => Ok(Err(LeftOut::NotCausal)),
                (Err(Miss::Failed(cause)), guessed) if guessed.is_empty() => Ok(Err(LeftOut::Failed(cause))),
                (Err(Miss::Failed(cause)), guessed) => Ok(Err(LeftOut::Failed(format!(
                    "{cause}. pplfuzz had to guess {guessed}; give values with --key or --keys-from"
                )))),
                (Err(Miss::Error(error)), _) => Err(error),
            }
        })?;
        Ok(learned.map(Family::learned))
    }

    /// The family at the depths of its real models, as far as the build can list their tensors.
    pub fn deeper(&mut self, family: &Family) -> Result<Vec<Family>> {
        let Some(blueprint) = family.blueprint() else { return Ok(Vec::new()) };
        let name = format!("{}-depths", family.name());
        let deep =
            self.teacher.shelf.get_or_make(&name, || match depths::deep_blueprints(&mut self.probe, blueprint) {
                Err(Miss::Error(error)) => Err(error),
                deep => Ok(deep.unwrap_or_default()),
            })?;
        Ok(deep.into_iter().map(|blueprint| Family::learned(Arc::new(blueprint))).collect())
    }

    /// Empty where the build can't run the family, or can't show its graph.
    pub fn operations(&mut self, family: &Family) -> Result<Operations> {
        let recipe: Recipe = family.recipe(WeightType::F32, 0);
        let name = format!("{}-{:016x}", family.name(), crate::case::fingerprint(&recipe));
        self.teacher.shelf.get_or_make(&name, || match self.probe.graph(recipe) {
            Ok(graph) => {
                let mut operations = Operations::new();
                let computing = graph.nodes.into_values().filter(|node| !node.is_view());
                computing.for_each(|node| *operations.entry(node.operation).or_default() += 1);
                Ok(operations)
            }
            Err(Miss::Error(error)) => Err(error),
            Err(_) => Ok(Operations::new()),
        })
    }
}
