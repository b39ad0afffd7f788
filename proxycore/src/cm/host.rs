//! What rdma_cm needs from the outside.

use std::sync::Arc;

use super::CmCommand;
use crate::{Caller, Failure, OnReady};

/// The host's node.
pub trait CmHost: Send + Sync {
    fn open(&self) -> Result<Arc<dyn CmHostFile>, Failure>;
}

/// One open rdma_cm file of the host. It never waits for an event, and dropping it closes it.
pub trait CmHostFile: Send + Sync {
    /// Runs a command, and stores the response in it. An id is made in the caller's network namespace.
    fn call(&self, caller: Caller, command: &mut CmCommand) -> Result<(), Failure>;

    /// What `MIGRATE_ID` names this file by.
    fn descriptor(&self) -> i32;

    /// Has `on_event` called, on another thread, whenever the kernel queues an event.
    fn watch(&self, on_event: OnReady) -> Result<(), Failure>;
}

/// The devices of a grant.
pub trait DeviceScope: Send + Sync {
    /// By the kernel's index, since GUIDs need not be unique.
    fn has_device(&self, index: u32) -> bool;

    /// What to tell the operator, if the caller has no address on any of them.
    fn explain_missing_address(&self, caller: Caller) -> Option<String>;
}
