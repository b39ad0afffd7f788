//! Finds the part of the caller's stack that holds a verbs request and its buffers.
//!
//! libibverbs builds each request on its stack, beside the buffers that it names. The preload (this library) copies
//! that memory directly, since asking the kernel whether it is mapped would cost a system call for each verbs call.
//!
//! # The contract of a request
//!
//! Whoever calls the `ioctl` hook with `RDMA_VERBS_IOCTL` promises this, and libibverbs keeps it:
//!
//! - If the request starts less than a page above the hook's stack frame, it is readable and writable for its
//!   header and for the length that the header states.
//! - So is each buffer of more than `INLINE_LEN` bytes that such a request names and that starts there too.
//!
//! # The contract of a command
//!
//! Whoever writes to one of our nodes promises this, and libibverbs and librdmacm keep it:
//!
//! - The bytes that are written are readable.
//! - If they and the response that they name both start less than a page above the hook's stack frame, the response is
//!   readable and writable for the length that the header states.
//!
//! Nothing is promised of any other address. The preload leaves those to the worker, the host process that serves the
//! node, which fails a bad one with `EFAULT`.

use core::ops::Range;

use abi::Packed;
use abi::cast::{low_u16, low_u32, to_usize};
use abi::verbs::{INLINE_LEN, IoctlAttr, IoctlHeader};

use crate::sys::SMALLEST_PAGE;

/// The sizes of the commands that librdmacm and the soft devices' drivers write.
const COMMAND_SIZES: Range<usize> = 16..480;

/// Whether the address is less than a page above the current stack frame, where the contract of a request applies.
/// That alone does not prove that the address is mapped.
#[inline(always)]
pub fn is_near(address: usize) -> bool {
    let here = 0u8;
    address.wrapping_sub(&raw const here as usize) < SMALLEST_PAGE
}

/// Whether a `write` has the size of a command, and its bytes lie on the stack.
pub fn holds_command(buffer: usize, count: usize) -> bool {
    COMMAND_SIZES.contains(&count) && is_near(buffer)
}

/// Returns the memory to send with an ioctl (`count` 0) or a `write`. It is empty unless that lies on the stack.
///
/// # Safety
/// `address` must keep the contract of a request or of a command, which this module's header states.
pub unsafe fn range_of(address: usize, count: usize) -> Range<usize> {
    // SAFETY: the caller's promise.
    let range = unsafe {
        match count {
            0 => range_around(address, Packed::CAPACITY),
            _ => holds_command(address, count)
                .then(|| range_of_command(address, count, Packed::CAPACITY)),
        }
    };
    range.unwrap_or(address..address)
}

/// Returns a readable and writable range of at most `limit` bytes that holds the request, and as many of its buffers
/// as fit. Returns `None` if the request is not [near](is_near), or does not fit.
///
/// # Safety
/// `request` must keep the contract of a request, which this module's header states.
pub unsafe fn range_around(request: usize, limit: usize) -> Option<Range<usize>> {
    // SAFETY: the caller's promise.
    let header =
        is_near(request).then(|| unsafe { (request as *const IoctlHeader).read_unaligned() })?;
    let length = usize::from(header.length);
    let count = length
        .checked_sub(size_of::<IoctlHeader>())
        .filter(|_| length <= limit)?
        / size_of::<IoctlAttr>();
    let first = (request + size_of::<IoctlHeader>()) as *const IoctlAttr;
    // SAFETY: these attributes lie within the request's length.
    let attrs = (0..count).map(|index| unsafe { first.add(index).read_unaligned() });
    let near = attrs.filter(|attr| is_near(to_usize(attr.data)));
    Some(near.fold(request..request + length, |range, attr| {
        widen(range, &attr, limit)
    }))
}

/// Returns a readable range of at most `limit` bytes that holds a command, and its response if that is near and fits.
///
/// # Safety
/// The command must keep the contract of a command, which this module's header states. `count` is from 16 to `limit`.
pub unsafe fn range_of_command(command: usize, count: usize, limit: usize) -> Range<usize> {
    // A command starts with its number, and the sizes of its input and output. The address of its response comes next,
    // except in rdma_cm's command 0, `CREATE_ID`.
    // SAFETY: the caller's promise.
    let word = |index: usize| unsafe { (command as *const u64).add(index).read_unaligned() };
    let (header, range) = (word(0), command..command + count);
    let data = word(1 + usize::from(low_u32(header) == 0 && count >= 24));
    // rdma_cm counts bytes. Verbs count 4-byte words, but their only frequent command, the doorbell, has just one.
    let len = match low_u16(header >> 48) {
        0 => return range,
        len => len.max(4),
    };
    match is_near(command) && is_near(to_usize(data)) {
        true => widen(
            range,
            &IoctlAttr {
                data,
                len,
                ..IoctlAttr::default()
            },
            limit,
        ),
        false => range,
    }
}

/// Widens an accessible range to hold the buffer of an attribute whose `data` is near, if that is safe and fits.
///
/// The gap between the two is shorter than a page, so each of its bytes shares a page with one of them.
fn widen(range: Range<usize>, attr: &IoctlAttr, limit: usize) -> Range<usize> {
    let (start, len) = (to_usize(attr.data), usize::from(attr.len));
    let wider = range.start.min(start)..range.end.max(start + len);
    // Short `data` may be a value that only looks like an address, so the contract does not cover it. It is taken
    // only if it lies between our own frame and the end of the range's last page, all of which is mapped.
    let is_mapped = len > INLINE_LEN || wider.end <= range.end.next_multiple_of(SMALLEST_PAGE);
    if is_mapped && wider.len() <= limit {
        wider
    } else {
        range
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attr(data: u64, len: u16) -> IoctlAttr {
        IoctlAttr {
            data,
            len,
            ..IoctlAttr::default()
        }
    }

    #[test]
    fn a_buffer_is_included_if_it_fits() {
        assert_eq!(
            widen(0x1f00..0x1f40, &attr(0x2000, 0x20), 0x120),
            0x1f00..0x2020
        );
        assert_eq!(
            widen(0x1f00..0x1f40, &attr(0x2000, 0x21), 0x120),
            0x1f00..0x1f40
        );
        assert_eq!(
            widen(0x1f00..0x1f40, &attr(0x1e80, 0x20), 0x120),
            0x1e80..0x1f40
        );
    }

    #[test]
    fn a_value_that_looks_like_an_address_never_adds_a_page() {
        assert_eq!(widen(0x1f00..0x1f40, &attr(0x1ff8, 8), 960), 0x1f00..0x2000);
        assert_eq!(widen(0x1f00..0x1f40, &attr(0x1ffc, 8), 960), 0x1f00..0x1f40);
    }

    #[test]
    fn a_wild_request_is_not_read() {
        for request in [0, 8, usize::MAX] {
            // SAFETY: the contract promises nothing of an address that is not near.
            assert_eq!(unsafe { range_around(request, 960) }, None);
        }
    }
}
