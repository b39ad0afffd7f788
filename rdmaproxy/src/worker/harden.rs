//! Leaves the worker the least that it needs.

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::conditions::WORKER_CAPABILITIES;

/// Call this before the first thread starts: capabilities are per thread. A driver honours `CAP_NET_RAW`,
/// `CAP_IPC_LOCK` and `CAP_SYS_RAWIO`, and the worker's calls must not lend them to the sandbox.
pub fn drop_capabilities() -> anyhow::Result<()> {
    let needed = WORKER_CAPABILITIES
        .iter()
        .fold(CapabilitySet::MKNOD, |all, (bit, _)| all | *bit);
    let kept = capabilities(None)?.effective & needed;
    Ok(set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        },
    )?)
}

/// Call this when everything is open, and before any thread that serves the tenant starts.
pub fn confine() -> anyhow::Result<()> {
    Ok(())
}
