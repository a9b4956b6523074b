//! Checks against conda-forge's llama.cpp builds and a real model. Run them with scripts/conformance.

#[cfg(feature = "builtin")]
mod binding;
mod builds;
#[path = "../common/mod.rs"]
mod common;
mod devices;
mod engines;
mod explain;
mod fetched;
mod gate;
mod kernels;
mod models;
mod reports;
mod search;
mod server;
mod stock;
mod symptom;
