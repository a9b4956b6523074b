//! All that differs between platforms: processes, the clock, facts about the host, interrupts and the terminal.

pub mod host;
pub mod interrupt;
pub mod terminal;
