//! Sends a request together with the memory around it. libibverbs builds a call on its stack, beside the
//! buffers that it names, so this mostly spares the worker reaching into the process.

use core::ffi::{c_int, c_ulong};
use core::ops::Range;
use core::ptr;

use abi::{Message, Packed};

use crate::sys::{self, Outcome};

/// Makes `RDMA_VERBS_IOCTL` by `ioctl`, which takes a request number and an argument.
pub fn call(argument: usize, ioctl: impl Fn(c_ulong, usize) -> Outcome) -> Outcome {
    let plain = || ioctl(sys::RDMA_VERBS_IOCTL.into(), argument);
    let mut packed = Packed::default();
    let bytes = packed.bytes.as_flattened_mut();
    let Some(piece) = piece_around(argument, bytes.len()) else {
        return plain();
    };
    // SAFETY: our callers' frames, and no more than fits.
    unsafe { ptr::copy_nonoverlapping(piece.start as *const u8, bytes.as_mut_ptr(), piece.len()) };
    packed.argument = argument as u64;
    packed.address = piece.start as u64;
    packed.length = piece.len() as u32;
    match ioctl(Packed::REQUEST.into(), &raw mut packed as usize) {
        // The host's own node.
        Err(sys::ENOTTY) => return plain(),
        sent => sent?,
    };
    let changed = packed
        .changed
        .iter()
        .map(|[start, end]| usize::from(*start)..usize::from(*end));
    for run in changed.take_while(|run| !run.is_empty() && run.end <= piece.len()) {
        let output = packed.bytes.as_flattened().as_ptr().wrapping_add(run.start);
        // SAFETY: part of what was copied above, which the request names as an output.
        unsafe {
            ptr::copy_nonoverlapping(output, (piece.start + run.start) as *mut u8, run.len())
        };
    }
    match packed.errno as c_int {
        0 => Ok(0),
        errno => Err(errno),
    }
}

/// The part of the stack that holds the request, and as many of its buffers as fit in `most` bytes.
pub fn piece_around(request: usize, most: usize) -> Option<Range<usize>> {
    const HEADER: usize = 24;
    const SLOT: usize = 16;
    // SAFETY: our caller's frame. A request starts with its length.
    let length =
        sys::is_on_stack(request).then(|| unsafe { (request as *const u16).read_unaligned() });
    let length = length
        .map(usize::from)
        .filter(|length| (HEADER..=most).contains(length))?;
    let mut piece = request..request + length;
    for index in 0..(length - HEADER) / SLOT {
        // SAFETY: within that length.
        let [head, data] =
            unsafe { ((request + HEADER + index * SLOT) as *const [usize; 2]).read_unaligned() };
        // A value that travels in its slot may look like a buffer. That costs only room.
        let wider = piece.start.min(data)..piece.end.max(data.saturating_add(head >> 16 & 0xffff));
        if sys::is_on_stack(data) && wider.len() <= most {
            piece = wider;
        }
    }
    Some(piece)
}
