//! The kernel's framing of verbs requests, from `rdma_user_ioctl_cmds.h` and `ib_user_verbs.h`.
//!
//! A request is either an ioctl (an [`IoctlHeader`] and its [`IoctlAttr`]s) or a legacy `write` (a [`WriteHeader`],
//! for an extended command an [`ExtendedHeader`], and the command's struct).

use crate::cast::low_u16;
use crate::plain;

/// The request code of every verbs ioctl: `_IOWR(RDMA_IOCTL_MAGIC, 1, struct ib_uverbs_ioctl_hdr)`.
pub const RDMA_VERBS_IOCTL: u32 = 0xC018_1B01;

/// The most attributes that fit the kernel's limit of one 4 KiB page per request.
pub const MAX_ATTRS: usize = (4096 - size_of::<IoctlHeader>()) / size_of::<IoctlAttr>();

/// An input of at most this length travels in [`IoctlAttr::data`] itself.
pub const INLINE_LEN: usize = 8;

/// `UVERBS_ATTR_F_MANDATORY`: the call must fail if the kernel does not know the attribute.
pub const ATTR_MANDATORY: u16 = 1;
/// `UVERBS_ATTR_F_VALID_OUTPUT`: set by the kernel on an output that it has written.
pub const ATTR_VALID_OUTPUT: u16 = 2;

/// `IB_USER_VERBS_CMD_FLAG_EXTENDED`: the bit of [`WriteHeader::command`] that marks an extended command.
pub const COMMAND_EXTENDED: u32 = 1 << 31;
/// `IB_USER_VERBS_CMD_COMMAND_MASK`: the bits of [`WriteHeader::command`] that hold the command's number.
pub const COMMAND_NUMBER: u32 = 0xff;

plain! {
    /// `struct ib_uverbs_ioctl_hdr`: the start of an ioctl request. The attributes follow it.
    pub struct IoctlHeader {
        /// The length of the header and its attributes, in bytes.
        pub length: u16,
        /// The type of object that the method belongs to (`UVERBS_OBJECT_*`).
        pub object_id: u16,
        /// The method's number within that object.
        pub method_id: u16,
        /// How many attributes follow.
        pub num_attrs: u16,
        /// Must be 0.
        pub reserved1: u64,
        /// The device's driver (`RDMA_DRIVER_*`).
        pub driver_id: u32,
        /// Must be 0.
        pub reserved2: u32,
    }
}

impl IoctlHeader {
    /// Returns the header of a request with `num_attrs` attributes, which must be at most [`MAX_ATTRS`] for the kernel
    /// to accept it.
    pub fn new(driver_id: u32, object_id: u16, method_id: u16, num_attrs: usize) -> IoctlHeader {
        let length = size_of::<IoctlHeader>() + num_attrs * size_of::<IoctlAttr>();
        IoctlHeader {
            length: low_u16(length as u64),
            object_id,
            method_id,
            num_attrs: low_u16(num_attrs as u64),
            driver_id,
            ..IoctlHeader::default()
        }
    }
}

plain! {
    /// `struct ib_uverbs_attr`: one argument of an ioctl request.
    pub struct IoctlAttr {
        /// The attribute's number within the method.
        pub attr_id: u16,
        /// The length of the input or output, in bytes. It is 0 for a handle or a descriptor.
        pub len: u16,
        /// [`ATTR_MANDATORY`] and [`ATTR_VALID_OUTPUT`].
        pub flags: u16,
        /// The variant of an enum attribute, and otherwise 0.
        pub elem_id: u8,
        /// Must be 0.
        pub reserved: u8,
        /// A handle, a descriptor, an input of at most [`INLINE_LEN`] bytes, or the address of a buffer.
        pub data: u64,
    }
}

plain! {
    /// `struct ib_uverbs_cmd_hdr`: the start of a legacy `write` command.
    pub struct WriteHeader {
        /// The command's number, perhaps with [`COMMAND_EXTENDED`].
        pub command: u32,
        /// The request's length: in 4-byte words with this header, or if extended in 8-byte words without the headers
        /// and the driver's part.
        pub in_words: u16,
        /// The response's length: in 4-byte words, or if extended in 8-byte words without the driver's part.
        pub out_words: u16,
    }
}

plain! {
    /// `struct ib_uverbs_ex_cmd_hdr`: follows the [`WriteHeader`] of an extended command.
    pub struct ExtendedHeader {
        /// The address of the response buffer.
        pub response: u64,
        /// The length of the driver's part of the request, in 8-byte words.
        pub provider_in_words: u16,
        /// The length of the driver's part of the response, in 8-byte words.
        pub provider_out_words: u16,
        /// Must be 0.
        pub reserved: u32,
    }
}

const _: () = assert!(size_of::<IoctlHeader>() == 24 && size_of::<IoctlAttr>() == 16);
const _: () = assert!(size_of::<WriteHeader>() == 8 && size_of::<ExtendedHeader>() == 16);
const _: () = assert!(
    cfg!(target_endian = "little"),
    "fields are read as little-endian"
);
