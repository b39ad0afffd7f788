//! Calls over `write` and `read`, for gVisor, which forwards nothing else to a device of the host.
//!
//! The preload writes a [`Key`], a [`Frame`], and copies of the memory that the call points to. If one is
//! missing, the worker asks for it, so the preload needs to know nothing of the verbs ABI.
//!
//! | The `write` | Means |
//! |---|---|
//! | Fails | The call has failed with that error |
//! | Takes every byte | The call has succeeded |
//! | Takes fewer than [`TICKETS`] bytes | That count is a ticket. A `read` of [`answer_room`] plus the ticket gives an [`Answer`]. |
//!
//! The ticket is in the size because threads share the file, and a CUSE read carries nothing else.

/// As a command word this has stray bits, so no frame is a valid legacy command.
pub const MAGIC: u64 = u64::from_le_bytes(*b"rdmatunl");

/// The most that one CUSE write or read carries.
pub const MAX_LEN: usize = 128 << 10;
/// The longest frame, with its regions. Its pieces and its answer still fit in one CUSE request's 32 pages.
pub const MAX_FRAME_LEN: usize = 80 << 10;
/// The most regions in a frame.
pub const MAX_REGIONS: usize = 24;
/// One more than the highest ticket. Every frame is at least this long.
pub const TICKETS: usize = size_of::<Key>() + size_of::<Frame>();

/// The size to read an answer with, less its ticket. Outputs are sent in first, so an answer is not much
/// longer than its frame.
pub const fn answer_room(frame_len: usize) -> usize {
    (frame_len + 2048).next_multiple_of(TICKETS)
}

/// The size of a `read` that waits until the node has an event, and takes nothing.
pub const WAIT_LEN: usize = 1;

/// A node that stands in for one event file of the host's at a time, since gVisor cannot wait on those.
pub const EVENTS_NODE: &str = ".events";
pub const EVENTS_PATH: &core::ffi::CStr = c"/dev/infiniband/.events";

/// An empty file, of which a program maps one page to show the worker its address space.
pub const MARKER_FILE: &str = "marker";
pub const MARKER_PATH: &core::ffi::CStr = c"/dev/rdmaproxy/marker";
pub const MARKER_LEN: u64 = 1 << 48;

/// Where in the marker file the page of a token lies.
pub const fn marker_offset(token: [u64; 2]) -> u64 {
    (token[0] << 16) % MARKER_LEN
}

/// An ioctl. The argument is the address of the ioctl's own.
pub const IOCTL: u32 = 1;
/// A `write` of `length` bytes at the argument.
pub const WRITE: u32 = 2;
/// The token's page of the marker file is mapped at the argument.
pub const ATTACH: u32 = 3;
/// Written to an open of the events node, to say that it has the descriptor `event_file`.
pub const NAME: u32 = 4;

crate::plain! {
    /// Starts every frame. The preload keeps it in a page that a fork does not inherit.
    pub struct Key {
        pub magic: u64,
        /// A random number that names the program's address space.
        pub token: [u64; 2],
    }
}

crate::plain! {
    /// One call. It is followed by its regions, and then by the bytes of each.
    pub struct Frame {
        pub argument: u64,
        /// The count of a `write`.
        pub length: u64,
        pub kind: u32,
        /// The request number of an ioctl.
        pub request: u32,
        pub regions: u32,
        /// The open of the events node that is to get the descriptor which the call makes, or -1.
        pub event_file: i32,
        /// Not 0 once the preload has touched the pages that the worker asked it to.
        pub is_touched: u64,
    }
}

crate::plain! {
    /// How a call ended. It is followed by its regions, each with any bytes of its own after it.
    pub struct Answer {
        pub errno: i32,
        pub regions: u32,
    }
}

/// The bytes follow: in a frame they are a copy, and in an answer they are to be stored.
pub const BYTES: u64 = 0;
/// Repeat the call with a copy of this memory.
pub const SEND: u64 = 1;
/// Touch these pages, so that the sentry maps them into the stub, and repeat the call.
pub const TOUCH: u64 = 2;
/// These pages are pinned, and must be kept from forks.
pub const PINNED: u64 = 3;
/// These pages, once reported as pinned, no longer are.
pub const UNPINNED: u64 = 4;

crate::plain! {
    /// A range of the program's memory, and what is to be done about it.
    pub struct Region {
        pub address: u64,
        pub length: u64,
        pub kind: u64,
    }
}
