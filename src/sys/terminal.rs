//! A command's result on standard output. On standard error: notes, llama.cpp's log, and a status that is live on a
//! terminal and periodic in a log.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::error::IoContext;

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

static DIVERSION: OnceLock<fn(&str)> = OnceLock::new();

/// For a process whose user is on another machine.
pub fn divert_log(to: fn(&str)) {
    DIVERSION.get_or_init(|| to);
}

pub fn log(text: &str) {
    if let Some(divert) = DIVERSION.get() {
        return divert(text);
    }
    // With standard error closed there is nobody to tell.
    above_status(|| drop(std::io::stderr().write_all(text.as_bytes())));
}

macro_rules! note {
    ($($message:tt)*) => { $crate::sys::terminal::log(&format!("note: {}\n", format_args!($($message)*))) };
}
pub(crate) use note;

static OUTPUT_ERROR: Mutex<Option<io::Error>> = Mutex::new(None);

/// Writes part of a command's result. The work goes on after a failure, since it may yet save findings.
pub fn print(bytes: &[u8]) {
    above_status(|| match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        // A closed pipe is the reader's choice, and no error.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            *OUTPUT_ERROR.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
        }
        _ => {}
    })
}

/// Fails if any of the result was lost.
pub fn check_output() -> crate::error::Result<()> {
    let error = OUTPUT_ERROR.lock().unwrap_or_else(PoisonError::into_inner).take();
    error.map_or(Ok(()), Err).cannot("write to", "standard output")
}

/// Prints a line of a command's result.
macro_rules! say {
    ($($message:tt)*) => { $crate::sys::terminal::print(format!("{}\n", format_args!($($message)*)).as_bytes()) };
}
pub(crate) use say;

/// Shown until dropped.
pub struct StatusLine {
    last_logged: Instant,
}

impl StatusLine {
    pub fn start() -> StatusLine {
        if std::io::stderr().is_terminal() {
            let style =
                ProgressStyle::with_template("{spinner} {wide_msg}").unwrap_or(ProgressStyle::default_spinner());
            *live() = Some(ProgressBar::new_spinner().with_style(style));
        }
        StatusLine { last_logged: Instant::now() }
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

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.clear();
    }
}
