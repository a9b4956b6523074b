//! All that differs between platforms: processes, pipes, files, the clock, facts about the host, and interrupts.

mod child;
mod clock;
pub mod crash;
pub mod files;
pub mod host;
pub mod interrupt;
pub mod libraries;
pub mod own_process;
pub mod pipe;
pub mod terminal;

pub use child::{Activity, Child, Ending};
pub use clock::{Clock, Deadline};
