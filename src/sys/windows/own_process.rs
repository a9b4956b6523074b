//! What a worker does to its own process, so that llama.cpp behaves there as it does in its own programs.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::windows::io::{AsHandle, AsRawHandle};

use windows_sys::Win32::System::Console::{STD_OUTPUT_HANDLE, SetStdHandle};
use windows_sys::Win32::System::Threading::{
    CreateThread, GetCurrentProcess, INFINITE, TerminateProcess, WaitForSingleObject,
};

/// Returns standard output, for the protocol alone. What llama.cpp prints there goes to standard error from now on.
pub fn become_worker() -> io::Result<File> {
    super::crash::print_backtraces();
    let output = io::stdout().as_handle().try_clone_to_owned()?;
    // SAFETY: both streams are open. The first call is for our C runtime, and the second for any that loads later.
    unsafe {
        libc::dup2(2, 1);
        SetStdHandle(STD_OUTPUT_HANDLE, io::stderr().as_raw_handle());
    }
    Ok(output.into())
}

/// Calls `body` on a thread that Rust didn't start. A C++ exception from llama.cpp then ends as it would in its own
/// programs. Otherwise Rust would catch it, and abort with words about itself.
pub fn run_uncaught(body: extern "C-unwind" fn() -> !) -> ! {
    type Start = unsafe extern "system" fn(*mut c_void) -> u32;
    // SAFETY: the body ignores its argument, and never returns.
    unsafe {
        let start = std::mem::transmute::<extern "C-unwind" fn() -> !, Start>(body);
        let thread = CreateThread(std::ptr::null(), 0, Some(start), std::ptr::null(), 0, std::ptr::null_mut());
        WaitForSingleObject(thread, INFINITE);
    }
    exit_at_once()
}

/// Runs no destructor, since a backend's can hang or crash.
pub fn exit_at_once() -> ! {
    exit_with(0)
}

pub(super) fn exit_with(code: u32) -> ! {
    // SAFETY: ending the process is always sound.
    unsafe { TerminateProcess(GetCurrentProcess(), code) };
    std::process::abort()
}

/// The heap here has no way to overwrite what is freed.
pub fn poisoning(free: impl FnOnce()) {
    free()
}
