//! Checks on other machines, layouts and versions of llama.cpp. Run them with scripts/port-tests.

#[path = "../common/mod.rs"]
mod common;
mod emulated;
mod made;
mod packages;
mod versions;
mod windows;
