//! Sends a verbs request or a `write` together with the stack memory around it, as an `abi::Packed` ioctl.
//!
//! The copy usually holds every buffer that the request names, so the worker, the host process that serves the node,
//! need not read or write this process's memory.

use core::ffi::{c_int, c_ulong};
use core::ops::Range;
use core::ptr;

use abi::cast::low_u32;
use abi::verbs::RDMA_VERBS_IOCTL;
use abi::{Message, Packed};

use crate::errno::ENOTTY;
use crate::sys::{self, SysResult};
use crate::{message, node, stack};

/// The most bytes that are copied.
const CAPACITY: usize = size_of::<Packed>() - core::mem::offset_of!(Packed, bytes);
/// The sizes of the commands that librdmacm and the soft devices' drivers write.
const COMMAND_SIZES: Range<usize> = 16..CAPACITY / 2;

/// Makes the `RDMA_VERBS_IOCTL` call at `request`, packed if it can be. `ioctl` takes a request code and an argument.
///
/// # Safety
/// `request` must keep the contract of a request, which [`stack`] states.
pub unsafe fn call(request: usize, ioctl: impl Fn(c_ulong, usize) -> SysResult) -> SysResult {
    // SAFETY: the caller's promise.
    let range = unsafe { range_of(request, 0) };
    // SAFETY: the range is readable and writable, and fits.
    match (!range.is_empty()).then(|| unsafe { call_with(request, range, &ioctl) }) {
        Some(Ok(result)) => result,
        // With `ENOTTY`, the file is not one of our nodes. It may be the host's own.
        None | Some(Err(ENOTTY)) => ioctl(RDMA_VERBS_IOCTL.into(), request),
        Some(Err(errno)) => Err(errno),
    }
}

/// Sends a request with a copy of `range`. The inner result is the call's. It is never inlined, since its large frame
/// would put the request's buffers out of [reach](stack::is_near).
///
/// # Safety
/// As for [`exchange`].
#[inline(never)]
unsafe fn call_with(
    request: usize,
    range: Range<usize>,
    ioctl: impl Fn(c_ulong, usize) -> SysResult,
) -> SysResult<SysResult> {
    let mut packed = Packed {
        argument: request as u64,
        ..Packed::default()
    };
    // SAFETY: the caller's promise.
    unsafe {
        exchange(&mut packed, range, |message| {
            ioctl(Packed::REQUEST.into(), message)
        })
    }?;
    Ok(result_of(&packed, 0))
}

/// Whether a `write` is a command on the stack, for one of our nodes.
pub fn is_command(descriptor: c_int, buffer: usize, count: usize) -> bool {
    is_on_stack(buffer, count) && node::is_ours(descriptor)
}

fn is_on_stack(buffer: usize, count: usize) -> bool {
    COMMAND_SIZES.contains(&count) && stack::is_near(buffer)
}

/// Writes a command to one of our nodes. `ioctl` sends the [`Packed`] at an address to that node. With `may_wait`, a
/// request for an rdma_cm event waits for one.
///
/// # Safety
/// The command must keep the contract of a command, which [`stack`] states.
pub unsafe fn write(
    node: c_int,
    buffer: usize,
    count: usize,
    may_wait: bool,
    ioctl: impl FnOnce(usize) -> SysResult,
) -> SysResult {
    let mut packed = Packed {
        argument: buffer as u64,
        count: low_u32(count as u64),
        // A set-uid program that inherited the descriptor must not have its writes interpreted.
        is_own_node: sys::is_close_on_exec(node)?.into(),
        may_wait: may_wait.into(),
        ..Packed::default()
    };
    // SAFETY: the caller's promise. The range is readable, fits, and is writable where the command has its response.
    unsafe {
        exchange(
            &mut packed,
            stack::range_of_command(buffer, count, CAPACITY),
            ioctl,
        )
    }?;
    result_of(&packed, count)
}

/// Copies `range` into `packed`, has `ioctl` send that, and copies the outputs back.
///
/// # Safety
/// `range` must be readable, no longer than [`CAPACITY`], and writable wherever the request has an output.
unsafe fn exchange(
    packed: &mut Packed,
    range: Range<usize>,
    ioctl: impl FnOnce(usize) -> SysResult,
) -> SysResult<()> {
    // SAFETY: the caller's promise.
    unsafe { copy_in(packed, &range) };
    ioctl(&raw mut *packed as usize)?;
    // SAFETY: the caller's promise.
    unsafe { copy_out(packed, &range) };
    Ok(())
}

/// Returns the memory to send with an ioctl (`count` 0) or a `write`. It is empty unless that lies on the stack.
///
/// # Safety
/// `address` must keep the contract of a request or of a command, which [`stack`] states.
pub unsafe fn range_of(address: usize, count: usize) -> Range<usize> {
    // SAFETY: the caller's promise.
    let range = unsafe {
        match count {
            0 => stack::range_around(address, CAPACITY),
            _ => is_on_stack(address, count)
                .then(|| stack::range_of_command(address, count, CAPACITY)),
        }
    };
    range.unwrap_or(address..address)
}

/// Copies `range` into `packed`, and adds the program's nonce.
///
/// # Safety
/// `range` must be readable, and no longer than [`CAPACITY`].
pub unsafe fn copy_in(packed: &mut Packed, range: &Range<usize>) {
    // SAFETY: the caller's promise.
    unsafe {
        ptr::copy_nonoverlapping(
            range.start as *const u8,
            packed.bytes.as_mut_ptr().cast(),
            range.len(),
        )
    };
    packed.nonce = message::nonce();
    packed.address = range.start as u64;
    packed.length = low_u32(range.len() as u64);
}

/// Copies the outputs of an answered `packed` back to `range`.
///
/// # Safety
/// `range` must be the one that was copied in, and writable wherever the request has an output.
pub unsafe fn copy_out(packed: &Packed, range: &Range<usize>) {
    let changed =
        (packed.changed.iter()).map(|[start, end]| usize::from(*start)..usize::from(*end));
    for run in changed.take_while(|run| !run.is_empty() && run.end <= range.len()) {
        let output = packed.bytes.as_flattened().as_ptr().wrapping_add(run.start);
        // SAFETY: the run is within the range, and the request names it as an output.
        unsafe {
            ptr::copy_nonoverlapping(output, (range.start + run.start) as *mut u8, run.len())
        };
    }
}

/// The result of the call that an answered [`Packed`] stands for.
fn result_of(packed: &Packed, success: usize) -> SysResult {
    match packed.errno {
        0 => Ok(success),
        errno => Err(errno),
    }
}
