//! The ioctls that the preload (our library in the sandbox) sends to a node, for what CUSE cannot carry.
//!
//! Each is one struct, which the worker (the host process that serves the node) overwrites with its answer. A field
//! marked "Answer" is set by the worker. Byte buffers are nested arrays because `Default` stops at 32 elements.
//!
//! A *nonce* is a random number that the preload draws once in each program. It spares the worker finding out at each
//! call whether the process has called `exec`. With 0, the worker does find out.

use crate::cast::{low_u32, to_usize};
use crate::plain;

/// Where the 14 bits of its argument's size lie in a request code.
const SIZE_SHIFT: u32 = 16;

/// The argument of one of the preload's ioctls.
pub trait Message: Sized {
    /// The ioctl's number within `RDMA_IOCTL_MAGIC`, well above those that the kernel uses.
    const NUMBER: u32;
    /// The ioctl's request code: `_IOWR(RDMA_IOCTL_MAGIC, NUMBER, Self)`.
    const REQUEST: u32 =
        (3 << 30) | (low_u32(size_of::<Self>() as u64) << SIZE_SHIFT) | (0x1b << 8) | Self::NUMBER;
}

plain! {
    /// Asks which of the host's device nodes this one stands for.
    pub struct Identify {
        /// Not 0 to attach the calling program: the worker follows pointers in its writes from now on.
        pub attach: u64,
        /// Answer: the host node's `st_rdev`.
        pub host_device: u64,
        /// The program's nonce.
        pub nonce: u64,
    }
}

plain! {
    /// Offers a child that shares the caller's address space. The worker clones a delegate from it: a task that makes
    /// system calls in that address space for the worker.
    pub struct Adopt {
        /// The child's pid as the caller sees it, or 0 if the caller could make none. Answer: the delegate's pid,
        /// which the caller must reap when it ends, or 0 if no delegate was made.
        pub pid: u64,
    }
}

plain! {
    /// Offers a child from which the worker makes a ringer: a task that may only ring this node's doorbells.
    pub struct Ring {
        /// The child's pid as the caller sees it. Answer: the ringer's pid.
        pub pid: u64,
        /// The address of the function in which the ringer starts.
        pub entry: u64,
        /// The ringer's initial stack pointer.
        pub stack: u64,
        /// The second argument of `entry`. The kernel clears the 32 bits at this address when the ringer ends.
        pub state: u64,
        /// Answer: the ringer's descriptor for the open file of the host's real device, on which it calls
        /// `RDMA_VERBS_IOCTL`.
        pub descriptor: i64,
        /// Answer: the address of a read-only table of doorbell requests, indexed by QP handle.
        pub requests: u64,
        /// Answer: the bytes from one request to the next.
        pub stride: u64,
        /// Answer: the number of requests in the table.
        pub count: u64,
    }
}

plain! {
    /// Stands in for `mmap` on a node, which CUSE lacks.
    pub struct Map {
        /// The address that `mmap` was given. Answer: the address of the mapping.
        pub address: u64,
        /// The length of the mapping, in bytes.
        pub length: u64,
        /// The offset in the host's file, by which the driver knows what to map.
        pub offset: u64,
        /// `PROT_*` bits.
        pub protection: i32,
        /// `MAP_*` bits.
        pub flags: i32,
        /// The program's nonce.
        pub nonce: u64,
    }
}

plain! {
    /// `RDMA_VERBS_IOCTL` or a `write`. A copy of the memory around its argument follows, and the answer has the outputs
    /// written into that. This saves the worker reading and writing the caller's memory. After a signal whose handler
    /// has `SA_RESTART`, the kernel can also restart a CUSE ioctl, and not a CUSE write.
    pub struct Packed {
        /// The address in the caller of the verbs request, or of the bytes that are written.
        pub argument: u64,
        /// The count of the `write`, or 0 for the ioctl.
        pub count: u32,
        /// For a `write`, 1 if the program opened the node itself. It then need not have attached.
        pub is_own_node: u16,
        /// For a `write`, 1 if it waits for an rdma_cm event.
        pub may_wait: u16,
        /// The program's nonce.
        pub nonce: u64,
        /// The address in the caller from which the copy was made.
        pub address: u64,
        /// For a call that creates a descriptor, which a CUSE reply cannot carry: one end of a socket pair, on which
        /// the worker sends it.
        pub fd_socket: i32,
        /// 1 if `fd_socket` is given.
        pub has_fd_socket: u32,
        /// Answer: where the preload must store the new descriptor's number.
        pub place: u64,
        /// Answer: the width of that number in bytes, or 0 if no descriptor was sent.
        pub width: u32,
        /// Answer: the call's error, or 0. A failed call can have outputs too.
        pub errno: i32,
        /// Answer: the start and end in the copy of each output to copy back. An empty range ends the list.
        pub changed: [[u16; 2]; 16],
    }
}

impl Packed {
    /// The most bytes that the copy may have. The whole message then fits a [mailbox](crate::mailbox).
    pub const CAPACITY: usize = crate::mailbox::CAPACITY - size_of::<Packed>();

    /// The request code of a message whose copy has `len` bytes.
    pub const fn request(len: usize) -> u32 {
        Packed::REQUEST + (low_u32(len as u64) << SIZE_SHIFT)
    }

    /// Whether a request code is that of a message with a copy of any length.
    pub const fn is_request(request: u32) -> bool {
        (request ^ Packed::REQUEST) & !(0x3fff << SIZE_SHIFT) == 0
    }
}

plain! {
    /// Asks for a [mailbox](crate::mailbox) for this open file, in place of any that it has.
    pub struct OpenMailbox {
        /// One end of a socket pair, on which the worker sends the mailbox's file.
        pub fd_socket: i32,
    }
}

plain! {
    /// Asks which of a port's first 1,024 GID slots, the entries of its table of addresses, are empty.
    pub struct EmptyGids {
        /// The port's number, from 1.
        pub port: u64,
        /// Answer: a bit for each slot, set if the slot is empty.
        pub slots: [u64; 16],
        /// Answer: the device's name, padded with zeros.
        pub device: [[u8; 32]; 2],
    }
}

/// The kernel's internal `ERESTARTSYS`: the result of a waiting [`Packed`] write that a signal interrupted.
pub const RESTART: i32 = 512;

impl EmptyGids {
    /// Whether the slot `index` is marked as empty. A slot past the bitmap is not.
    pub fn contains(&self, index: u64) -> bool {
        self.slots
            .get(to_usize(index / 64))
            .is_some_and(|word| word >> (index % 64) & 1 != 0)
    }
}

/// Makes each struct a [`Message`] with the given number.
macro_rules! numbers {
    ($($message:ident = $number:literal,)*) => {$(
        impl Message for $message {
            const NUMBER: u32 = $number;
        }
    )*};
}

numbers! {
    Identify = 0xe0,
    Adopt = 0xe1,
    Map = 0xe2,
    OpenMailbox = 0xe3,
    EmptyGids = 0xe4,
    Ring = 0xe5,
    Packed = 0xe6,
}
