//! Utilities that several crates of rdmaproxy share: logging, state files, text files, mounts, namespaces, netlink,
//! `/proc`, threads, the forking of helpers and the messages to them, and the addresses that a kernel without `mseal`
//! needs guarded.

pub mod children;
pub mod files;
pub mod fork;
pub mod handshake;
pub mod log;
pub mod logs;
pub mod low_addresses;
pub mod mount;
pub mod namespace;
pub mod netlink;
pub mod packet;
pub mod proc_status;
pub mod retry;
pub mod shell;
pub mod task;
pub mod text;
pub mod threads;

/// The directory of all run-time state: grants, workers' sockets, locks and logs. A reboot empties it.
pub const RUN_DIRECTORY: &str = "/run/rdmaproxy";

/// The directory of the RDMA device nodes, on the host and in a sandbox.
pub const NODES: &str = "/dev/infiniband";
