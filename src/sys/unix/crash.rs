//! Catches the signals that end a worker.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use super::process::STACK_BYTES;
use crate::sys::crash::{STACK_OVERFLOW, print, print_frames};

const FATAL: [c_int; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGILL, libc::SIGFPE];
const HANDLER_STACK_BYTES: usize = 1 << 20;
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
        print_frames();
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

/// Standard error's lock may be held by the code that failed.
pub fn write_error(bytes: &[u8]) {
    let _ = rustix::io::write(std::io::stderr(), bytes);
}
