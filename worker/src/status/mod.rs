//! What workers, the processes that serve sandboxes, share with their parents and with `rdmaproxy status`: the format
//! of the report, the [`sockets`] on which running workers answer, and the records of each grant's [`origin`], of
//! [`waived`] conditions and of workers that have [`ended`].

pub mod ended;
pub mod origin;
mod report;
pub mod sockets;
pub mod waived;
mod workload;

pub use report::{
    Crashes, DeviceStatus, EndedWorker, GrantStatus, PolicyState, PolicyStatus, PortStatus,
    RefusalKind, Refusals, StatusReport, UnresponsiveWorker, Usage,
};
pub use workload::Workload;
