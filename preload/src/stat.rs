//! The exported `fstat` family, which reports the host's device number for a proxied node.
//!
//! libibverbs refuses a node whose number is not the one that netlink reports. Its `fstat` of a node is also this
//! library's cue to install the other hooks.

use core::ffi::c_int;

use linux_raw_sys::general::{__NR_fstat, stat};

use crate::errno::ENOTTY;
use crate::sys::{self, syscall};
use crate::{doorbell, frameworks, got, hooks, libc, mailbox, message, node, notices, tunnel};

/// Returns the address of our function of this name, if it is one of the `fstat` family.
pub fn replacement(symbol: &[u8]) -> Option<usize> {
    match symbol {
        b"fstat" | b"fstat64" => Some(fstat as *const () as usize),
        b"__fxstat" | b"__fxstat64" => Some(__fxstat as *const () as usize),
        _ => None,
    }
}

/// Stands in for libc's `fstat`. On 64-bit machines the kernel, glibc and musl have the same `struct stat`.
///
/// # Safety
/// The kernel writes a `struct stat` at `status`, if that is writable.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn fstat(descriptor: c_int, status: *mut stat) -> c_int {
    // SAFETY: the caller's promise. The kernel checks the pointer.
    let result = unsafe { syscall!(__NR_fstat, descriptor, status) };
    if result.is_ok() {
        // SAFETY: the kernel has just filled the struct.
        let status = unsafe { &mut *status };
        // Some versions of runsc report 0:0 for every device that they pass through, so that number may be one of our
        // nodes too.
        if node::device_number(status)
            .is_some_and(|device| device == 0 || node::is_our_number(device))
        {
            set_up_node(descriptor, status);
        }
    }
    sys::to_int(libc::to_c(result).cast_unsigned())
}

/// If the worker, the host process that serves our nodes, answers on this descriptor, puts the host's device number in
/// `status` and installs the hooks.
#[cold]
fn set_up_node(descriptor: c_int, status: &mut stat) {
    // gVisor fails every ioctl on a node with ENOTTY. The tunnel then carries the message, by `write` and `read`.
    let host_device = match (!tunnel::is_in_use()).then(|| message::identify(descriptor)) {
        None | Some(Err(ENOTTY)) => tunnel::identify(descriptor),
        Some(answer) => answer,
    };
    if let Ok(device) = host_device {
        status.st_rdev = device;
        doorbell::forget(descriptor);
        mailbox::forget(descriptor);
        got::patch(hooks::replacement);
        notices::map_file();
        frameworks::at_open();
    }
}

/// Stands in for libc's `fstat64`, which is `fstat` on a 64-bit machine.
///
/// # Safety
/// The contract of [`fstat`] applies.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn fstat64(descriptor: c_int, status: *mut stat) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { fstat(descriptor, status) }
}

/// Stands in for the function that `fstat` compiles to before glibc 2.33. A 64-bit architecture has one layout of
/// the struct, so the version is ignored.
///
/// # Safety
/// The contract of [`fstat`] applies.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn __fxstat(_version: c_int, descriptor: c_int, status: *mut stat) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { fstat(descriptor, status) }
}

/// Stands in for the function that `fstat64` compiles to before glibc 2.33.
///
/// # Safety
/// The contract of [`fstat`] applies.
#[cfg_attr(shared_object, unsafe(no_mangle))]
pub unsafe extern "C" fn __fxstat64(
    _version: c_int,
    descriptor: c_int,
    status: *mut stat,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { fstat(descriptor, status) }
}
