//! The callbacks through which llama.cpp shows its progress. They are given no state of ours, so theirs is static.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use super::functions::Handle;
use crate::worker::outbox;

/// It is asked about each node before that is computed. If it answers `true`, it sees the node again afterwards.
type Observer<'a> = &'a mut dyn FnMut(Handle, bool) -> bool;

thread_local! {
    static OBSERVER: Cell<*mut Observer<'static>> = const { Cell::new(std::ptr::null_mut()) };
}

/// Zero for no abort.
static OPERATIONS_UNTIL_ABORT: AtomicU32 = AtomicU32::new(0);

/// `observer` gets each node that `decode` computes, and whether it has been computed yet.
pub fn observing<T>(mut observer: Observer, decode: impl FnOnce() -> T) -> T {
    OBSERVER.set((&raw mut observer).cast());
    let result = decode();
    OBSERVER.set(std::ptr::null_mut());
    result
}

/// Without an observer no node is asked for, and the graph runs in one piece.
pub extern "C" fn on_node(node: Handle, is_question: bool, _: Handle) -> bool {
    // SAFETY: it is set only while `observing` holds the observer, on this thread.
    let is_wanted = unsafe { OBSERVER.get().as_mut() }.is_some_and(|observer| observer(node, !is_question));
    !is_question || is_wanted
}

pub fn abort_after(operations: Option<u32>) {
    OPERATIONS_UNTIL_ABORT.store(operations.unwrap_or(0), Ordering::Relaxed);
}

/// The CPU backend asks this after each of its operations, and every pass begins with one: looking the tokens up.
pub extern "C" fn should_abort(_: Handle) -> bool {
    outbox::operation_ended();
    let count_down = |left: u32| (left > 1).then(|| left - 1);
    OPERATIONS_UNTIL_ABORT.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count_down) == Err(1)
}
