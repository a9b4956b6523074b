//! Windows. unix/ has the same modules, with the same interfaces.

pub mod crash;
pub mod files;
pub mod loader;
pub mod own_process;
pub mod pipe;
pub mod process;
