//! Has a dying worker name the functions that it was in.

use super::libraries;
use super::platform::{crash, loader};

/// Starts each line of a backtrace in a worker's log.
pub const FRAME_MARK: &str = "pplfuzz frame: ";
/// Stands in the place of the first frame.
pub const STACK_OVERFLOW: &str = "stack overflow";

const MAX_FRAMES: usize = 48;

pub(super) fn print(name: &str) {
    crash::write_error(format!("\n{FRAME_MARK}{name}\n").as_bytes());
}

/// From the frame that failed, to the call that pplfuzz made.
///
/// # Safety
/// No other thread walks a stack.
pub(super) unsafe fn print_frames() {
    let own_file = loader::file_at(print as *const _);
    let (mut frames, mut is_past_handler, mut is_ours) = (0, false, false);
    let mut show = |symbol: &backtrace::Symbol, is_ours: &mut bool| {
        let name = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
        *is_ours |= name.contains("pplfuzz::");
        if !*is_ours || frames == 0 {
            print(&if *is_ours { "pplfuzz".into() } else { bare_name(&name) });
        }
        frames += 1;
        frames < MAX_FRAMES
    };
    let mut goes_on = true;
    unsafe {
        backtrace::trace_unsynchronized(|frame| {
            // The system's libraries say little, and reading their debug files is slow. The first of their frames is
            // the one that called the handler.
            let file = loader::file_at(frame.ip());
            if file != own_file && !file.is_some_and(|file| libraries::is_of_llama_cpp(&file)) {
                is_past_handler = true;
            } else if is_past_handler {
                backtrace::resolve_frame_unsynchronized(frame, |symbol| goes_on = show(symbol, &mut is_ours));
            }
            goes_on && !is_ours
        })
    }
}

/// Without the return type, the arguments, the template's arguments and the compiler's suffixes, which vary by build.
fn bare_name(name: &str) -> String {
    let (mut depth, mut bare) = (0, String::new());
    for c in name.chars() {
        match c {
            '<' | '(' | '[' | '{' => depth += 1,
            '>' | ')' | ']' | '}' => depth -= 1,
            _ if depth == 0 => bare.push(c),
            _ => {}
        }
    }
    let name = bare.split_whitespace().rfind(|word| *word != "const").unwrap_or_default();
    name.split('.').next().unwrap_or_default().trim_matches(':').replace("::::", "::")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_same_whatever_the_compiler_made_of_it() {
        for (name, bare) in [
            ("ggml_compute_forward_rope.part.0", "ggml_compute_forward_rope"),
            ("void gemm<block_q4_0, 8l>(int, float*) [clone .cold]", "gemm"),
            ("llama_kv_cache::update(llama_context*, std::vector<int> const&) const", "llama_kv_cache::update"),
            ("(anonymous namespace)::split(char)", "split"),
        ] {
            assert_eq!(bare_name(name), bare);
        }
    }
}
