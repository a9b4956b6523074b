//! llama.cpp's log, which goes to standard error unless the probe is reading it.

use std::ffi::CStr;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::functions::{Handle, Text};

// ggml's levels.
const WARNING: i32 = 3;
const ERROR: i32 = 4;
const CONTINUED: i32 = 5;

pub struct Log {
    pub is_verbose: bool,
    is_muted: bool,
    captured: Option<String>,
    is_in_shown_line: bool,
}

pub fn log() -> MutexGuard<'static, Log> {
    static LOG: Mutex<Log> =
        Mutex::new(Log { is_verbose: false, is_muted: false, captured: None, is_in_shown_line: false });
    LOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What is logged of a failure that was asked for would pass for the cause of a later one.
pub fn muted<T>(call: impl FnOnce() -> T) -> T {
    log().is_muted = true;
    let result = call();
    log().is_muted = false;
    result
}

/// With all that llama.cpp logs meanwhile, which is then not shown.
pub fn captured<T>(call: impl FnOnce() -> T) -> (T, String) {
    log().captured = Some(String::new());
    let result = call();
    (result, log().captured.take().unwrap_or_default())
}

pub unsafe extern "C" fn on_line(level: i32, text: Text, _: Handle) {
    // SAFETY: llama.cpp passes a C string.
    let (mut log, text) = (log(), unsafe { CStr::from_ptr(text) });
    if level != CONTINUED {
        log.is_in_shown_line = matches!(level, WARNING | ERROR);
    }
    if let Some(captured) = &mut log.captured {
        captured.push_str(&text.to_string_lossy());
    } else if log.is_verbose || (log.is_in_shown_line && !log.is_muted) {
        let _ = std::io::stderr().write_all(text.to_bytes());
    }
}
