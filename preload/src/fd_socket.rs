//! Receives a descriptor from the worker, the host process that serves a node. A CUSE reply cannot carry one.
//!
//! The worker sends it over a descriptor socket: a socket pair that this library makes for that one request. So threads
//! cannot take each other's descriptors, and nothing stays open.

use core::ffi::c_int;
use core::mem;

use linux_raw_sys::general::{__NR_recvmsg, __NR_socketpair, O_CLOEXEC};
use linux_raw_sys::net::{
    AF_UNIX, MSG_CMSG_CLOEXEC, MSG_DONTWAIT, SOCK_SEQPACKET, cmsghdr, msghdr,
};

use crate::descriptors;
use crate::errno::EMFILE;
use crate::sys::{self, SysResult, syscall};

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
