//! What runs in the child process: the binding to libllama, feeding, scoring, tracing and auditing.

pub mod adapter_source;
mod arrays;
mod auditor;
mod binding;
mod context;
mod feed;
mod fusion;
mod observed;
mod outbox;
pub mod protocol;
mod serve;
mod tensor;
mod trace;
mod weight_file;

pub use serve::{WORKER_ARGUMENT, serve_if_worker};
