//! Has a dying worker name the functions that it was in.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use super::child::STACK_BYTES;
use super::libraries;

/// Starts each line of a backtrace in a worker's log.
pub const FRAME_MARK: &str = "pplfuzz frame: ";
/// Stands in the place of the first frame.
pub const STACK_OVERFLOW: &str = "stack overflow";

const FATAL: [c_int; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGILL, libc::SIGFPE];
const HANDLER_STACK_BYTES: usize = 1 << 20;
const MAX_FRAMES: usize = 48;
/// Naming frames allocates, which can block for ever on a corrupted heap.
const MAX_SECONDS: u32 = 2;

static STACK_TOP: AtomicUsize = AtomicUsize::new(0);
static FIRST_SIGNAL: AtomicI32 = AtomicI32::new(0);

/// The process still dies of the same signal, as llama.cpp's own programs would.
pub fn print_backtraces() {
    let stack = vec![0u8; HANDLER_STACK_BYTES].leak();
    STACK_TOP.store((&raw const stack).addr(), Ordering::Relaxed);
    // SAFETY: the stack is never freed, and the handler has the signature that SA_SIGINFO calls for.
    unsafe {
        let stack = libc::stack_t { ss_sp: stack.as_mut_ptr().cast(), ss_flags: 0, ss_size: stack.len() };
        libc::sigaltstack(&stack, std::ptr::null_mut());
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_fatal_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        for signal in FATAL {
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

extern "C" fn on_fatal_signal(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // Every thread of a kernel may fail at once, and the first speaks for all.
    if FIRST_SIGNAL.compare_exchange(0, signal, Ordering::SeqCst, Ordering::SeqCst).is_err() {
        std::thread::sleep(std::time::Duration::from_secs(MAX_SECONDS.into()));
        die(signal);
    }
    // SAFETY: the kernel passes a valid `info`, and only this thread walks a stack. The process is lost anyway.
    unsafe {
        libc::signal(libc::SIGALRM, die as *const () as usize);
        libc::alarm(MAX_SECONDS);
        let depth = STACK_TOP.load(Ordering::Relaxed).wrapping_sub((*info).si_addr().addr()) as u64;
        if signal == libc::SIGSEGV && depth.abs_diff(STACK_BYTES) < STACK_BYTES / 8 {
            print(STACK_OVERFLOW);
        }
        let (mut frames, mut is_past_handler) = (0, false);
        backtrace::trace_unsynchronized(|frame| {
            // The system's libraries say little, and reading their debug files is slow. The first of their frames is
            // the one that called this handler.
            if is_of_system(frame.ip()) {
                is_past_handler = true;
            } else if is_past_handler {
                backtrace::resolve_frame_unsynchronized(frame, |symbol| {
                    symbol.name().into_iter().for_each(|name| print(&bare_name(&format!("{name:#}"))));
                });
            }
            frames += 1;
            frames < MAX_FRAMES
        });
    }
    die(signal)
}

extern "C" fn die(_: c_int) {
    let signal = FIRST_SIGNAL.load(Ordering::SeqCst);
    // SAFETY: these calls only end the process.
    unsafe {
        let mut none: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::signal(signal, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        libc::raise(signal);
    }
}

fn print(name: &str) {
    // Standard error's lock may be held by the code that failed.
    let _ = rustix::io::write(std::io::stderr(), format!("\n{FRAME_MARK}{name}\n").as_bytes());
}

/// Whether the address lies neither in this program nor in one of llama.cpp's libraries.
fn is_of_system(address: *mut c_void) -> bool {
    // SAFETY: `dladdr` takes any address, and its strings live as long as their library.
    unsafe {
        let [theirs, ours] = [address.cast_const(), print as *const c_void].map(|address| {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            info
        });
        let file = (!theirs.dli_fname.is_null()).then(|| CStr::from_ptr(theirs.dli_fname).to_string_lossy());
        theirs.dli_fbase != ours.dli_fbase && !file.is_some_and(|file| libraries::is_of_llama_cpp(Path::new(&*file)))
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
