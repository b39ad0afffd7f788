//! rdma_cm's `GET_EVENT`, the one call that waits.
//!
//! A reply to a CUSE `write` cannot have the kernel restart it, so any signal would end the wait, even Ctrl-Z.
//! The wait is therefore made by a call that can be restarted, and that a thread can be cancelled in.

use core::ffi::{c_int, c_ulong};

use abi::tunnel::WAIT_LEN;
use abi::{AwaitEvent, Message, RESTART};

use crate::sys::{self, Outcome};
use crate::{node, notices};

unsafe extern "C" {
    fn ioctl(descriptor: c_int, request: c_ulong, ...) -> c_int;
    fn read(descriptor: c_int, buffer: usize, count: usize) -> isize;
    fn pthread_setcanceltype(new: c_int, old: *mut c_int) -> c_int;
}

/// The command, if this write is `GET_EVENT` on a node of ours.
///
/// # Safety
/// If the descriptor is a node of ours, `buffer` must be readable for `count` bytes.
pub unsafe fn asked_by(descriptor: c_int, buffer: usize, count: usize) -> Option<AwaitEvent> {
    /// Command 12, with 8 bytes in.
    const HEADER: [u8; 6] = [12, 0, 0, 0, 8, 0];
    let is_on_node = count == size_of::<AwaitEvent>() && buffer != 0 && node::is_ours(descriptor);
    // SAFETY: the caller's promise.
    let asked = is_on_node.then(|| unsafe { (buffer as *const AwaitEvent).read_unaligned() });
    asked.filter(|asked| asked.command.starts_with(&HEADER))
}

/// Waits for an event, and takes it.
pub fn take(node: c_int, mut asked: AwaitEvent) -> Outcome {
    const ASYNCHRONOUS: c_int = 1;
    loop {
        let mut before = 0;
        // SAFETY: the request's number carries the size of the message. Nothing is held while the thread can
        // be cancelled.
        let outcome = unsafe {
            pthread_setcanceltype(ASYNCHRONOUS, &mut before);
            let outcome =
                sys::from_c(ioctl(node, AwaitEvent::REQUEST.into(), &raw mut asked) as isize);
            pthread_setcanceltype(before, &mut before);
            outcome
        };
        if outcome != Err(RESTART) {
            return outcome.map(|_| size_of::<AwaitEvent>());
        }
    }
}

/// Under gVisor, waits until there is an event.
pub fn wait_in_gvisor(node: c_int) -> Outcome {
    let mut nothing = [0u8; WAIT_LEN];
    // SAFETY: the buffer has that size.
    sys::from_c(unsafe { read(node, &raw mut nothing as usize, WAIT_LEN) })
}

/// Explains an event that says that an address could not be resolved.
///
/// # Safety
/// The command must have succeeded.
pub unsafe fn explain(asked: AwaitEvent) {
    const ADDR_ERROR: i32 = 1;
    let [_, response] = asked.command.as_chunks().0 else {
        return;
    };
    // SAFETY: the worker has just filled the response, which starts with a uid, an id, the event and its status.
    let [_, _, _, event, status] =
        unsafe { (usize::from_ne_bytes(*response) as *const [i32; 5]).read_unaligned() };
    if event == ADDR_ERROR {
        notices::explain(status.wrapping_neg(), 0);
    }
}
