//! Checks against conda-forge's llama.cpp builds and a real model. Run them with scripts/conformance.

mod builds;
#[path = "../common/mod.rs"]
mod common;
mod explain;
mod devices;
mod engines;
mod fetched;
mod models;
mod reports;
mod search;
mod stock;
