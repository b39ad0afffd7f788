//! The format of the file of notices: lines of text in which the worker, the host process that serves a sandbox, says
//! why it refused a call.
//!
//! The preload (our library in the sandbox) maps the file, and prints the matching notice when a call fails. Unlike
//! an ioctl, a file works after a failed `open` too, and reading it costs no call to the worker.

use core::ffi::CStr;

/// The file's name in the directory of the nodes.
pub const FILE: &str = ".notices";
/// The file's path in the sandbox.
pub const PATH: &CStr = c"/dev/infiniband/.notices";

/// The environment variable that keeps notices off a program's standard error.
pub const QUIET: &CStr = c"RDMAPROXY_QUIET";

/// Whether a value of [`QUIET`] switches it on.
pub fn is_on(value: &[u8]) -> bool {
    let is_off = |word: &[u8]| value.eq_ignore_ascii_case(word);
    ![&b""[..], b"0", b"false", b"no", b"off"]
        .into_iter()
        .any(is_off)
}

/// The bits of [`NoticeRing::lacks`]: what the bare device has and this sandbox has not, although no call need fail.
pub mod lacks {
    /// A device has DEVX, mlx5's direct firmware commands, and the policy has that off.
    pub const DEVX: u64 = 1;
    /// The host's GPUs export no dma-buf, so their memory cannot be registered.
    pub const GPU_DMA_BUF: u64 = 2;
    /// The devices have stable names, and not the host's, which the kernel's RDMA netlink would give.
    pub const HOST_NAMES: u64 = 4;
}

/// The cause and the fix of [`lacks::GPU_DMA_BUF`], for both the worker's log and a program's standard error.
pub const NO_GPU_DMA_BUF: &str = "NVIDIA's proprietary module exports no dma-buf, and nvidia-peermem cannot work \
    behind the proxy, so NCCL and UCX copy GPU data through host memory, which is slower; install NVIDIA's open kernel \
    module on the host, such as the package nvidia-open";

/// How many notices are kept.
pub const KEPT: usize = 16;

crate::plain! {
    /// The file's contents: a ring buffer of the latest notices.
    pub struct NoticeRing {
        /// How many notices have been written in all. The worker raises it after it has written each.
        pub count: u64,
        /// The device and inode of the worker's log. A program whose standard error is that file prints no notice,
        /// since the worker has logged the same line there.
        pub log: [u64; 2],
        /// Not 0 once the worker has replaced its parser, the process that serves the nodes, after a crash.
        pub has_restarted: u64,
        /// The [`lacks`] bits of this sandbox, which the worker sets before any program runs.
        pub lacks: u64,
        /// The latest notices. Notice number `n`, counted from 0, is at index `n % KEPT`.
        pub notices: [Notice; KEPT],
    }
}

crate::plain! {
    /// The explanation of one failed call.
    pub struct Notice {
        /// The error that the call failed with, by which the preload finds the notice.
        pub errno: i32,
        /// How many bytes of `text` are in use.
        pub len: u32,
        /// Identifies the cause: equal for notices that differ only in their numbers, and never 0. A program prints
        /// one notice of each kind.
        pub kind: u64,
        /// The line to print, with its newline.
        pub text: [[u8; 32]; 20],
    }
}
