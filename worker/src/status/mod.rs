//! What workers, the processes that serve sandboxes, share with their parents and with `rdmaproxy status`: the format
//! of the report, the [`sockets`] on which running workers answer, and the records of [`waived`] conditions and of
//! workers that have [`ended`].

pub mod ended;
mod report;
pub mod sockets;
pub mod waived;

pub use report::{
    Crashes, DeviceStatus, EndedWorker, GrantStatus, PortStatus, RefusalKind, Refusals,
    StatusReport, UnresponsiveWorker, Usage,
};
