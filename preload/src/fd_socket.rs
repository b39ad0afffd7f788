//! Receives the descriptor that a verbs call creates, which a CUSE reply cannot carry.
//!
//! The worker, the host process that serves the node, sends it over a descriptor socket: a socket pair that this
//! library makes for that one call. So threads cannot take each other's descriptors, and nothing stays open.

use core::ffi::c_int;
use core::mem;
use core::ops::Range;

use abi::Receive;
use linux_raw_sys::general::{__NR_recvmsg, __NR_socketpair, O_CLOEXEC};
use linux_raw_sys::net::{
    AF_UNIX, MSG_CMSG_CLOEXEC, MSG_DONTWAIT, SOCK_SEQPACKET, cmsghdr, msghdr,
};

use crate::errno::EMFILE;
use crate::sys::{self, SysResult, syscall};
use crate::{descriptors, gids, message, packed};

/// Repeats an ioctl (`count` 0) or a write with a descriptor socket, and stores the new descriptor's number in the
/// call's response. Returns `count`.
///
/// # Safety
/// `address` must be a request whose outputs the caller has lent to the kernel, and must keep the contract that
/// [`crate::stack`] states.
pub unsafe fn call(node: c_int, address: usize, count: usize) -> SysResult {
    // SAFETY: the caller's promise.
    unsafe { call_with(node, address, count, packed::range_of(address, count)) }
}

/// Does what [`call`] does, with a copy of `range`. It is never inlined, since its large frame would put the request out
/// of [reach](crate::stack::is_near).
///
/// # Safety
/// As for [`call`]. `range` must be the request's [`packed::range_of`].
#[inline(never)]
unsafe fn call_with(node: c_int, address: usize, count: usize, range: Range<usize>) -> SysResult {
    let [theirs, ours] = descriptors::with_one_to_spare(socket_pair)?;
    let mut wrapped = Receive {
        fd_socket: theirs.into(),
        ..Receive::default()
    };
    (wrapped.call.argument, wrapped.call.count) =
        (address as u64, u32::try_from(count).unwrap_or(u32::MAX));
    // SAFETY: the range is readable, and fits.
    unsafe { packed::copy_in(&mut wrapped.call, &range) };
    let answer = message::send(node, wrapped);
    // Closing this end first frees the lowest number, which is the one that the call would have returned without the
    // proxy.
    sys::close(theirs);
    let stored = answer.and_then(|answer| {
        // SAFETY: the caller's promise.
        unsafe { packed::copy_out(&answer.call, &range) };
        if answer.width != 0 {
            let descriptor = receive(ours)?;
            // SAFETY: the worker has read the request, and names a place among its outputs.
            unsafe {
                store(descriptor, answer.place, answer.width);
                if count == 0 {
                    gids::note_descriptor(node, address, descriptor);
                }
            }
        }
        Ok(count)
    });
    sys::close(ours);
    stored
}

/// Stores a descriptor's number as an integer of `width` bytes, which is 4 or 8.
///
/// # Safety
/// `address` must be writable for `width` bytes.
unsafe fn store(descriptor: c_int, address: u64, width: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        if width == 8 {
            (address as *mut i64).write_unaligned(descriptor.into());
        } else {
            (address as *mut i32).write_unaligned(descriptor);
        }
    }
}

fn socket_pair() -> SysResult<[c_int; 2]> {
    let mut pair = [0; 2];
    // SAFETY: the kernel writes two ints. `SOCK_CLOEXEC` is defined as `O_CLOEXEC`.
    unsafe {
        syscall!(
            __NR_socketpair,
            AF_UNIX,
            SOCK_SEQPACKET | O_CLOEXEC,
            0,
            &raw mut pair
        )
    }?;
    Ok(pair)
}

/// Takes the descriptor that the worker has already sent on the socket.
fn receive(socket: c_int) -> SysResult<c_int> {
    /// An `SCM_RIGHTS` control message with one descriptor.
    #[repr(C)]
    struct Rights {
        header: cmsghdr,
        descriptor: c_int,
    }

    // SAFETY: zeros are valid for both structs.
    let (mut rights, mut message): (Rights, msghdr) = unsafe { mem::zeroed() };
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights>();
    // SAFETY: the message points to nothing but `rights`.
    unsafe {
        syscall!(
            __NR_recvmsg,
            socket,
            &raw mut message,
            MSG_DONTWAIT | MSG_CMSG_CLOEXEC
        )
    }?;
    match rights.header.cmsg_len {
        // With no number free, the kernel drops the descriptor and delivers no control message.
        0 => Err(EMFILE),
        _ => Ok(rights.descriptor),
    }
}
