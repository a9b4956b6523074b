//! Where the workers' time goes, summed over all jobs, for `--json` and the benchmarks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::result::Stage;

/// In the order of `Stage`, after the start of a process.
const NAMES: [&str; 5] = ["start", "load", "tokenize", "context", "evaluate"];

static NANOS: [AtomicU64; 5] = [const { AtomicU64::new(0) }; 5];

pub fn add(stage: Option<Stage>, time: Duration) {
    NANOS[stage.map_or(0, |stage| stage as usize + 1)].fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
}

pub fn seconds() -> BTreeMap<&'static str, f64> {
    NAMES.into_iter().zip(NANOS.iter().map(|nanos| nanos.load(Ordering::Relaxed) as f64 * 1e-9)).collect()
}
