//! All that differs between platforms: processes, pipes, files, the clock, facts about the host, and interrupts.

mod child;
mod clock;
pub mod crash;
pub mod host;
pub mod interrupt;
pub mod libraries;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod platform;
pub mod terminal;

pub use child::{Activity, Child, Ending};
pub use clock::{Clock, Deadline};
pub use platform::{files, own_process, pipe};
