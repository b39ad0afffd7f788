//! The rdma_cm ABI, and the confinement of its ids to a grant's devices.
//!
//! One node serves all of a host's devices, and the kernel picks an id's device by its address. So a
//! [`Session`] asks the kernel where each id ended up, and lets none be used or seen outside the grant.

mod address;
mod channel;
mod command;
mod event;
mod host;
mod operations;
mod queue;
mod session;
#[cfg(test)]
mod tests;

pub use command::{Command, decode};
pub use host::{Host, HostFile, Scope};
pub use operations::{Kind, OPERATIONS, Operation};
pub use session::{Manager, Session};

/// The node's name, in `/dev/infiniband` and in logs.
pub const NODE: &str = "rdma_cm";
