//! Wrappers for the system calls that std, rustix and nix offer no safe form of. This is the only module of
//! the crate with `unsafe` code.

#![allow(unsafe_code)]

pub mod calls;
pub mod loop_code;
pub mod ptrace;
pub mod ticker;

use std::io;

/// Converts a signed argument of a system call to the value of its register.
pub fn word(argument: impl Into<i64>) -> u64 {
    argument.into().cast_unsigned()
}

/// Turns libc's result of -1 into the error in `errno`.
fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    Ok(nix::errno::Errno::result(result)?)
}
