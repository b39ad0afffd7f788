//! The exported symbols. libibverbs refuses a node whose number is not the one that netlink reports.

use core::ffi::c_int;

use crate::node::{self, Status};
use crate::sys::{self, number};
use crate::{doorbell, got, hooks, notices, tunnel};

/// Our function of this name.
pub fn export(name: &[u8]) -> Option<usize> {
    match name {
        b"fstat" | b"fstat64" => Some(fstat as *const () as usize),
        b"__fxstat" | b"__fxstat64" => Some(__fxstat as *const () as usize),
        _ => None,
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fstat(descriptor: c_int, status: *mut Status) -> c_int {
    // SAFETY: the kernel checks the pointer.
    let outcome = unsafe { sys::call(number::FSTAT, [descriptor as usize, status as usize]) };
    if outcome.is_ok() {
        // SAFETY: the kernel has just filled it.
        let status = unsafe { &mut *status };
        // Some versions of runsc report 0:0 for every device that they pass through.
        if status
            .device()
            .is_some_and(|device| device == 0 || node::is_our_number(device))
        {
            meet(descriptor, status);
        }
    }
    sys::to_c(outcome) as c_int
}

#[cold]
fn meet(descriptor: c_int, status: &mut Status) {
    let host_device = match (!tunnel::is_in_use()).then(|| node::identify(descriptor)) {
        None | Some(Err(sys::ENOTTY)) => tunnel::identify(descriptor),
        Some(answer) => answer,
    };
    if let Ok(device) = host_device {
        status.set_device(device);
        doorbell::forget(descriptor);
        got::patch(hooks::replacement);
        notices::open_board();
    }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fstat64(descriptor: c_int, status: *mut Status) -> c_int {
    // SAFETY: the same contract.
    unsafe { fstat(descriptor, status) }
}

/// What `fstat` compiles to before glibc 2.33. A 64-bit architecture has one layout, whatever the version.
///
/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __fxstat(
    _version: c_int,
    descriptor: c_int,
    status: *mut Status,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { fstat(descriptor, status) }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __fxstat64(
    _version: c_int,
    descriptor: c_int,
    status: *mut Status,
) -> c_int {
    // SAFETY: the same contract.
    unsafe { fstat(descriptor, status) }
}
