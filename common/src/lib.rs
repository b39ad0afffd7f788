//! What several parts of rdmaproxy need, and has nothing to do with RDMA: logs, state files and namespaces.

pub mod files;
pub mod handshake;
pub mod log;
pub mod logs;
pub mod namespace;
pub mod netlink;
pub mod proc_status;
pub mod shell;
pub mod text;

/// Where workers keep their sockets, and grants their mounts. It does not outlive a reboot.
pub const RUN_DIRECTORY: &str = "/run/rdmaproxy";

/// The directory of the RDMA device nodes, on the host and in a sandbox.
pub const NODES: &str = "/dev/infiniband";
