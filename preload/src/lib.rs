//! The library that lets unmodified verbs programs use a proxied node.
//!
//! It exports the `fstat` family. When a program calls `fstat` on one of our nodes, as libibverbs does on
//! opening it, the library reports the host's device number and hooks `ioctl`, `read`, `write` and `mmap` in
//! libibverbs and in whatever links it, and `open` in UCX. `load` has the little that it does before that. It
//! links to no libc, and names no symbol version, so any libc can load it. Security never relies on it.

#![no_std]

mod delegate;
mod descriptors;
mod doorbell;
mod events;
mod fd_socket;
mod gids;
mod got;
mod hooks;
mod load;
mod netlink;
mod node;
mod notices;
mod packed;
mod ringer;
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
