//! What runs in the child process: the binding to libllama, feeding, scoring and tracing.

pub mod adapter_source;
mod auditor;
mod binding;
mod feed;
mod observed;
mod outbox;
pub mod protocol;
mod serve;
mod trace;

pub use serve::{WORKER_ARGUMENT, serve_if_worker};
