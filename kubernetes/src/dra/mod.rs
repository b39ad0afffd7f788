//! The driver for Dynamic Resource Allocation (DRA), which makes each ResourceClaim a grant.
//!
//! The scheduler gives a published device to one claim only. So each RDMA device is published several times, and each
//! of those copies is a *slot*.
//!
//! | Modules | Job |
//! |---|---|
//! | `command` | The entry point of `rdmaproxy dra-driver`, and its loops |
//! | `config`, `node`, `slots` | Which of the node's devices are published, and with what names and attributes |
//! | `publisher` | Keeping the node's ResourceSlices equal to that |
//! | `registration`, `service` | The sockets, and the kubelet's calls on them |
//! | `claim`, `policy` | What a claim was allocated, and the policy that its class and it give |
//! | `claim_grants` | Starting and ending the grant of a claim |
//! | `upkeep` | Replacing grants whose worker has died, and reporting changed policies |

mod claim;
mod claim_grants;
mod command;
mod config;
mod node;
mod policy;
mod publisher;
mod registration;
mod service;
mod slots;
mod upkeep;

pub(crate) use claim::{classes_of, covers};
pub use command::{DriverOptions, serve};

/// The driver's name in ResourceSlices, DeviceClasses and claims.
pub(crate) const DRIVER: &str = "rdmaproxy.io";
