//! Makes a verbs call that creates a descriptor, such as a completion channel, and puts its number in the response.

use core::ffi::c_int;

use abi::Packed;
use abi::verbs::IoctlHeader;
use linux_raw_sys::general::__NR_ioctl;

use crate::sys::{SysResult, syscall};
use crate::{fd_socket, gids, packed, stack};

/// Makes an ioctl (`count` 0) or a write with a descriptor socket, and stores the new descriptor's number in the
/// call's response. Returns `count`.
///
/// # Safety
/// `address` must be a request whose outputs the caller has lent to the kernel, and must keep the contract that
/// [`stack`] states.
pub unsafe fn call(node: c_int, address: usize, count: usize) -> SysResult {
    // SAFETY: the caller's promise.
    let range = unsafe { stack::range_of(address, count) };
    let mut answer = Packed::default();
    let descriptor = fd_socket::receive_from(|fd_socket| {
        let packed = Packed {
            argument: address as u64,
            count: u32::try_from(count).unwrap_or(u32::MAX),
            fd_socket,
            has_fd_socket: 1,
            ..answer
        };
        // SAFETY: the request code carries the size of the message.
        let ioctl =
            |request, message: usize| unsafe { syscall!(__NR_ioctl, node, request, message) };
        // SAFETY: the caller's promise. The range is readable, and fits.
        answer = unsafe { packed::exchange(node, &packed, range, ioctl) }?;
        packed::result_of(&answer).map(|_| answer.width != 0)
    })?;
    if let Some(descriptor) = descriptor {
        // SAFETY: the worker has read the request, and names a place among its outputs.
        unsafe {
            store(descriptor, answer.place, answer.width);
            if count == 0 {
                gids::note_descriptor(node, address, descriptor);
            }
        }
    }
    Ok(count)
}

/// Whether a verbs request is the one for a file of asynchronous events, which every open of a device makes.
///
/// # Safety
/// `request` must keep the contract of a request, which [`stack`] states.
pub unsafe fn is_expected(request: usize) -> bool {
    /// `UVERBS_OBJECT_ASYNC_EVENT`, whose only method makes such a file.
    const ASYNC_EVENT: u16 = 16;
    // SAFETY: the caller's promise.
    stack::is_near(request)
        && unsafe { (request as *const IoctlHeader).read_unaligned() }.object_id == ASYNC_EVENT
}

/// Stores a descriptor's number as an integer of `width` bytes, which is 4 or 8.
///
/// # Safety
/// `address` must be writable for `width` bytes.
unsafe fn store(descriptor: c_int, address: u64, width: u32) {
    // SAFETY: the caller's promise.
    unsafe {
        if width == 8 {
            (address as *mut i64).write_unaligned(descriptor.into());
        } else {
            (address as *mut i32).write_unaligned(descriptor);
        }
    }
}
