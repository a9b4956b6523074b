//! What a worker does to its own process, so that llama.cpp behaves there as it does in its own programs.

use std::fs::File;
use std::io;

/// Returns standard output, for the protocol alone. What llama.cpp prints there goes to standard error from now on.
pub fn become_worker() -> io::Result<File> {
    super::crash::print_backtraces();
    #[cfg(not(target_os = "linux"))]
    std::thread::spawn(exit_with_parent);
    settle_allocator();
    let output = rustix::io::fcntl_dupfd_cloexec(io::stdout(), 0)?;
    rustix::stdio::dup2_stdout(io::stderr())?;
    Ok(output.into())
}

/// Calls `body` from a frame that can't be unwound. A C++ exception from llama.cpp then ends as it would in its own
/// programs: `std::terminate` prints what was thrown. Otherwise Rust would catch it, and abort with words about itself.
pub fn run_uncaught(body: extern "C-unwind" fn() -> !) -> ! {
    // A naked function has no unwind table. Each body aligns the stack and makes the call.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "s390x", target_arch = "riscv64"))]
    let body = {
        #[unsafe(naked)]
        extern "C" fn call(_: extern "C-unwind" fn() -> !) -> ! {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("push rax", "call rdi", "ud2");
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("blr x0", "brk 0");
            #[cfg(target_arch = "s390x")]
            std::arch::naked_asm!("aghi %r15, -160", "basr %r14, %r2", "j .");
            #[cfg(target_arch = "riscv64")]
            std::arch::naked_asm!("jalr a0", "unimp");
        }
        || call(body)
    };
    body()
}

/// Runs no destructor, since a backend's can hang or crash.
pub fn exit_at_once() -> ! {
    // SAFETY: ending the process is always sound.
    unsafe { libc::_exit(0) }
}

/// Linux does this for us; see `Group::spawn`.
#[cfg(not(target_os = "linux"))]
fn exit_with_parent() {
    while std::os::unix::process::parent_id() != 1 {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    exit_at_once()
}

/// Keeps small buffers on the heap, where they are reused without page faults, and gives large ones straight back.
/// Left alone, glibc would move llama.cpp's huge untouched reservations to the heap, and poisoning would touch them.
fn settle_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets allocator options.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 64 << 20);
    }
}

/// Overwrites what `free` releases, so that output which a later run never writes can't inherit right values.
/// It is on only here: llama.cpp reserves hundreds of megabytes that it never touches, and glibc would fill them all.
pub fn poisoning(free: impl FnOnce()) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets an allocator option.
    let perturb = |byte| unsafe { libc::mallopt(libc::M_PERTURB, byte) };
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    let perturb = |_: i32| 0;
    // As a float of any width, this byte repeated is a small negative number: plainly wrong, but finite.
    perturb(0xc0);
    free();
    perturb(0);
}
