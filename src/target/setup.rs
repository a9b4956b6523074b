//! What all the builds of one command share: the cache, the models in it, and the clock.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use lru::LruCache;
use serde::{Deserialize, Serialize};

use crate::case::Model;
use crate::error::{IoContext, Result};
use crate::model::{ByteOrder, ModelCache, ModelError, ModelFacts, TensorType};
use crate::result::{Stage, Stop};
use crate::sys::{Clock, host};

const KNOWN_MODELS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum EngineChoice {
    /// The library engine where the build allows it, and otherwise the tool engine
    #[default]
    Auto,
    /// Load the build's libllama, and see exact logits
    Library,
    /// Run the build's llama-perplexity, and read its output
    Tool,
    /// Send histories of requests to the build's llama-server, and run nothing else
    Server,
}

pub struct Setup {
    pub cache: PathBuf,
    pub models: Models,
    pub engine: EngineChoice,
    /// Show llama.cpp's whole log.
    pub verbose: bool,
    pub clock: Clock,
}

impl Setup {
    pub fn new(engine: EngineChoice, verbose: bool) -> Result<Arc<Setup>> {
        let cache = host::cache_folder();
        std::fs::create_dir_all(&cache).cannot("make the cache folder", &cache)?;
        Ok(Arc::new(Setup { models: Models::new(&cache), cache, engine, verbose, clock: Clock::default() }))
    }

    /// With a cache of its own, and a clock that only fake targets move.
    #[cfg(test)]
    pub fn for_test(cache: &Path) -> Arc<Setup> {
        let (models, engine) = (Models::new(cache), EngineChoice::Auto);
        Arc::new(Setup { models, cache: cache.to_owned(), engine, verbose: false, clock: Clock::manual() })
    }
}

/// Whether our models of this type can be run here.
pub(super) fn is_native(stored_as: TensorType) -> bool {
    ByteOrder::NATIVE == ByteOrder::Little || stored_as.has_both_byte_orders()
}

/// From a case's model to a file and its facts.
pub struct Models {
    generated: ModelCache,
    facts: Mutex<LruCache<Model, ModelFacts>>,
}

impl Models {
    fn new(cache_folder: &Path) -> Models {
        Models { generated: ModelCache::new(cache_folder.join("models")), facts: LruCache::new(KNOWN_MODELS).into() }
    }

    /// Generates the file where that is needed.
    pub fn path(&self, model: &Model) -> Result<PathBuf> {
        match model {
            Model::Generated(recipe) => Ok(self.generated.path(recipe)?),
            Model::File(path) | Model::Twin(path) => Ok(path.clone()),
        }
    }

    pub fn path_in(&self, model: &Model, order: ByteOrder) -> Result<PathBuf, ModelError> {
        match model {
            Model::Generated(recipe) => self.generated.path_in(recipe, order),
            Model::File(path) | Model::Twin(path) => self.generated.copy_in(path, order),
        }
    }

    /// In this machine's byte order, which is the only one that llama.cpp reads.
    pub fn native_path(&self, model: &Model) -> Result<PathBuf, Stop> {
        self.path_in(model, ByteOrder::NATIVE).map_err(|error| match error {
            ModelError::ByteOrder(_) => Stop::unsupported(Stage::Load, error.to_string()),
            _ => Stop::Error(error.into()),
        })
    }

    pub fn facts(&self, model: &Model) -> Result<ModelFacts> {
        let read = || match model {
            Model::Generated(recipe) => Ok(recipe.facts()),
            Model::File(path) | Model::Twin(path) => ModelFacts::read(path),
        };
        let mut known = self.facts.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(known.try_get_or_insert_ref(model, read)?.clone())
    }
}
