//! From a case's model to a file and its facts.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::case::Model;
use crate::error::Result;
use crate::model::{ModelCache, ModelFacts};

const MAX_KNOWN_MODELS: usize = 256;

pub struct Models {
    generated: ModelCache,
    facts: Mutex<HashMap<Model, ModelFacts>>,
}

impl Models {
    pub fn new(cache_folder: &Path) -> Models {
        Models { generated: ModelCache::new(cache_folder.join("models")), facts: Mutex::default() }
    }

    /// Generates the file where that is needed.
    pub fn path(&self, model: &Model) -> Result<PathBuf> {
        match model {
            Model::Generated(recipe) => Ok(self.generated.path(recipe)?),
            Model::File(path) | Model::Twin(path) => Ok(path.clone()),
        }
    }

    pub fn facts(&self, model: &Model) -> Result<ModelFacts> {
        let mut known = self.facts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(facts) = known.get(model) {
            return Ok(facts.clone());
        }
        let facts = match model {
            Model::Generated(recipe) => recipe.facts(),
            Model::File(path) | Model::Twin(path) => ModelFacts::read(path)?,
        };
        if known.len() >= MAX_KNOWN_MODELS {
            known.clear();
        }
        known.insert(model.clone(), facts.clone());
        Ok(facts)
    }
}
