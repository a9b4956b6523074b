//! The dynamic loader.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

/// The libraries in which its symbols are looked up. Here one finds those of its dependencies too.
///
/// # Safety
/// It runs the library's constructors.
pub unsafe fn open(path: &Path, is_shared: bool) -> Result<Vec<libloading::Library>, libloading::Error> {
    Ok(vec![unsafe { Library::open(Some(path), RTLD_NOW | if is_shared { RTLD_GLOBAL } else { RTLD_LOCAL }) }?.into()])
}

/// The program or library that holds this address.
pub fn file_at(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: `dladdr` takes any address, and its strings live as long as their library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        (!info.dli_fname.is_null()).then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
