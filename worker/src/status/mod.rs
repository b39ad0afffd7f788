//! What workers, the processes that serve sandboxes, share with their parents and with `rdmaproxy status`: the format
//! of the report, the [`sockets`] on which running workers answer, and the records of workers that have [`ended`].

pub mod ended;
mod report;
pub mod sockets;

pub use report::{
    DeviceStatus, EndedWorker, GrantStatus, PortStatus, RefusalKind, Refusals, StatusReport,
    UnresponsiveWorker, Usage,
};
