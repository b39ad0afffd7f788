//! The opcodes and structs of `linux/fuse.h` that CUSE uses.
//!
//! A request from the kernel is an [`InHeader`] and a body that depends on its opcode. A reply is an [`OutHeader`]
//! and a body. `fh` is the number that we gave an open file. The structs are declared here so that they convert to
//! and from bytes without `unsafe`.
//!
//! In the table of structs, the number after each name is its size in bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `FUSE_OPEN`: a process opens the device. The body starts with the flags of `open`.
pub const OPEN: u32 = 14;
/// `FUSE_READ`, whose body is a [`TransferIn`].
pub const READ: u32 = 15;
/// `FUSE_WRITE`, whose body is a [`TransferIn`] and the bytes.
pub const WRITE: u32 = 16;
/// `FUSE_RELEASE`: the last descriptor of an open file was closed.
pub const RELEASE: u32 = 18;
/// `FUSE_INTERRUPT`: the caller of an earlier request has a signal. The body is that request's `unique`.
pub const INTERRUPT: u32 = 36;
/// `FUSE_IOCTL`, whose body is an [`IoctlIn`] and a copy of the argument.
pub const IOCTL: u32 = 39;
/// `FUSE_POLL`, whose body is a [`PollIn`].
pub const POLL: u32 = 40;
/// The first request on a channel. The reply is an [`InitOut`] and the device's name.
pub const CUSE_INIT: u32 = 4096;

/// `FUSE_NOTIFY_POLL`: in the `error` of a message that answers no request, wakes the pollers of a file.
pub const NOTIFY_POLL: i32 = 1;
/// `FUSE_POLL_SCHEDULE_NOTIFY`, in [`PollIn::flags`]: the poller will sleep until it is notified.
pub const POLL_SCHEDULE_NOTIFY: u32 = 1;
/// `FUSE_IOCTL_COMPAT`, in [`IoctlIn::flags`]: the caller is a 32-bit program.
pub const IOCTL_COMPAT: u32 = 1;

/// Declares structs, and checks each one's size against the kernel's.
macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident ($size:literal) { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

messages! {
    /// `struct fuse_in_header`. `unique` identifies the request, and `pid` is the calling thread.
    InHeader (40) { len: u32, opcode: u32, unique: u64, nodeid: u64, uid: u32, gid: u32, pid: u32, padding: u32, }
    /// `struct fuse_out_header`. `error` is 0 or a negated errno.
    OutHeader (16) { len: u32, error: i32, unique: u64, }
    /// `struct cuse_init_out`. `major` and `minor` are the protocol's version.
    InitOut (72) {
        major: u32, minor: u32, unused: u32, flags: u32, max_read: u32, max_write: u32,
        dev_major: u32, dev_minor: u32, spare: [u32; 10],
    }
    /// `struct fuse_open_out`
    OpenOut (16) { fh: u64, open_flags: u32, padding: u32, }
    /// `struct fuse_read_in` and `struct fuse_write_in`, which have the same layout. `flags` are the open file's.
    TransferIn (40) { fh: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64, flags: u32, padding: u32, }
    /// `struct fuse_write_out`
    WriteOut (8) { size: u32, padding: u32, }
    /// `struct fuse_ioctl_in`
    IoctlIn (32) { fh: u64, flags: u32, cmd: u32, arg: u64, in_size: u32, out_size: u32, }
    /// `struct fuse_ioctl_out`. `result` is what the `ioctl` returns, or a negated errno.
    IoctlOut (16) { result: i32, flags: u32, in_iovs: u32, out_iovs: u32, }
    /// `struct fuse_poll_in`. `kh` is the kernel's handle for the file, which a notification names.
    PollIn (24) { fh: u64, kh: u64, flags: u32, events: u32, }
    /// `struct fuse_poll_out`
    PollOut (8) { revents: u32, padding: u32, }
}
