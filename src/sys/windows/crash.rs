//! Catches the exceptions that end a worker.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use windows_sys::Win32::Foundation::EXCEPTION_STACK_OVERFLOW;
use windows_sys::Win32::System::Diagnostics::Debug::{
    EXCEPTION_CONTINUE_EXECUTION, EXCEPTION_POINTERS, SetUnhandledExceptionFilter,
};

use super::own_process::exit_with;
use super::process::ABORTED;
use crate::sys::crash::{STACK_OVERFLOW, print, print_frames};

/// mingw's C++ exceptions. One that nothing catches must go on, to reach `std::terminate`.
const GCC_THROW: i32 = 0x2047_4343;
/// Naming frames allocates, which can block for ever on a corrupted heap.
const MAX_TIME: Duration = Duration::from_secs(2);

/// The process still ends with the same code, as llama.cpp's own programs would.
pub fn print_backtraces() {
    // SAFETY: both handlers have the signatures that are called for.
    unsafe {
        SetUnhandledExceptionFilter(Some(on_exception));
        libc::signal(libc::SIGABRT, on_abort as *const () as usize);
    }
}

unsafe extern "system" fn on_exception(exception: *const EXCEPTION_POINTERS) -> i32 {
    // SAFETY: the system passes valid pointers.
    match unsafe { (*(*exception).ExceptionRecord).ExceptionCode } {
        GCC_THROW => EXCEPTION_CONTINUE_EXECUTION,
        code @ EXCEPTION_STACK_OVERFLOW => {
            print(STACK_OVERFLOW);
            exit_with(code as u32)
        }
        code => die(code as u32),
    }
}

extern "C" fn on_abort(_: c_int) {
    // SAFETY: a null stream means all of them. The assertion may still lie in a buffer.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    die(ABORTED)
}

fn die(code: u32) -> ! {
    static IS_DYING: AtomicBool = AtomicBool::new(false);
    // Every thread of a kernel may fail at once, and the first speaks for all.
    if IS_DYING.swap(true, Ordering::SeqCst) {
        std::thread::sleep(MAX_TIME);
    } else {
        // SAFETY: only this thread walks a stack.
        unsafe { print_frames() };
    }
    exit_with(code)
}

/// Standard error's lock may be held by the code that failed.
pub fn write_error(bytes: &[u8]) {
    // SAFETY: the length is that of the bytes.
    unsafe { libc::write(2, bytes.as_ptr().cast(), bytes.len() as u32) };
}
