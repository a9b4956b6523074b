//! Ctrl-C and SIGTERM: the first asks everything to wind up, and a second ends the process at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::{Error, Exit, Result};

static REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn listen() {
    for signal in [SIGINT, SIGTERM] {
        // Without a handler the signal still ends the process, and every file on disk is whole.
        let _ = flag::register_conditional_shutdown(signal, Exit::Interrupted as i32, REQUESTED.clone());
        let _ = flag::register(signal, REQUESTED.clone());
    }
}

/// Whether this thread should wind up what it is doing.
pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed) || super::clock::is_overdue()
}

pub fn check() -> Result<()> {
    if requested() { Err(Error::Interrupted) } else { Ok(()) }
}
