//! Sends a verbs request together with the stack memory around it, as an `abi::Packed` ioctl.
//!
//! The copy usually holds every buffer that the request names, so the worker, the host process that serves the node,
//! need not read or write this process's memory.

use core::ffi::c_ulong;
use core::ptr;

use abi::cast::low_u32;
use abi::verbs::RDMA_VERBS_IOCTL;
use abi::{Message, Packed};

use crate::errno::ENOTTY;
use crate::stack;
use crate::sys::SysResult;

/// Makes the `RDMA_VERBS_IOCTL` call at `request`, packed if it can be. `ioctl` takes a request code and an argument.
///
/// # Safety
/// `request` must keep the contract of a request, which [`stack`] states.
pub unsafe fn call(request: usize, ioctl: impl Fn(c_ulong, usize) -> SysResult) -> SysResult {
    let unpacked = || ioctl(RDMA_VERBS_IOCTL.into(), request);
    let mut packed = Packed::default();
    let bytes = packed.bytes.as_flattened_mut();
    // SAFETY: the caller's promise.
    let Some(range) = (unsafe { stack::range_around(request, bytes.len()) }) else {
        return unpacked();
    };
    // SAFETY: the range is readable, and no longer than `bytes`.
    unsafe { ptr::copy_nonoverlapping(range.start as *const u8, bytes.as_mut_ptr(), range.len()) };
    packed.argument = request as u64;
    packed.address = range.start as u64;
    packed.length = low_u32(range.len() as u64);
    match ioctl(Packed::REQUEST.into(), &raw mut packed as usize) {
        // The file is not one of our nodes. It may be the host's own.
        Err(ENOTTY) => return unpacked(),
        sent => sent?,
    };
    let changed = packed
        .changed
        .iter()
        .map(|[start, end]| usize::from(*start)..usize::from(*end));
    for run in changed.take_while(|run| !run.is_empty() && run.end <= range.len()) {
        let output = packed.bytes.as_flattened().as_ptr().wrapping_add(run.start);
        // SAFETY: the run is within the range, and the request names it as an output.
        unsafe {
            ptr::copy_nonoverlapping(output, (range.start + run.start) as *mut u8, run.len())
        };
    }
    match packed.errno {
        0 => Ok(0),
        errno => Err(errno),
    }
}
