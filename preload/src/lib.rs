//! The preload: the shared library that lets unmodified verbs programs use a proxied node.
//!
//! A proxied node is a CUSE device that the worker (a process on the host) serves. CUSE cannot report another device
//! number, map memory or return a descriptor, so this library makes up for those from inside the program.
//!
//! 1. It exports the `fstat` family (`stat`). libibverbs calls `fstat` on a node as soon as it has opened it.
//! 2. At that call it reports the host's device number, and patches the GOT (`got`) of libibverbs and of whatever
//!    links it, so that their `ioctl`, `read`, `write` and `mmap` go to `hooks`.
//! 3. The hooks make each call, and supply whatever the worker asks for (`abi::need`).
//!
//! `load` runs before step 1, when libraries are loaded. Under gVisor, which forwards no ioctl, `tunnel` carries the
//! calls by `write` and `read`.
//!
//! The library links to no libc and names no symbol version, so any libc can load it. It does not use `malloc`, and a
//! panic would abort the program. Security never relies on the library.

#![cfg_attr(not(test), no_std)]
// Nearly every module makes raw system calls or follows the program's pointers.
#![allow(unsafe_code)]

mod delegate;
mod descriptors;
mod doorbell;
mod elf;
#[deny(unsafe_code)]
mod errno;
mod events;
mod fd_socket;
mod frameworks;
mod gids;
#[deny(unsafe_code)]
mod got;
mod hooks;
mod libc;
mod load;
mod lock;
mod mailbox;
mod message;
mod netlink;
mod new_descriptor;
#[deny(unsafe_code)]
mod node;
mod notices;
mod packed;
mod ringer;
mod stack;
mod stat;
mod sys;
mod tunnel;
mod ucx;

// The library's symbols. They have their C names only in the shared object (`cfg(shared_object)`, set by cusedev's
// build script), so that a test binary keeps libc's.
pub use load::{__asan_default_options, __gmon_start__};
pub use stat::{__fxstat, __fxstat64, fstat, fstat64};

#[cfg(shared_object)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    libc::abort()
}
