//! Standard error: notes, llama.cpp's log, and a status that is live on a terminal and periodic in a log.

use std::io::{IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

const LOG_PERIOD: Duration = Duration::from_secs(10);

static LIVE: Mutex<Option<ProgressBar>> = Mutex::new(None);

fn live() -> MutexGuard<'static, Option<ProgressBar>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `print` with the live status out of the way.
pub fn above_status(print: impl FnOnce()) {
    match &*live() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

pub fn log(text: &str) {
    // With standard error closed there is nobody to tell.
    above_status(|| drop(std::io::stderr().write_all(text.as_bytes())));
}

macro_rules! note {
    ($($message:tt)*) => { $crate::sys::terminal::log(&format!("note: {}\n", format_args!($($message)*))) };
}
pub(crate) use note;

/// Prints a line of a command's result. A closed pipe is the reader's choice, and no error.
macro_rules! say {
    ($($message:tt)*) => {
        $crate::sys::terminal::above_status(|| {
            let _ = std::io::Write::write_all(&mut std::io::stdout(), format!("{}\n", format_args!($($message)*)).as_bytes());
        })
    };
}
pub(crate) use say;

/// Shown until dropped.
pub struct Status {
    last_logged: Instant,
}

impl Status {
    pub fn start() -> Status {
        if std::io::stderr().is_terminal() {
            let style =
                ProgressStyle::with_template("{spinner} {wide_msg}").unwrap_or(ProgressStyle::default_spinner());
            *live() = Some(ProgressBar::new_spinner().with_style(style));
        }
        Status { last_logged: Instant::now() }
    }

    pub fn clear(&mut self) {
        live().take().inspect(|bar| bar.finish_and_clear());
    }

    pub fn show(&mut self, line: String) {
        let bar = live().clone();
        match bar {
            Some(bar) => {
                bar.set_message(line);
                bar.tick();
            }
            None if self.last_logged.elapsed() >= LOG_PERIOD => {
                self.last_logged = Instant::now();
                log(&(line + "\n"));
            }
            None => {}
        }
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        self.clear();
    }
}
