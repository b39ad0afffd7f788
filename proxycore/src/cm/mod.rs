//! The ABI of the connection manager, `rdma_cm`, and the confinement of its ids to the devices that
//! a sandbox was granted.
//!
//! An id is rdma_cm's counterpart of a socket. One node serves all of a host's devices, and the
//! kernel picks an id's device by its address. So a [`CmSession`] asks the kernel which device each
//! id ended up on, and lets the sandbox neither use nor see an id on any other device.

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
