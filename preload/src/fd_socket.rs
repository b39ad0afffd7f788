//! Receives the descriptor that a verbs call creates, which a CUSE reply cannot carry.
//!
//! The worker, the host process that serves the node, sends it over a descriptor socket: a socket pair that this
//! library makes for that one call. So threads cannot take each other's descriptors, and nothing stays open.

use core::ffi::c_int;
use core::mem;

use abi::Packed;
use abi::verbs::IoctlHeader;
use linux_raw_sys::general::{__NR_ioctl, __NR_recvmsg, __NR_socketpair, O_CLOEXEC};
use linux_raw_sys::net::{
    AF_UNIX, MSG_CMSG_CLOEXEC, MSG_DONTWAIT, SOCK_SEQPACKET, cmsghdr, msghdr,
};

use crate::errno::EMFILE;
use crate::sys::{self, SysResult, syscall};
use crate::{descriptors, gids, packed, stack};

/// Repeats an ioctl (`count` 0) or a write with a descriptor socket, and stores the new descriptor's number in the
/// call's response. Returns `count`.
///
/// # Safety
/// `address` must be a request whose outputs the caller has lent to the kernel, and must keep the contract that
/// [`crate::stack`] states.
pub unsafe fn call(node: c_int, address: usize, count: usize) -> SysResult {
    // SAFETY: the caller's promise.
    let range = unsafe { packed::range_of(address, count) };
    let mut answer = Packed::default();
    let descriptor = receive_from(|fd_socket| {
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

/// Makes a descriptor socket and gives it to `ask`, which returns whether the worker has sent a descriptor on it.
pub fn receive_from(ask: impl FnOnce(c_int) -> SysResult<bool>) -> SysResult<Option<c_int>> {
    let [theirs, ours] = descriptors::with_one_to_spare(socket_pair)?;
    let is_sent = ask(theirs);
    // Closing this end first frees the lowest number, which is the one that a call would have returned without the
    // proxy.
    sys::close(theirs);
    let received = is_sent.and_then(|is_sent| is_sent.then(|| receive(ours)).transpose());
    sys::close(ours);
    received
}

/// Whether a verbs request is the one for a file of asynchronous events, which every open of a device makes.
///
/// # Safety
/// `request` must keep the contract of a request, which [`crate::stack`] states.
pub unsafe fn is_sure_to_be_needed(request: usize) -> bool {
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
