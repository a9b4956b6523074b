//! Ctrl-C and SIGTERM: the first asks everything to wind up, and a second ends the process at once.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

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

thread_local! {
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Whether this thread should wind up what it is doing.
pub fn requested() -> bool {
    REQUESTED.load(Ordering::Relaxed) || DEADLINE.get().is_some_and(|deadline| Instant::now() >= deadline)
}

pub fn check() -> Result<()> {
    if requested() { Err(Error::Interrupted) } else { Ok(()) }
}

/// Interrupts `work` at the deadline, even in the middle of a run, and gives `None` then.
pub fn until<T>(deadline: Option<Instant>, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let outer = DEADLINE.replace(deadline.into_iter().chain(DEADLINE.get()).min());
    let result = work();
    DEADLINE.set(outer);
    match result {
        Err(Error::Interrupted) => check().map(|()| None),
        other => other.map(Some),
    }
}
