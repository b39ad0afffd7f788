//! The ABI of the connection manager, `rdma_cm`, and the confinement of its ids to the devices that
//! a sandbox was granted.
//!
//! An id is rdma_cm's counterpart of a socket. One device file serves all of a host's RDMA devices,
//! and the kernel picks an id's device by the address that the id is bound or resolved to. So a
//! [`CmSession`], which is one open of that file, asks the kernel which device each id ended up on,
//! and lets the sandbox neither use nor see an id on any other device. A sandbox's sessions share a
//! [`ConnectionManager`], which reaches the kernel through a [`CmHost`].

mod address;
mod channel;
mod command;
mod event;
mod host;
mod manager;
mod operations;
mod session;
#[cfg(test)]
mod tests;

pub use command::{CmCommand, decode};
pub use host::{CmHost, CmHostFile, DeviceScope};
pub use manager::ConnectionManager;
pub use operations::{CmKind, CmOperation, OPERATIONS};
pub use session::CmSession;

/// The node's name, in `/dev/infiniband` and in logs.
pub const NODE: &str = "rdma_cm";
