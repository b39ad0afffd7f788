//! The tunnel: calls carried by `write` and `read`, because gVisor forwards nothing else to a device of the host.
//!
//! For each call the preload (our library in the sandbox) writes a [`TunnelKey`], a [`FrameHeader`], its regions
//! (each a [`MemoryRange`]), and copies of the memory that the call points to. If a copy is missing, the worker (the
//! host process that serves the node) asks for it and the preload writes the frame again, so the preload needs to
//! know nothing of the verbs ABI.
//!
//! | The `write` | Means |
//! |---|---|
//! | Fails | The call has failed with that error |
//! | Takes every byte | The call has succeeded |
//! | Takes [`IN_SLOT`] bytes | The answer lies at [`FrameHeader::slot`] |
//! | Takes fewer | That count is a ticket. A `read` of [`answer_room`] plus the ticket gives the answer. |
//!
//! A ticket names one waiting answer. It is encoded in the size of the `read` because threads share the file, and a
//! CUSE read carries nothing else that the reader can choose.
//!
//! A `read` takes as long as the `write`. So a program that has attached gets *slots*, memory that the worker can write
//! too, and most answers come there.

/// The first eight bytes of every frame. Read as a legacy verbs command word they have invalid bits, so a frame is
/// never mistaken for a command.
pub const MAGIC: u64 = u64::from_le_bytes(*b"rdmatunl");

/// The most bytes that one CUSE write or read carries.
pub const MAX_LEN: usize = 128 << 10;
/// The length of the longest frame, with its regions. Such a frame, or its answer, still fits in the 32 pages of one
/// CUSE request.
pub const MAX_FRAME_LEN: usize = 80 << 10;
/// The most regions in a frame.
pub const MAX_REGIONS: usize = 24;
/// A bound on tickets. Every frame is at least this long, so a ticket never equals a full count.
pub const TICKETS: usize = size_of::<TunnelKey>() + size_of::<FrameHeader>();

/// The count of a `write` whose answer is in its slot. Every ticket is lower.
pub const IN_SLOT: usize = TICKETS - 1;
/// How many slots a program has. The threads that find none free read their answers.
pub const SLOTS: usize = 8;
/// The size of a slot, in bytes.
pub const SLOT_LEN: usize = 2048;

/// Returns the room for the answer to a frame of `frame_len` bytes: the size of the `read`, less the ticket. A frame
/// carries the call's output buffers too, so an answer is not much longer than its frame: 2 KiB are added for its own
/// headers.
pub const fn answer_room(frame_len: usize) -> usize {
    (frame_len + 2048).next_multiple_of(TICKETS)
}

/// The size of a `read` that blocks until the node has an event, and leaves the event queued.
pub const WAIT_LEN: usize = 1;

/// The name of the events node. Each open of it stands in for one event file of the host, since gVisor cannot wait on
/// those.
pub const EVENTS_NODE: &str = ".events";
/// The events node's path in the sandbox.
pub const EVENTS_PATH: &core::ffi::CStr = c"/dev/infiniband/.events";

/// The name of the marker file, which holds no data. A program maps one page of it, and the worker finds the
/// program's host process by looking for that mapping.
pub const MARKER_FILE: &str = "marker";
/// The marker file's path in the sandbox.
pub const MARKER_PATH: &core::ffi::CStr = c"/dev/rdmaproxy/marker";
/// The marker file's length, large enough that two programs are unlikely to pick the same page.
pub const MARKER_LEN: u64 = 1 << 48;

/// Returns the offset in the marker file of the page that the program with this token maps.
pub const fn marker_offset(token: [u64; 2]) -> u64 {
    // The shift aligns the offset for every page size up to 64 KiB.
    (token[0] << 16) % MARKER_LEN
}

/// Frame kind: an ioctl. [`FrameHeader::argument`] is the ioctl's argument.
pub const IOCTL: u32 = 1;
/// Frame kind: a `write` of [`FrameHeader::length`] bytes from the address [`FrameHeader::argument`].
pub const WRITE: u32 = 2;
/// Frame kind: the program has mapped its page of the marker file at the address [`FrameHeader::argument`].
pub const ATTACH: u32 = 3;
/// Frame kind, for an open of the events node: the program's descriptor for that open is [`FrameHeader::event_file`].
pub const NAME: u32 = 4;

crate::plain! {
    /// The start of every frame, which identifies the sender. The preload keeps it in a page that a fork does not
    /// inherit.
    pub struct TunnelKey {
        /// Always [`MAGIC`].
        pub magic: u64,
        /// A random number that names the program's address space.
        pub token: [u64; 2],
    }
}

crate::plain! {
    /// The header of one call. Its [`MemoryRange`]s follow it, and then the bytes of each region.
    pub struct FrameHeader {
        /// An address in the program, whose meaning depends on `kind`.
        pub argument: u64,
        /// The count of a `write`.
        pub length: u64,
        /// [`IOCTL`], [`WRITE`], [`ATTACH`] or [`NAME`].
        pub kind: u32,
        /// The request number of an ioctl.
        pub request: u32,
        /// How many regions follow.
        pub regions: u32,
        /// The program's descriptor for the open of the events node that will stand in for the descriptor which the
        /// call creates, or -1.
        pub event_file: i32,
        /// Not 0 once the preload has touched the pages that the worker asked it to.
        pub is_touched: u64,
        /// The address of the slot that the answer may be put in, or 0.
        pub slot: u64,
    }
}

crate::plain! {
    /// The header of an answer. Its [`MemoryRange`]s follow it, and a [`BYTES`] region is directly followed by its
    /// bytes.
    pub struct AnswerHeader {
        /// The call's error, or 0.
        pub errno: i32,
        /// How many regions follow.
        pub regions: u32,
    }
}

/// Region kind: the contents are included. In a frame they are a copy, and in an answer the preload stores them.
pub const BYTES: u64 = 0;
/// Region kind: the preload must repeat the call with a copy of this memory.
pub const SEND: u64 = 1;
/// Region kind: the preload must touch these pages and repeat the call. Touching makes gVisor's kernel (the sentry)
/// map them into the program's host process (the stub).
pub const TOUCH: u64 = 2;
/// Region kind: these pages are now pinned, and the preload must keep forks from inheriting them.
pub const PINNED: u64 = 3;
/// Region kind: these pages, which were reported as [`PINNED`], are no longer pinned.
pub const UNPINNED: u64 = 4;
/// Region kind: these are the program's slots.
pub const SLOT_AREA: u64 = 5;

crate::plain! {
    /// A region: a range of the program's memory, and what is to be done about it.
    pub struct MemoryRange {
        /// The start of the range.
        pub address: u64,
        /// The length of the range, in bytes.
        pub length: u64,
        /// [`BYTES`], [`SEND`], [`TOUCH`], [`PINNED`], [`UNPINNED`] or [`SLOT_AREA`].
        pub kind: u64,
    }
}
