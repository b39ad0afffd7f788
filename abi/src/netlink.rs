//! The format of a file of recorded RDMA netlink answers about the devices that a sandbox was granted.
//!
//! A sandbox is denied RDMA netlink, since that lists every device and every other sandbox's objects. But libibverbs
//! learns from it which driver a device has, and that the kernel copies pinned pages at a fork. So the worker (the host
//! process that serves the sandbox) writes this file, and the preload (our library in the sandbox) answers from it in
//! the kernel's place.

use core::ffi::CStr;

/// The file's name in the directory of the nodes.
pub const FILE: &str = ".netlink";
/// The file's path in the sandbox.
pub const PATH: &CStr = c"/dev/infiniband/.netlink";

crate::plain! {
    /// The header of one record. The netlink attributes of a request follow it, and then those of the answer. The
    /// file is a sequence of such records.
    pub struct RecordHeader {
        /// The `nlmsg_type` of both the request and the answer.
        pub kind: u16,
        /// The length of the request's attributes, in bytes.
        pub question_len: u16,
        /// The length of the answer's attributes, in bytes.
        pub answer_len: u16,
    }
}
