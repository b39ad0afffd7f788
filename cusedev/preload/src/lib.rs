//! The library that lets unmodified verbs programs use a proxied node.
//!
//! It exports only the `fstat` family, and at load only registers its fork handlers. When a program calls `fstat` on one of our
//! nodes, as libibverbs does on opening it, the library reports the host's device number and hooks
//! `ioctl`, `read`, `write` and `mmap` in libibverbs and in whatever links it, and `open` in UCX. It links
//! to no libc, and names no symbol version, so any libc can load it. Security never relies on it.

#![no_std]

mod delegate;
mod doorbell;
mod gids;
mod got;
mod hooks;
mod mailbox;
mod node;
mod packed;
mod ringer;
mod signals;
mod stat;
mod sys;
mod tunnel;

#[cfg(shared_object)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        safe fn abort() -> !;
    }
    abort()
}
