//! Models as part of a case: recipes that become GGUF bytes, facts about any GGUF, and twins of users' models.
//!
//! A [`Recipe`] or a [`Twin`] first becomes a [`Header`], which is enough for facts and sizes. Weights follow from
//! the tensors' names and a seed. Only the readers of files and the cache do I/O.

mod aim;
mod blocks;
mod blueprint;
mod builder;
mod byte_order;
mod cache;
mod chat;
mod dimension;
mod draw;
mod error;
mod facts;
mod families;
mod family;
mod formula;
mod gguf;
mod lora;
mod outliers;
mod reader;
mod recipe;
mod simpler;
mod tensor_type;
#[cfg(test)]
mod tests;
mod tokenizer;
mod twin;
mod twin_layers;
mod twin_narrowing;
mod weights;

pub use aim::Aim;
pub use blueprint::{Blueprint, Gains, Variation};
pub use byte_order::ByteOrder;
pub use cache::ModelCache;
pub use chat::{ChatTemplate, Request};
pub use dimension::{Dimension, Shape};
pub use error::{HeaderError, ModelError};
pub use facts::{ModelFacts, NOT_CAUSAL};
pub use families::families;
pub use family::Family;
pub use formula::{dimensions_in, value as setting_value};
pub use gguf::{Header, Tensor, Value};
pub use lora::lora_for;
pub use recipe::Recipe;
pub use tensor_type::{TensorType, WeightType};
pub use tokenizer::{OTHER_KINDS, OTHER_PRE_TOKENIZERS, PRE_TOKENIZERS, SENTENCEPIECE, rare_tokenizers};
pub use twin::Twin;
