//! Safe wrappers for what neither std nor rustix offers.

#![allow(unsafe_code)]

pub mod calls;
pub mod memory;
pub mod ptrace;
pub mod userfault;

use std::io;

/// Turns a libc result into the error in `errno`.
fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
