//! What runs in the child process: the binding to libllama, feeding, scoring and tracing.

mod binding;
mod feed;
pub mod probes;
pub mod protocol;
mod pulse;
mod rows;
mod serve;
mod trace;

pub use feed::{Entry, Llama, evaluate};
pub use rows::{KeptRows, RowFiles, RowWriter, Slot, rows_that_fit};
pub use serve::{WORKER_ARGUMENT, serve_if_worker};

pub const ADAPTER_SOURCE: &str = include_str!("adapter.c");
