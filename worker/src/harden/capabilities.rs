//! Drops the capabilities of the worker, the host process that serves a sandbox, in two steps: most at its start, and
//! `CAP_MKNOD` once its nodes exist.

use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities, set_no_new_privs,
};

use crate::conditions::WORKER_CAPABILITIES;

/// Drops all capabilities but [`WORKER_CAPABILITIES`] and `CAP_MKNOD`, and any way to regain them by `exec`.
///
/// Drivers honour `CAP_NET_RAW`, `CAP_IPC_LOCK` and `CAP_SYS_RAWIO`, and a call that the worker makes for the
/// sandbox must not have them. Capabilities are per thread, so call this before the first thread starts.
pub fn drop_capabilities() -> anyhow::Result<()> {
    for bit in 0..u64::BITS {
        // This fails past the kernel's last capability, and without CAP_SETPCAP. `no_new_privs` is enough then.
        let _ = remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    }
    set_no_new_privs(true)?;
    keep_worker_capabilities_and(CapabilitySet::MKNOD)
}

/// Drops this thread's capabilities, except for [`WORKER_CAPABILITIES`] and `extra`.
pub fn keep_worker_capabilities_and(extra: CapabilitySet) -> anyhow::Result<()> {
    let wanted: CapabilitySet = WORKER_CAPABILITIES.iter().map(|(bit, _)| *bit).collect();
    let kept = capabilities(None)?.effective & (wanted | extra);
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}
