//! Waits for rdma_cm's `GET_EVENT`, the only command that blocks on one of our nodes, the proxy's devices in
//! `/dev/infiniband`. The hook on `write` calls this.
//!
//! librdmacm makes that call by `write`. The kernel cannot restart a CUSE `write`, so any signal would end the wait,
//! even Ctrl-Z. This library therefore waits in a call that can be restarted, and in which a thread can be cancelled.

use core::ffi::c_int;

use abi::RESTART;
use abi::tunnel::WAIT_LEN;

use crate::sys::SysResult;
use crate::{libc, node, notices, packed};

/// The bytes of a `GET_EVENT`: its header, and the address of its response.
pub type GetEvent = [[u8; 8]; 2];

/// Returns the command of a `write`, if it is `GET_EVENT` on one of our nodes.
///
/// # Safety
/// If the descriptor is one of our nodes, `buffer` must be null or readable for `count` bytes.
pub unsafe fn parse_get_event(descriptor: c_int, buffer: usize, count: usize) -> Option<GetEvent> {
    /// The start of `struct rdma_ucm_cmd_hdr`: `RDMA_USER_CM_CMD_GET_EVENT`, with 8 bytes of input.
    const HEADER: [u8; 6] = [12, 0, 0, 0, 8, 0];
    let is_on_node = count == size_of::<GetEvent>() && buffer != 0 && node::is_ours(descriptor);
    // SAFETY: the caller's promise.
    let command = is_on_node.then(|| unsafe { (buffer as *const GetEvent).read_unaligned() });
    command.filter(|[header, _]| header.starts_with(&HEADER))
}

/// Waits for an event by ioctl, and takes it. Returns what the `write` would have.
///
/// # Safety
/// `command` must be the address of a `GET_EVENT` that keeps the contract of a command, which [`crate::stack`] states.
pub unsafe fn take(node: c_int, command: usize) -> SysResult {
    const PTHREAD_CANCEL_ASYNCHRONOUS: c_int = 1;
    let wait = |request, message: usize| loop {
        let mut before = 0;
        // SAFETY: the request code carries the size of the message. Unlike `write`, `ioctl` is not a cancellation
        // point, so cancellation is asynchronous around it; nothing is held meanwhile.
        let result = unsafe {
            libc::pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &mut before);
            let result = libc::from_c(libc::ioctl(node, request, message) as isize);
            libc::pthread_setcanceltype(before, &mut before);
            result
        };
        // The kernel lets `RESTART` through if the signal is no longer pending for this thread.
        if result != Err(RESTART) {
            return result;
        }
    };
    // SAFETY: the caller's promise.
    unsafe { packed::write(node, command, size_of::<GetEvent>(), true, wait) }
}

/// Waits by `read` until the node has an event, and leaves it queued. gVisor forwards no ioctl to a node.
pub fn wait_in_gvisor(node: c_int) -> SysResult {
    let mut ignored = [0u8; WAIT_LEN];
    // SAFETY: the buffer has that size.
    libc::from_c(unsafe { libc::read(node, &raw mut ignored as usize, WAIT_LEN) })
}

/// Prints the explanation from the worker, the host process that serves the node, if the event that a command took says
/// that an address could not be resolved.
///
/// # Safety
/// The command must have succeeded, so that its response is readable.
pub unsafe fn explain([_header, response]: GetEvent) {
    const RDMA_CM_EVENT_ADDR_ERROR: i32 = 1;
    // SAFETY: the caller's promise. A `struct rdma_ucm_event_resp` starts with a 64-bit uid, an id, the event and its
    // status.
    let [_, _, _, event, status] =
        unsafe { (usize::from_ne_bytes(response) as *const [i32; 5]).read_unaligned() };
    if event == RDMA_CM_EVENT_ADDR_ERROR {
        // The worker may have written its explanation before this call, so all the notices that it keeps are searched.
        notices::explain(status.wrapping_neg(), 0);
    }
}
