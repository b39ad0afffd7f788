//! Telling our nodes from other files, and sending them messages.

use core::ffi::c_int;

use abi::{Identify, Message, NODE_MAJOR, NODE_MINORS};

use crate::sys::{self, Outcome, number};
use crate::tunnel;

/// A `struct stat`.
#[repr(transparent)]
pub struct Status([u64; abi::arch::stat::SIZE / 8]);

impl Status {
    pub fn of(descriptor: c_int) -> Outcome<Status> {
        let mut status = Status([0; abi::arch::stat::SIZE / 8]);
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
        let is_character = self.0[abi::arch::stat::MODE / 8] & 0o170_000 == 0o020_000;
        is_character.then_some(self.0[abi::arch::stat::RDEV / 8])
    }

    /// The numbers of its file system and its inode.
    pub fn identity(&self) -> [u64; 2] {
        [self.0[0], self.0[1]]
    }

    pub fn length(&self) -> usize {
        self.0[abi::arch::stat::LENGTH / 8] as usize
    }

    pub fn set_device(&mut self, device: u64) {
        self.0[abi::arch::stat::RDEV / 8] = device;
    }
}

pub fn is_our_number(device: u64) -> bool {
    let major = (device >> 8) & 0xfff;
    let minor = (device & 0xff) | ((device >> 12) & 0xf_ff00);
    major == NODE_MAJOR.into() && NODE_MINORS.contains(&(minor as u32))
}

/// Some versions of runsc report 0:0 for every device that they pass through, so there the path decides.
pub fn is_ours(descriptor: c_int) -> bool {
    let device = Status::of(descriptor)
        .ok()
        .and_then(|status| status.device());
    device.is_some_and(|device| {
        is_our_number(device) || (device == 0 && is_in_our_directory(descriptor))
    })
}

fn is_in_our_directory(node: c_int) -> bool {
    const DIRECTORY: &[u8] = b"/dev/infiniband/";
    const LINKS: &[u8] = b"/proc/self/fd/";
    let mut path = [0u8; 32];
    let digits = (0..node.checked_ilog10().unwrap_or(0) + 1).rev();
    let number =
        digits.map(|place| b'0' + (node.checked_div(10_i32.pow(place)).unwrap_or(0) % 10) as u8);
    path.iter_mut()
        .zip(LINKS.iter().copied().chain(number))
        .for_each(|(slot, byte)| *slot = byte);
    let mut target = [0u8; DIRECTORY.len()];
    // SAFETY: the path ends in a zero, and the kernel cuts the target to the buffer.
    let read = unsafe {
        sys::call(
            number::READLINKAT,
            [
                0,
                path.as_ptr() as usize,
                &raw mut target as usize,
                target.len(),
            ],
        )
    };
    read.is_ok() && target == DIRECTORY
}

pub fn send<M: Message>(node: c_int, mut message: M) -> Outcome<M> {
    if tunnel::is_in_use() {
        return tunnel::send(node, message);
    }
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
