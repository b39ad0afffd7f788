//! Sends this library's own messages (`abi::Message`) to the worker, the host process that serves a node.

use core::ffi::c_int;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use abi::{Identify, Message};
use linux_raw_sys::general::{__NR_getrandom, __NR_ioctl};

use crate::sys::{self, SysResult, syscall};
use crate::tunnel;

/// Returns this program's nonce, a random number by which the worker knows it from the next program of its process.
pub fn nonce() -> u64 {
    static NONCE: AtomicU64 = AtomicU64::new(0);
    let mut nonce = NONCE.load(Relaxed);
    if nonce == 0 {
        // SAFETY: the kernel writes one word. If it fails, the nonce stays 0, which is only slower.
        let _ = unsafe { syscall!(__NR_getrandom, &raw mut nonce, size_of::<u64>(), 0) };
        NONCE.store(nonce, Relaxed);
    }
    nonce
}

/// Sends a message by ioctl, or under gVisor through the tunnel (by `write` and `read`), and returns the worker's
/// answer.
pub fn send<M: Message>(node: c_int, mut message: M) -> SysResult<M> {
    if tunnel::is_in_use() {
        return tunnel::send(node, message);
    }
    // SAFETY: the request code carries the size of the message, and the kernel copies that much.
    unsafe { syscall!(__NR_ioctl, node, M::REQUEST, &raw mut message) }?;
    Ok(message)
}

/// Returns the number of the host's device for which the node stands, and attaches this program to the open file, so
/// that the worker follows pointers in its writes.
///
/// It attaches only if the descriptor is close-on-exec, which shows that this program opened the node itself. A
/// set-uid program that inherited the descriptor must not have its writes interpreted.
pub fn identify(node: c_int) -> SysResult<u64> {
    let attach = sys::is_close_on_exec(node)?.into();
    let asked = Identify {
        attach,
        host_device: 0,
        nonce: nonce(),
    };
    Ok(send(node, asked)?.host_device)
}
