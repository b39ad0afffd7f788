//! The functions of the program's libc that the preload (this library, which sandboxed programs load) calls, and its
//! `errno`.
//!
//! They are declared here because the `libc` crate would tie the library to the libc that it was built with, and it
//! must load under both glibc and musl. The two agree on all of these declarations.

use core::ffi::{c_int, c_ulong};

use linux_raw_sys::general::timespec;

use crate::sys::SysResult;

/// libc's `struct sigaction`, which differs from the kernel's.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SignalAction {
    pub handler: usize,
    pub mask: [u64; 16],
    pub flags: u32,
    pub restorer: usize,
}

unsafe extern "C" {
    safe fn __errno_location() -> *mut c_int;
    // Only the real library has a panic handler that needs this. The crate is also built as plain Rust, for tests.
    #[cfg(shared_object)]
    pub safe fn abort() -> !;
    pub safe fn clock_gettime(clock: u32, time: &mut timespec) -> c_int;
    pub safe fn getauxval(kind: c_ulong) -> c_ulong;
    pub fn pthread_setcanceltype(new: c_int, old: *mut c_int) -> c_int;
    pub fn sigaction(signal: u32, new: *const SignalAction, old: *mut SignalAction) -> c_int;

    // The real functions behind our hooks, which are patched into other objects' tables of imports. Addresses are
    // integers here on purpose. With the real signatures LLVM would recognise these functions, and call them by their
    // address in the global offset table and not through our own PLT. That address can be the executable's PLT stub,
    // whose slot we have patched, so a hook would call itself.
    pub fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
    pub fn open(path: usize, flags: c_int, ...) -> c_int;
    pub fn close(descriptor: c_int) -> c_int;
    pub fn getenv(name: usize) -> usize;
    pub fn munmap(at: usize, length: usize) -> c_int;
    pub fn read(descriptor: c_int, buffer: usize, count: usize) -> isize;
    pub fn write(descriptor: c_int, buffer: usize, count: usize) -> isize;
    pub fn mmap(
        at: usize,
        length: usize,
        protection: c_int,
        flags: c_int,
        descriptor: c_int,
        offset: i64,
    ) -> isize;
    pub safe fn socket(family: u32, kind: u32, protocol: u32) -> c_int;
    pub fn sendmsg(socket: c_int, message: usize, flags: c_int) -> isize;
    pub fn sendto(
        socket: c_int,
        bytes: usize,
        len: usize,
        flags: c_int,
        to: usize,
        to_len: u32,
    ) -> isize;
}

/// Returns a number that no other running thread has, and that a thread keeps in the child of a `fork`.
pub fn thread_id() -> usize {
    __errno_location() as usize
}

/// Returns the calling thread's `errno`.
pub fn errno() -> i32 {
    // SAFETY: libc gives each thread a valid place for its `errno`.
    unsafe { *__errno_location() }
}

/// Sets the calling thread's `errno`.
pub fn set_errno(value: i32) {
    // SAFETY: libc gives each thread a valid place for its `errno`.
    unsafe { *__errno_location() = value }
}

/// Converts the return value of a libc function that has just been called: -1 becomes the error in `errno`.
pub fn from_c(result: isize) -> SysResult {
    match result {
        -1 => Err(errno()),
        _ => Ok(result.cast_unsigned()),
    }
}

/// Converts a result to C's convention: an error sets `errno` and becomes -1.
pub fn to_c(result: SysResult) -> isize {
    result
        .inspect_err(|errno| set_errno(*errno))
        .map_or(-1, usize::cast_signed)
}
