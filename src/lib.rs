//! A differential fuzzer for llama.cpp. Most people want the `pplfuzz` program; this library lets another program
//! compare two sides, and keeps the rest private.
//!
//! ```no_run
#![doc = include_str!("../examples/sweep_threads.rs")]
//! ```

mod api;
mod audit;
mod case;
mod cli;
mod compare;
mod error;
mod explain;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod generate;
mod learn;
mod model;
mod report;
mod result;
mod search;
mod shrink;
mod store;
mod sys;
mod target;
mod triage;
mod worker;

pub use api::{Outcome, compare};
pub use case::Expect;
pub use cli::main;
pub use error::Error;
pub use result::{Chunk, Summary, Verdict};
pub use worker::serve_if_worker;

/// Properties run the same cases every time, so that a failure in CI is one anybody can repeat.
#[cfg(test)]
fn seeded_properties(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
