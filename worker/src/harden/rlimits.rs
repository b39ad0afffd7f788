//! Bounds the memory and descriptors of the worker, the host process that serves a sandbox, by what the policy's limits
//! let its sandbox ask of it.
//!
//! These bounds are a backstop: the policy's limits refuse a call first. A delegate, which several of the sums
//! count, is a task in a program's address space through which the worker makes system calls.
//!
//! Each sum is a fixed base, plus an allowance for each node and for each object that a limit permits.

use anyhow::Context;
use passthrough::gvisor::MAX_WATCHES;
use proxycore::policy::{Limits, Resource};
use rustix::process::{self, Rlimit, getrlimit, setrlimit};

use crate::spec::Spec;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// Sets `RLIMIT_NOFILE` and `RLIMIT_DATA` to what the parser or the broker, which inherit them, needs for a sandbox that
/// uses all of its limits on `devices` devices.
pub fn set_resource_limits(spec: &Spec, devices: usize) -> anyhow::Result<()> {
    let limits = &spec.policy.limits;
    let limit = |resource| limits.in_force(resource).unwrap_or(0);
    let files_and_delegates = limit(Resource::OpenFiles) + limit(Resource::Delegates);
    set_limit(
        process::Resource::Nofile,
        8192 + max_nodes(devices) * 1024 + files_and_delegates * 12,
    )?;
    set_limit(
        process::Resource::Data,
        memory_bound(limits, devices, spec.gvisor.is_some()),
    )
}

/// The most threads that the parser needs, which is also the most channels that it needs to the broker.
pub fn max_threads(spec: &Spec, devices: usize) -> u64 {
    // A node has up to 64 calls under way. Under gVisor each program has a delegate, and a thread that watches it.
    64 + max_nodes(devices) * 64
        + 2 * spec
            .policy
            .limits
            .in_force(Resource::Delegates)
            .unwrap_or(0)
}

/// Limits the tasks of the user that this process is about to become.
pub fn limit_threads(count: u64) -> anyhow::Result<()> {
    set_limit(process::Resource::Nproc, count)
}

/// The most memory, in bytes, that a worker needs for a sandbox that uses all of `limits` on `devices` devices.
pub fn memory_bound(limits: &Limits, devices: usize, is_gvisor: bool) -> u64 {
    let limit = |resource| limits.in_force(resource).unwrap_or(0);
    // Under gVisor each program has a thread that watches its pinned buffers, and each buffer has a record.
    let gvisor_watches =
        u64::from(is_gvisor) * (limit(Resource::Delegates) * 512 * KIB + MAX_WATCHES * 512);
    // DEVX objects, which mlx5's direct firmware commands make, get the same allowance as memory regions.
    let regions = limit(Resource::Mrs) + limit(Resource::DevxObjects);
    // A node has up to 64 calls under way, with their threads and buffers.
    128 * MIB
        + max_nodes(devices) * 96 * MIB
        + limit(Resource::Delegates) * 512 * KIB
        + limit(Resource::OpenFiles) * 16 * KIB
        + limit(Resource::CmIds) * KIB
        + regions * 192
        + gvisor_watches
}

/// The most nodes that a worker serves: one for each device, one for rdma_cm, and one for gVisor's events.
fn max_nodes(devices: usize) -> u64 {
    devices as u64 + 2
}

/// Sets a soft and hard limit to `wanted`, or to the present hard limit if that cannot be raised.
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
