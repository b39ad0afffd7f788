//! The framing of verbs requests, from `rdma_user_ioctl_cmds.h` and `ib_user_verbs.h`.

use crate::plain;

pub const RDMA_VERBS_IOCTL: u32 = 0xC018_1B01;

/// The most attributes that fit the kernel's limit of one 4 KiB page per request.
pub const MAX_ATTRS: usize = (4096 - size_of::<IoctlHeader>()) / size_of::<IoctlAttr>();

/// An input of at most this length travels in [`IoctlAttr::data`] itself.
pub const INLINE_LEN: usize = 8;

pub const ATTR_MANDATORY: u16 = 1;
pub const ATTR_VALID_OUTPUT: u16 = 2;

pub const COMMAND_EXTENDED: u32 = 1 << 31;
pub const COMMAND_NUMBER: u32 = 0xff;

plain! {
    /// `struct ib_uverbs_ioctl_hdr`
    pub struct IoctlHeader {
        pub length: u16,
        pub object_id: u16,
        pub method_id: u16,
        pub num_attrs: u16,
        pub reserved1: u64,
        pub driver_id: u32,
        pub reserved2: u32,
    }
}

impl IoctlHeader {
    pub fn new(driver_id: u32, object_id: u16, method_id: u16, num_attrs: usize) -> IoctlHeader {
        IoctlHeader {
            length: (size_of::<IoctlHeader>() + num_attrs * size_of::<IoctlAttr>()) as u16,
            object_id,
            method_id,
            num_attrs: num_attrs as u16,
            driver_id,
            ..IoctlHeader::default()
        }
    }
}

plain! {
    /// `struct ib_uverbs_attr`
    pub struct IoctlAttr {
        pub attr_id: u16,
        pub len: u16,
        pub flags: u16,
        pub elem_id: u8,
        pub reserved: u8,
        pub data: u64,
    }
}

plain! {
    /// `struct ib_uverbs_cmd_hdr`
    pub struct WriteHeader {
        pub command: u32,
        pub in_words: u16,
        pub out_words: u16,
    }
}

plain! {
    /// `struct ib_uverbs_ex_cmd_hdr`
    pub struct ExtendedHeader {
        pub response: u64,
        pub provider_in_words: u16,
        pub provider_out_words: u16,
        pub reserved: u32,
    }
}

const _: () = assert!(size_of::<IoctlHeader>() == 24 && size_of::<IoctlAttr>() == 16);
const _: () = assert!(size_of::<WriteHeader>() == 8 && size_of::<ExtendedHeader>() == 16);
const _: () = assert!(
    cfg!(target_endian = "little"),
    "fields are read as little-endian"
);
