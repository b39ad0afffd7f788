//! Binary layouts and constants that the worker and the preload share, without `std`.
//!
//! The worker is the host process that serves a sandbox's `/dev/infiniband` nodes, and the preload is our library
//! inside the sandbox. The crate's root has the ioctls that the preload sends to a node ([`Message`]) and the errors
//! with which the worker asks it for something ([`need`]). The preload is embedded in the worker's binary, so the two
//! always match and none of this is a stored format.

#![no_std]

pub mod arch;
pub mod cast;
pub mod mailbox;
mod messages;
pub mod netlink;
pub mod notices;
pub mod tunnel;
pub mod verbs;

pub use messages::{Adopt, EmptyGids, Identify, Map, Message, OpenMailbox, Packed, RESTART, Ring};

/// The major number of our nodes, which is InfiniBand's. Sharing it uses none of the few dynamic majors.
pub const NODE_MAJOR: u32 = 231;
/// The minor numbers of our nodes, far above those that the kernel's own use. The preload recognises our nodes by
/// them, without sending an ioctl to every character device.
pub const NODE_MINORS: core::ops::Range<u32> = 1 << 16..1 << 20;

/// Error numbers with which the worker asks the preload for something. No verbs call fails with these. The preload
/// supplies what is asked and then repeats the call.
pub mod need {
    use linux_raw_sys::errno::{EBADE, EBADR, EBADRQC, EBADSLT, EL2NSYNC, ENOANO, EUNATCH, EXFULL};

    /// The call needs a delegate, a task in the caller's address space that the worker controls. The preload sends
    /// [`Adopt`](crate::Adopt), or in the tunnel [`ATTACH`](crate::tunnel::ATTACH).
    pub const DELEGATE: i32 = ENOANO.cast_signed();
    /// The call creates a descriptor. The preload adds a socket to its [`Packed`](crate::Packed), or in the tunnel names
    /// an event file.
    pub const FD_SOCKET: i32 = EXFULL.cast_signed();
    /// The worker does not yet follow pointers in this program's writes. The preload sends
    /// [`Identify`](crate::Identify) with `attach`.
    pub const ATTACHMENT: i32 = EUNATCH.cast_signed();
    /// The call cannot go through the [`mailbox`](crate::mailbox). The preload sends it by ioctl.
    pub const IOCTL: i32 = EBADRQC.cast_signed();
    /// The node takes only the frames of the [`tunnel`](crate::tunnel).
    pub const FRAME: i32 = EL2NSYNC.cast_signed();
    /// The tunnel's answer lists memory that the preload must send or touch.
    pub const MEMORY: i32 = EBADE.cast_signed();
    /// The preload must wait a moment: the delegate is frozen, or too many answers of the tunnel are unread.
    pub const LATER: i32 = EBADR.cast_signed();
    /// rdma_cm has no event. The tunnel never blocks, so the preload waits for one in a `read`.
    pub const EVENT: i32 = EBADSLT.cast_signed();
}

/// Declares a `repr(C)` struct that is exchanged as raw bytes. The `zerocopy` feature adds safe conversions.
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
