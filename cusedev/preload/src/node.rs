//! Telling our nodes from other files, and sending them messages.

use core::ffi::c_int;

use messages::{Identify, Message, NODE_MAJOR, NODE_MINORS};

use crate::sys::{self, Outcome, number};

/// A `struct stat`.
#[repr(transparent)]
pub struct Status([u64; arch::stat::SIZE / 8]);

impl Status {
    fn of(descriptor: c_int) -> Outcome<Status> {
        let mut status = Status([0; arch::stat::SIZE / 8]);
        // SAFETY: the buffer has the size of the struct.
        unsafe {
            sys::call(
                number::FSTAT,
                [descriptor as usize, &raw mut status as usize],
            )
        }?;
        Ok(status)
    }

    /// The number of a character device.
    pub fn device(&self) -> Option<u64> {
        let is_character = self.0[arch::stat::MODE / 8] & 0o170_000 == 0o020_000;
        is_character.then_some(self.0[arch::stat::RDEV / 8])
    }

    pub fn set_device(&mut self, device: u64) {
        self.0[arch::stat::RDEV / 8] = device;
    }
}

pub fn is_our_number(device: u64) -> bool {
    let major = (device >> 8) & 0xfff;
    let minor = (device & 0xff) | ((device >> 12) & 0xf_ff00);
    major == NODE_MAJOR.into() && NODE_MINORS.contains(&(minor as u32))
}

pub fn is_ours(descriptor: c_int) -> bool {
    Status::of(descriptor)
        .ok()
        .and_then(|status| status.device())
        .is_some_and(is_our_number)
}

pub fn send<M: Message>(node: c_int, mut message: M) -> Outcome<M> {
    // SAFETY: the request's number carries the size of the message, and the kernel copies that much.
    unsafe {
        sys::call(
            number::IOCTL,
            [
                node as usize,
                M::REQUEST as usize,
                &raw mut message as usize,
            ],
        )
    }?;
    Ok(message)
}

/// Returns the host's device number. Attaches only if this program opened the node itself, which
/// close-on-exec shows: a set-uid program that inherits it must not have its writes interpreted.
pub fn identify(node: c_int) -> Outcome<u64> {
    const F_GETFD: usize = 1;
    // SAFETY: takes no pointer.
    let close_on_exec = unsafe { sys::call(number::FCNTL, [node as usize, F_GETFD]) }? & 1;
    send(
        node,
        Identify {
            attach: close_on_exec as u64,
            host_device: 0,
        },
    )
    .map(|answer| answer.host_device)
}
