//! Ioctls over `write` and `read`, for a runsc that forwards nothing else.
//!
//! The preload writes a [`Frame`] and its regions, then reads one. The worker cannot see the application's
//! memory, so it answers with the regions that it [`WANTS`] until a frame holds them all. The preload thus
//! knows nothing of the verbs ABI.

/// As a command word this has stray bits, so no frame is a valid legacy command.
pub const MAGIC: u64 = u64::from_le_bytes(*b"rdmatunl");

/// The longest frame, with its regions: the most that one CUSE write carries.
pub const MAX_LEN: usize = 128 << 10;
pub const MAX_REGIONS: usize = 64;

/// Asks for the host node's `st_rdev`, which comes back as the argument.
pub const IDENTIFY: u32 = 1;
/// `RDMA_VERBS_IOCTL`, on the argument.
pub const CALL: u32 = 2;
/// Send the call again with these regions too. They come without bytes.
pub const WANTS: u32 = 3;
/// The call is over: store the regions. The argument is 0, or where an event descriptor's number belongs.
pub const DONE: u32 = 4;

crate::plain! {
    pub struct Frame {
        pub magic: u64,
        pub argument: u64,
        pub kind: u32,
        pub regions: u32,
        pub errno: i32,
        /// The size of the event descriptor's number.
        pub width: u32,
    }
}

crate::plain! {
    /// Followed by its bytes, with no padding.
    pub struct Region {
        pub address: u64,
        pub length: u64,
    }
}
