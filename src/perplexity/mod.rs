//! Chunking, batching and scoring as llama-perplexity does them, written once over a small trait.

mod feed;
mod score;

pub use feed::{Entry, Llama, evaluate};
pub use score::{Chunk, RowScore, Scores, Summary, Tokens};
