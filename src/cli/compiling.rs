//! Tells the user when a search is slow because a driver is compiling shaders.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::sys::terminal::note;
use crate::target::ShaderCaches;

/// One shader can take about this long, and shows only once it is done.
const PERIOD: Duration = Duration::from_secs(2);

pub struct Compiling {
    caches: ShaderCaches,
    last_look: Instant,
    pub is_going_on: bool,
    /// The periods in which some shader was compiled.
    pub time: Duration,
}

impl Compiling {
    pub fn watch(cache: &Path) -> Compiling {
        note!("the device compiles each shader on first use, so a search is slow until the driver's cache holds them");
        Compiling {
            caches: ShaderCaches::new(cache),
            last_look: Instant::now(),
            is_going_on: false,
            time: Duration::ZERO,
        }
    }

    pub fn look_if_due(&mut self) {
        if self.last_look.elapsed() >= PERIOD {
            self.is_going_on = self.caches.have_grown();
            self.time += if self.is_going_on { self.last_look.elapsed() } else { Duration::ZERO };
            self.last_look = Instant::now();
        }
    }

    pub fn remark(&self) -> Option<String> {
        let seconds = self.time.as_secs();
        (seconds > 0)
            .then(|| format!("the driver was compiling shaders during {seconds} s, and keeps them for later runs"))
    }
}
