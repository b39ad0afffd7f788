//! Leaves the worker the least that it needs.

mod syscalls;

use anyhow::Context;
use passthrough::gvisor::MAX_WATCHES;
use proxycore::policy::{Limits, Resource};
use rustix::process::{self, Rlimit, getrlimit, setrlimit};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities, set_no_new_privs,
};

use crate::conditions::WORKER_CAPABILITIES;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Call this before the first thread starts: capabilities are per thread. A driver honours `CAP_NET_RAW`,
/// `CAP_IPC_LOCK` and `CAP_SYS_RAWIO`, and the worker's calls must not lend them to the sandbox.
pub fn drop_capabilities() -> anyhow::Result<()> {
    for bit in 0..u64::BITS {
        // It fails past the kernel's last capability, or without CAP_SETPCAP. `no_new_privs` covers that.
        let _ = remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    }
    set_no_new_privs(true)?;
    keep_only(lasting_capabilities() | CapabilitySet::MKNOD)
}

/// Call this when everything is open, and before any thread that serves the tenant starts.
pub fn confine() -> anyhow::Result<()> {
    keep_only(lasting_capabilities())?;
    syscalls::restrict().context("cannot install the worker's seccomp filter")
}

fn lasting_capabilities() -> CapabilitySet {
    WORKER_CAPABILITIES.iter().map(|(bit, _)| *bit).collect()
}

fn keep_only(wanted: CapabilitySet) -> anyhow::Result<()> {
    let kept = capabilities(None)?.effective & wanted;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: CapabilitySet::empty(),
    };
    Ok(set_capabilities(None, sets)?)
}

/// Sets the worker's limits to what a job that used all of its own would need. They are a backstop: the
/// policy's limits refuse first. Thread stacks count as memory, so this bounds the threads too.
pub fn bound_resources(limits: &Limits, devices: usize, is_gvisor: bool) -> anyhow::Result<()> {
    let most = |resource| limits.in_force(resource).unwrap_or(0);
    let holders = most(Resource::OpenFiles) + most(Resource::Delegates);
    set_limit(
        process::Resource::Nofile,
        4096 + nodes(devices) * 1024 + holders * 8,
    )?;
    set_limit(
        process::Resource::Data,
        memory_bound(limits, devices, is_gvisor),
    )
}

/// The most memory that a worker needs for itself.
pub fn memory_bound(limits: &Limits, devices: usize, is_gvisor: bool) -> u64 {
    let most = |resource| limits.in_force(resource).unwrap_or(0);
    // Each program has a thread that watches its pinned buffers.
    let watching =
        u64::from(is_gvisor) * (most(Resource::Delegates) * 512 * KIB + MAX_WATCHES * 512);
    let regions = most(Resource::Mrs) + most(Resource::DevxObjects);
    // A node has up to 64 calls under way, with their threads and buffers.
    128 * MIB
        + nodes(devices) * 96 * MIB
        + most(Resource::Delegates) * 256 * KIB
        + most(Resource::OpenFiles) * 16 * KIB
        + most(Resource::CmIds) * KIB
        + regions * 192
        + watching
}

/// One more for rdma_cm, and one for gVisor's events.
fn nodes(devices: usize) -> u64 {
    devices as u64 + 2
}

fn set_limit(resource: process::Resource, wanted: u64) -> anyhow::Result<()> {
    let set = |value| {
        let (current, maximum) = (Some(value), Some(value));
        setrlimit(resource, Rlimit { current, maximum })
    };
    // Raising the hard limit takes CAP_SYS_RESOURCE, and for descriptors stops at `fs.nr_open`.
    set(wanted)
        .or_else(|_| set(getrlimit(resource).maximum.unwrap_or(wanted)))
        .with_context(|| format!("cannot set the worker's {resource:?} limit"))
}
