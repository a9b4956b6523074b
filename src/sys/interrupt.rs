//! Ctrl-C and SIGTERM: the first asks everything to wind up, and a later one ends the process at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::error::{Error, Exit, Result};

/// `timeout` signals its child and then its whole group, which is one request and not two.
const ECHO_MILLISECONDS: u64 = 500;
const NEVER: u64 = u64::MAX;

/// Milliseconds from the start to the first signal.
static FIRST_SIGNAL: AtomicU64 = AtomicU64::new(NEVER);

pub fn listen() {
    let start = Instant::now();
    let on_signal = move || {
        let now = start.elapsed().as_millis() as u64;
        if now.saturating_sub(FIRST_SIGNAL.fetch_min(now, Ordering::Relaxed)) > ECHO_MILLISECONDS {
            signal_hook::low_level::exit(Exit::Interrupted as i32);
        }
    };
    for signal in [SIGINT, SIGTERM] {
        // SAFETY: the handler only reads the clock, updates an atomic and exits, which are all async-signal-safe.
        // Without a handler the signal still ends the process, and every file on disk is whole.
        let _ = unsafe { signal_hook::low_level::register(signal, on_signal) };
    }
}

/// Whether this thread should wind up what it is doing.
pub fn requested() -> bool {
    FIRST_SIGNAL.load(Ordering::Relaxed) != NEVER || super::clock::is_overdue()
}

pub fn check() -> Result<()> {
    if requested() { Err(Error::Interrupted) } else { Ok(()) }
}
