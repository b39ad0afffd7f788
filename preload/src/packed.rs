//! Sends a verbs request or a `write` together with the stack memory around it, as an `abi::Packed` ioctl.
//!
//! The copy usually holds every buffer that the request names, so the worker, the host process that serves the node,
//! need not read or write this process's memory.

use core::ffi::{c_int, c_ulong};
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr;

use abi::Packed;
use abi::cast::low_u32;
use abi::verbs::RDMA_VERBS_IOCTL;

use crate::errno::ENOTTY;
use crate::sys::{self, SysResult};
use crate::{mailbox, message, node, stack};

/// Makes the `RDMA_VERBS_IOCTL` call at `request`, packed if it can be. `ioctl` takes a request code and an argument.
///
/// # Safety
/// `request` must keep the contract of a request, which [`stack`] states.
pub unsafe fn call(
    node: c_int,
    request: usize,
    ioctl: impl Fn(c_ulong, usize) -> SysResult,
) -> SysResult {
    // SAFETY: the caller's promise.
    let range = unsafe { stack::range_of(request, 0) };
    let packed = Packed {
        argument: request as u64,
        ..Packed::default()
    };
    // SAFETY: the range is readable and writable, and fits.
    match (!range.is_empty()).then(|| unsafe { exchange(node, &packed, range, &ioctl) }) {
        Some(Ok(answer)) => result_of(&answer),
        // With `ENOTTY`, the file is not one of our nodes. It may be the host's own.
        None | Some(Err(ENOTTY)) => ioctl(RDMA_VERBS_IOCTL.into(), request),
        Some(Err(errno)) => Err(errno),
    }
}

/// Whether a `write` is a command on the stack, for one of our nodes.
pub fn is_command(descriptor: c_int, buffer: usize, count: usize) -> bool {
    stack::holds_command(buffer, count) && node::is_ours(descriptor)
}

/// Writes a command to one of our nodes. `ioctl` takes a request code and an argument for that node. With `may_wait`,
/// a request for an rdma_cm event waits for one.
///
/// # Safety
/// The command must keep the contract of a command, which [`stack`] states.
pub unsafe fn write(
    node: c_int,
    buffer: usize,
    count: usize,
    may_wait: bool,
    ioctl: impl Fn(c_ulong, usize) -> SysResult,
) -> SysResult {
    let packed = Packed {
        argument: buffer as u64,
        count: low_u32(count as u64),
        // A set-uid program that inherited the descriptor must not have its writes interpreted.
        is_own_node: sys::is_close_on_exec(node)?.into(),
        may_wait: may_wait.into(),
        ..Packed::default()
    };
    // SAFETY: the caller's promise. The range is readable, fits, and is writable where the command has its response.
    result_of(&unsafe {
        exchange(
            node,
            &packed,
            stack::range_of_command(buffer, count, Packed::CAPACITY),
            ioctl,
        )
    }?)
}

/// Sends `packed` with a copy of `range`, copies the outputs back, and returns the answer. It is never inlined, since
/// its large frame would put the request's buffers out of [reach](stack::is_near).
///
/// # Safety
/// `range` must be readable, no longer than [`Packed::CAPACITY`], and writable wherever the request has an output.
#[inline(never)]
pub unsafe fn exchange(
    node: c_int,
    packed: &Packed,
    range: Range<usize>,
    ioctl: impl Fn(c_ulong, usize) -> SysResult,
) -> SysResult<Packed> {
    let mut message = MaybeUninit::<[u64; abi::mailbox::CAPACITY / 8]>::uninit();
    let head = message.as_mut_ptr().cast::<Packed>();
    // SAFETY: the caller's promise. The message has room for the head and the copy, and only those are read.
    unsafe {
        let copy = head.add(1).cast::<u8>();
        head.write(Packed {
            nonce: message::nonce(),
            address: range.start as u64,
            ..*packed
        });
        ptr::copy_nonoverlapping(range.start as *const u8, copy, range.len());
        mailbox::send(node, head, range.len(), || {
            ioctl(Packed::request(range.len()).into(), head as usize)
        })?;
        let changed =
            ((*head).changed.iter()).map(|[start, end]| usize::from(*start)..usize::from(*end));
        for run in changed.take_while(|run| !run.is_empty() && run.end <= range.len()) {
            ptr::copy_nonoverlapping(
                copy.add(run.start),
                (range.start + run.start) as *mut u8,
                run.len(),
            );
        }
        Ok(*head)
    }
}

/// The result of the call that an answered [`Packed`] stands for.
pub fn result_of(answer: &Packed) -> SysResult {
    match answer.errno {
        0 => Ok(answer.count as usize),
        errno => Err(errno),
    }
}
