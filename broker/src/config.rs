//! What the broker is told of its grant, the devices that one sandbox was given. None of it comes from the parser.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

/// The settings of one broker.
pub struct Config {
    /// The procfs in which the ids of tasks are looked up.
    pub proc: OwnedFd,
    /// The source of each of the grant's mounts, as the mount table shows it.
    pub mount_source: String,
    /// The device numbers of the nodes that the parser serves.
    pub served_nodes: Vec<u64>,
    /// The directory of those nodes, which is the sandbox's `/dev/infiniband`.
    pub nodes_directory: OwnedFd,
    /// The host's nodes of the granted devices. A request names one by its index here.
    pub devices: Vec<HostNode>,
    /// The host's rdma_cm node, if the policy allows it.
    pub rdma_cm: Option<HostNode>,
    /// The network namespace of the requests that name no task.
    pub network: File,
    /// Whether the sandbox is gVisor's. The parser can then reach only its stubs, the processes that run its programs.
    pub is_gvisor: bool,
    /// The `RLIMIT_MEMLOCK` of each delegate, or `None` to copy its caller's. A delegate is a task in a program's
    /// address space that makes system calls for the broker.
    pub memlock: Option<u64>,
    /// How many channels the parser may have at once. Each has a thread.
    pub max_channels: usize,
    /// The line for the standard error of a program that lacks the preload, our library in the sandbox.
    pub no_preload: &'static str,
    /// Checks the container of a thread. The result is sent to the parser as it is.
    pub check_container: Box<dyn Fn(u32) -> Vec<u8> + Send + Sync>,
}

/// A character device of the host.
#[derive(Clone, Debug)]
pub struct HostNode {
    /// The node's path, such as `/dev/infiniband/uverbs0`.
    pub path: PathBuf,
    /// The node's `st_rdev`.
    pub number: u64,
}
