//! A file with RDMA netlink's answers about the granted devices, which the preload gives in the kernel's place.
//!
//! A sandbox is denied that socket, since it lists every device and every tenant's objects. libibverbs learns
//! from it which driver a device has, and that the kernel copies pinned pages at a fork.

use core::ffi::CStr;

pub const FILE: &str = ".netlink";
pub const PATH: &CStr = c"/dev/infiniband/.netlink";

crate::plain! {
    /// The file is a row of these, each followed by the attributes of a question and those of its answer.
    pub struct Record {
        /// The type of both messages.
        pub kind: u16,
        pub question_len: u16,
        pub answer_len: u16,
    }
}
