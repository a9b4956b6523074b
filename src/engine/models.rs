//! From a case's model to a file and its facts.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::case::Model;
use crate::error::Result;
use crate::model::{ModelCache, ModelFacts};

pub struct Models {
    generated: ModelCache,
    facts: Mutex<HashMap<PathBuf, ModelFacts>>,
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
        let path = match model {
            Model::Generated(recipe) => return Ok(recipe.facts()),
            Model::File(path) | Model::Twin(path) => path,
        };
        let mut known = self.facts.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains_key(path) {
            known.insert(path.clone(), ModelFacts::read(path)?);
        }
        Ok(known[path].clone())
    }
}
