//! What runs in the child process: the binding to libllama, feeding, scoring and tracing.

mod binding;
mod feed;
mod outbox;
pub mod probes;
pub mod protocol;
mod serve;
mod trace;

pub use serve::{WORKER_ARGUMENT, serve_if_worker};

pub const ADAPTER_SOURCE: &str = include_str!("adapter.c");
