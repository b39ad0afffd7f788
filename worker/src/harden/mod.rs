//! Limits what the worker, the host process that serves a sandbox, can itself do: its capabilities, its system calls,
//! its memory and its descriptors. It parses an untrusted sandbox's requests as root, so it keeps no more than it
//! needs.

mod capabilities;
mod rlimits;
mod syscalls;

use anyhow::Context;
use rustix::thread::CapabilitySet;

pub use capabilities::drop_capabilities;
pub use rlimits::{memory_bound, set_resource_limits};

/// Drops `CAP_MKNOD` and installs the seccomp allow-list, for this thread and those that it starts from now on.
///
/// Call this when all nodes and sockets exist, and before any thread that serves the sandbox starts. Code that runs
/// afterwards may make only the system calls that `syscalls.rs` lists.
pub fn confine() -> anyhow::Result<()> {
    capabilities::keep_worker_capabilities_and(CapabilitySet::empty())?;
    syscalls::restrict().context("cannot install the worker's seccomp filter")
}
