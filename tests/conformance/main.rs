//! Checks against conda-forge's llama.cpp builds and a real model. Run them with scripts/conformance.

#[path = "../common/mod.rs"]
mod common;
mod explain;
mod fetched;
mod models;
mod reports;
mod search;
