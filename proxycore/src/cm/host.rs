//! The traits through which the rdma_cm code reaches the host.

use std::sync::Arc;

use super::CmCommand;
use crate::{Caller, Failure, OnReady};

/// The host's `rdma_cm` node.
pub trait CmHost: Send + Sync {
    /// Opens the node.
    fn open(&self) -> Result<Arc<dyn CmHostFile>, Failure>;
}

/// One open rdma_cm file of the host. It never waits for an event, and dropping it closes it.
pub trait CmHostFile: Send + Sync {
    /// Runs a command, and stores the response in it. A new id is made in the caller's network
    /// namespace.
    fn call(&self, caller: Caller, command: &mut CmCommand) -> Result<(), Failure>;

    /// The file's descriptor number in the proxy, by which `MIGRATE_ID` names it.
    fn descriptor(&self) -> i32;

    /// Arranges for `on_event` to be called, on another thread, whenever the kernel queues an
    /// event.
    fn watch(&self, on_event: OnReady) -> Result<(), Failure>;
}

/// The devices that a sandbox was granted, to which its ids (rdma_cm's sockets) are confined.
pub trait DeviceScope: Send + Sync {
    /// Whether a device is granted. It is named by the kernel's index, since GUIDs need not be
    /// unique.
    fn has_device(&self, index: u32) -> bool;

    /// Returns a message for the operator if the caller has no address on any granted device.
    fn explain_missing_address(&self, caller: Caller) -> Option<String>;
}
