//! The manifest: a description of what a worker, the host process behind a sandbox's RDMA devices, serves.
//!
//! The worker sends it to the process that started it, and stores it in its `library` mount for later commands.
//! Those may be of another release, so the field names are a stored format.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The file name of the preload, the library that programs in the sandbox load, in a worker's `library` mount.
pub const PRELOAD_FILE: &str = "librdmaproxy-preload.so";
/// The file name of the [`Manifest`] in a worker's `library` mount.
pub const MANIFEST_FILE: &str = "manifest.json";

/// What a running worker serves: all that is needed to put its mounts into a sandbox.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    /// The [`Manifest::VERSION`] of the worker that wrote it.
    pub version: u32,
    /// The worker's unique id, which the mount table shows as the source of each of its mounts.
    pub instance: String,
    /// The worker's process id, in its own pid namespace.
    pub worker_pid: u32,
    /// The host's names of the devices that are served, such as `mlx5_0`.
    pub devices: Vec<String>,
    /// The stable name of each of `devices`. Empty if the sandbox sees the host's names.
    #[serde(default)]
    pub stable_names: Vec<String>,
    /// The device nodes in the worker's `nodes` mount. Empty if it serves only sysfs.
    pub nodes: Vec<NodeNumber>,
    /// The directories of the view (the filtered sysfs) to bind-mount over the same directories of a Linux
    /// sandbox's `/sys`. They are relative to `/sys`, and in mount order.
    pub covers: Vec<PathBuf>,
    /// The directories to bind-mount in place of `covers` under runsc, whose own `/sys` is nearly empty.
    pub runsc_covers: Vec<PathBuf>,
    /// Whether the policy lets the sandbox open RDMA netlink sockets.
    #[serde(default)]
    pub shows_netlink: bool,
    /// Whether the sandbox's seccomp filter must guard the low addresses, because the worker keeps checked calls there.
    #[serde(default)]
    pub has_low_windows: bool,
}

impl Manifest {
    /// The version of the format that this build writes, and the newest that it reads.
    pub const VERSION: u32 = 1;

    /// The names under which the sandbox sees the devices.
    pub fn sandbox_names(&self) -> &[String] {
        match self.stable_names.is_empty() {
            true => &self.devices,
            false => &self.stable_names,
        }
    }
}

/// The name and device number of a character device that the worker serves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeNumber {
    /// The file name in `/dev/infiniband`, such as `uverbs0`.
    pub name: String,
    /// The major number of the worker's CUSE device.
    pub major: u32,
    /// The minor number of the worker's CUSE device, which differs from that of the host's node.
    pub minor: u32,
}
