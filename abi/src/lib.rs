//! What the preload and the worker say to each other, by ioctl on one of our nodes.
//!
//! The preload comes out of the same binary as the worker, so none of this is a stored format.

#![no_std]

pub mod arch;
pub mod cast;
pub mod netlink;
pub mod notices;
pub mod tunnel;
pub mod verbs;

/// Our nodes share InfiniBand's major, far above the minors that the kernel's own use. That costs none of
/// the few dynamic majors, and lets the preload know our nodes without asking every character device.
pub const NODE_MAJOR: u32 = 231;
pub const NODE_MINORS: core::ops::Range<u32> = 1 << 16..1 << 20;

/// Errors that no verbs call gives. Each asks the preload for something, after which it repeats the call.
pub mod need {
    /// ENOANO: send [`Adopt`](crate::Adopt), or in the tunnel [`ATTACH`](crate::tunnel::ATTACH).
    pub const DELEGATE: i32 = 55;
    /// EXFULL: repeat it inside [`Receive`](crate::Receive), or in the tunnel with an event file.
    pub const FD_SOCKET: i32 = 54;
    /// EUNATCH: send [`Identify`](crate::Identify) with `attach`.
    pub const ATTACHMENT: i32 = 49;
    /// EL2NSYNC: this node takes only the frames of [`tunnel`](crate::tunnel).
    pub const FRAME: i32 = 45;
    /// EBADE: do what the regions of the tunnel's answer ask for.
    pub const MEMORY: i32 = 52;
    /// EBADR: wait a moment. The delegate is frozen, or too many answers of the tunnel have not been read.
    pub const LATER: i32 = 53;
    /// EBADSLT: rdma_cm has no event, and the tunnel does not wait for one.
    pub const EVENT: i32 = 57;
}

/// The argument of an ioctl. The worker's answer overwrites it.
pub trait Message: Sized {
    const NUMBER: u32;
    /// `_IOWR(RDMA_IOCTL_MAGIC, NUMBER, Self)`
    const REQUEST: u32 =
        (3 << 30) | ((size_of::<Self>() as u32) << 16) | (0x1b << 8) | Self::NUMBER;
}

/// A struct that crosses between the preload and the worker as plain bytes.
macro_rules! plain {
    ($item:item) => {
        #[derive(Clone, Copy, Debug, Default)]
        #[cfg_attr(
            feature = "zerocopy",
            derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)
        )]
        #[repr(C)]
        $item
    };
}
pub(crate) use plain;

plain! {
    /// Asks which of the host's nodes this one stands for.
    pub struct Identify {
        /// If not 0, pointers in this program's writes are followed from now on.
        pub attach: u64,
        /// Answer: the host node's `st_rdev`.
        pub host_device: u64,
    }
}

plain! {
    /// Offers a child that shares the caller's address space.
    pub struct Adopt {
        /// As the caller sees it, or 0 if it could make none. Answer: the delegate's, for reaping it one day,
        /// or 0 if none was needed.
        pub pid: u64,
    }
}

plain! {
    /// Offers a child as [`Adopt`] does, for a task that rings this node's doorbells.
    pub struct Ring {
        pub pid: u64,
        /// Where the task starts, and its second argument. The 32 bits there are cleared when it ends.
        pub entry: u64,
        pub stack: u64,
        pub state: u64,
        /// Answer: the task's arguments for `RDMA_VERBS_IOCTL`. There is a request for each QP handle.
        pub descriptor: i64,
        pub requests: u64,
        pub stride: u64,
        pub count: u64,
    }
}

plain! {
    /// `mmap`, which CUSE lacks.
    pub struct Map {
        /// Answer: where it was mapped.
        pub address: u64,
        pub length: u64,
        pub offset: u64,
        pub protection: i32,
        pub flags: i32,
    }
}

plain! {
    /// `RDMA_VERBS_IOCTL`, with a copy of the memory around its argument.
    pub struct Packed {
        pub argument: u64,
        /// Where the copy was taken, and how many of the bytes it fills.
        pub address: u64,
        pub length: u32,
        /// Answer: the call's error, or 0. A failed call can have outputs too.
        pub errno: i32,
        /// Answer: where each run of bytes that must be copied back starts and ends.
        pub changed: [[u16; 2]; 8],
        pub bytes: [[u8; 32]; 30],
    }
}

plain! {
    /// Wraps a call that makes a descriptor.
    pub struct Receive {
        /// The argument of the ioctl, or the buffer of the write. Answer: where the number belongs.
        pub address: u64,
        /// The count of the write, or 0 for an ioctl. Answer: the number's size; 0 if nothing was sent.
        pub length: u64,
        /// One end of a socket pair, on which the worker sends the descriptor.
        pub fd_socket: i64,
    }
}

plain! {
    /// Asks which of a port's first 1,024 GID slots are empty.
    pub struct EmptyGids {
        pub port: u64,
        /// Answer: a bit for each.
        pub slots: [u64; 16],
        /// Answer: the device's name, and zeros.
        pub device: [[u8; 32]; 2],
    }
}

plain! {
    /// rdma_cm's `GET_EVENT`. Only an ioctl can have the kernel restart the wait after a signal, if its handler
    /// has `SA_RESTART`.
    pub struct AwaitEvent {
        /// What the program writes.
        pub command: [u8; 16],
    }
}

/// `ERESTARTSYS`, the result of an [`AwaitEvent`] that a signal cut short.
pub const RESTART: i32 = 512;

impl Message for AwaitEvent {
    const NUMBER: u32 = 0xe7;
}

impl EmptyGids {
    pub fn contains(&self, index: u64) -> bool {
        self.slots
            .get((index / 64) as usize)
            .is_some_and(|word| word >> (index % 64) & 1 != 0)
    }
}

impl Message for EmptyGids {
    const NUMBER: u32 = 0xe4;
}

impl Message for Identify {
    const NUMBER: u32 = 0xe0;
}

impl Message for Adopt {
    const NUMBER: u32 = 0xe1;
}

impl Message for Map {
    const NUMBER: u32 = 0xe2;
}

impl Message for Receive {
    const NUMBER: u32 = 0xe3;
}

impl Message for Ring {
    const NUMBER: u32 = 0xe5;
}

impl Message for Packed {
    const NUMBER: u32 = 0xe6;
}
