//! What runs in the child process: the binding to libllama, feeding, scoring, tracing and auditing.

mod arrays;
mod auditor;
mod binding;
mod feed;
mod fusion;
mod observed;
mod outbox;
pub mod protocol;
mod serve;
mod trace;
mod weight_file;

pub use binding::{ESSENTIAL, Layout};
pub use serve::{WORKER_ARGUMENT, serve_if_worker};
