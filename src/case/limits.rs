//! Limits on what a case may ask for. They lie above real use, and make a hostile file's refusal quick.

pub const MAX_TEXT_BYTES: usize = 64 << 20;
pub const MAX_CHUNK_TOKENS: u32 = 1 << 20;
/// llama.cpp's own limit.
pub const MAX_THREADS: u32 = 512;
pub const MAX_PRELUDE_RUNS: usize = 64;
pub const MAX_STEPS: usize = 1024;
