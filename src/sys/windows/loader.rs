//! The dynamic loader.

use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use libloading::os::windows::{LOAD_WITH_ALTERED_SEARCH_PATH, Library};
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GetModuleFileNameW, GetModuleHandleExW,
};

/// The libraries in which its symbols are looked up. A DLL gives only its own, so ggml's come too.
///
/// # Safety
/// It runs the library's constructors.
pub unsafe fn open(path: &Path, _is_shared: bool) -> Result<Vec<libloading::Library>, libloading::Error> {
    let own = unsafe { Library::load_with_flags(path, LOAD_WITH_ALTERED_SEARCH_PATH) }?;
    let ggml = ["ggml.dll", "ggml-base.dll", "libggml.dll", "libggml-base.dll"].map(Library::open_already_loaded);
    Ok([own].into_iter().chain(ggml.into_iter().flatten()).map(Into::into).collect())
}

/// The program or library that holds this address.
pub fn file_at(address: *const c_void) -> Option<PathBuf> {
    let (mut module, mut name) = (std::ptr::null_mut(), [0; 1024]);
    // SAFETY: the first call takes any address, and the second is told the room that it has.
    let length = unsafe {
        (GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, address.cast(), &mut module) != 0).then_some(())?;
        GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32)
    };
    Some(OsString::from_wide(&name[..length as usize]).into())
}
