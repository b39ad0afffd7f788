//! Receives the descriptor that a call makes. Each call has a socket pair of its own, so threads cannot
//! take each other's, and nothing stays open.

use core::ffi::c_int;

use abi::Receive;

use crate::sys::{self, Outcome, number};
use crate::{descriptors, gids, node};

const AF_UNIX: usize = 1;
const SOCK_SEQPACKET: usize = 5;
const MSG_DONTWAIT: usize = 0x40;
const MSG_CMSG_CLOEXEC: usize = 0x4000_0000;

/// Repeats an ioctl (`count` 0) or a write, and stores the new descriptor's number in its response.
///
/// # Safety
/// `address` must be a request whose outputs the caller has lent to the kernel.
pub unsafe fn call(node: c_int, address: usize, count: usize) -> Outcome {
    let [theirs, ours] = socket_pair()?;
    let answer = node::send(
        node,
        Receive {
            address: address as u64,
            length: count as u64,
            fd_socket: theirs.into(),
        },
    );
    // Frees the lowest number, which is the one that the kernel would have given.
    sys::close(theirs);
    let stored = answer.and_then(|place| {
        if place.length != 0 {
            let descriptor = receive(ours)?;
            // SAFETY: the caller's promise.
            unsafe {
                store(descriptor, place.address, place.length);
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

/// # Safety
/// `address` must be writable for `width` bytes, which is 4 or 8.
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

fn socket_pair() -> Outcome<[c_int; 2]> {
    let create = || {
        let mut pair = [0; 2];
        // SAFETY: the kernel writes two ints.
        unsafe {
            sys::call(
                number::SOCKETPAIR,
                [
                    AF_UNIX,
                    SOCK_SEQPACKET | sys::O_CLOEXEC,
                    0,
                    &raw mut pair as usize,
                ],
            )
        }?;
        Ok(pair)
    };
    descriptors::with_one_to_spare(create)
}

fn receive(socket: c_int) -> Outcome<c_int> {
    /// A `cmsghdr` with one descriptor.
    #[derive(Default)]
    #[repr(C)]
    struct Rights {
        length: usize,
        level: c_int,
        kind: c_int,
        descriptor: c_int,
    }

    let mut rights = Rights::default();
    // A `msghdr` with no name and no data.
    let mut header = [0, 0, 0, 0, &raw mut rights as usize, size_of::<Rights>(), 0];
    // SAFETY: the header points at nothing but `rights`.
    unsafe {
        sys::call(
            number::RECVMSG,
            [
                socket as usize,
                &raw mut header as usize,
                MSG_DONTWAIT | MSG_CMSG_CLOEXEC,
            ],
        )
    }?;
    // With no number free, the kernel drops the descriptor and delivers no control message.
    if rights.length == 0 {
        Err(sys::EMFILE)
    } else {
        Ok(rights.descriptor)
    }
}
