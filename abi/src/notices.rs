//! A file in which the worker keeps its latest refusals, so that the preload can tell a program's user why a
//! call failed. It serves when an `open` has failed too, and costs no call.

use core::ffi::CStr;

pub const FILE: &str = ".notices";
pub const PATH: &CStr = c"/dev/infiniband/.notices";

/// The variable that keeps notices off a program's standard error.
pub const QUIET: &CStr = c"RDMAPROXY_QUIET";

/// Whether a value of [`QUIET`] switches it on.
pub fn is_on(value: &[u8]) -> bool {
    let is_off = |word: &[u8]| value.eq_ignore_ascii_case(word);
    ![&b""[..], b"0", b"false", b"no", b"off"]
        .into_iter()
        .any(is_off)
}

/// How many notices are kept.
pub const KEPT: usize = 16;

crate::plain! {
    /// The file's contents.
    pub struct Board {
        /// How many notices there have been. It is raised after each is written.
        pub count: u64,
        /// The device and inode of the worker's log. A program whose standard error that is has the line already.
        pub log: [u64; 2],
        /// Each in the slot of its number.
        pub notices: [Notice; KEPT],
    }
}

crate::plain! {
    pub struct Notice {
        pub errno: i32,
        pub len: u32,
        /// Equal for notices that differ only in their numbers, and never 0. A program prints one of each.
        pub kind: u64,
        /// A whole line.
        pub text: [[u8; 32]; 20],
    }
}
