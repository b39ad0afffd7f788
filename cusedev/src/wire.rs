//! The messages of `linux/fuse.h` that CUSE uses.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const OPEN: u32 = 14;
pub const READ: u32 = 15;
pub const WRITE: u32 = 16;
pub const RELEASE: u32 = 18;
pub const INTERRUPT: u32 = 36;
pub const IOCTL: u32 = 39;
pub const POLL: u32 = 40;
pub const CUSE_INIT: u32 = 4096;

pub const NOTIFY_POLL: i32 = 1;
pub const POLL_SCHEDULE_NOTIFY: u32 = 1;
pub const IOCTL_COMPAT: u32 = 1;

macro_rules! messages {
    ($($name:ident ($size:literal) { $($field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        const _: () = assert!(size_of::<$name>() == $size);
    )*};
}

messages! {
    InHeader (40) { len: u32, opcode: u32, unique: u64, nodeid: u64, uid: u32, gid: u32, pid: u32, padding: u32, }
    OutHeader (16) { len: u32, error: i32, unique: u64, }
    InitOut (72) {
        major: u32, minor: u32, unused: u32, flags: u32, max_read: u32, max_write: u32,
        dev_major: u32, dev_minor: u32, spare: [u32; 10],
    }
    OpenOut (16) { fh: u64, open_flags: u32, padding: u32, }
    TransferIn (40) { fh: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64, flags: u32, padding: u32, }
    WriteOut (8) { size: u32, padding: u32, }
    IoctlIn (32) { fh: u64, flags: u32, cmd: u32, arg: u64, in_size: u32, out_size: u32, }
    IoctlOut (16) { result: i32, flags: u32, in_iovs: u32, out_iovs: u32, }
    PollIn (24) { fh: u64, kh: u64, flags: u32, events: u32, }
    PollOut (8) { revents: u32, padding: u32, }
}
