//! Limits what the worker's two children can do. The parser reads an untrusted sandbox's requests, so it keeps no
//! privilege at all. The broker acts on the sandbox's tasks for it, and keeps what that takes.

mod rlimits;
mod syscalls;

use std::os::fd::OwnedFd;

use anyhow::{Context, ensure};
use broker::HostNode;
use rustix::fs::{AtFlags, FileType, Mode, chmodat, mknodat};
use rustix::mount::MountAttrFlags;
use rustix::process::{
    DumpableBehavior, Gid, Pid, Signal, Uid, chdir, chroot, fchdir, getppid, set_dumpable_behavior,
    set_parent_process_death_signal,
};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities, set_no_new_privs, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};

use crate::conditions::BROKER_CAPABILITIES;
pub use rlimits::{max_threads, memory_bound, set_resource_limits};

/// A parser's user and group id is this plus its process id, so no two share one. systemd's table of ids leaves the
/// range from here unused, above those of users and containers.
const FIRST_PARSER_ID: u32 = 0x7000_0000;

/// Makes the parser's root directory: a detached tmpfs that it cannot write. It is empty but for a node of the host's
/// rdma_cm, whose files the parser must open itself.
pub fn create_root(rdma_cm: Option<&HostNode>) -> std::io::Result<OwnedFd> {
    let attributes = MountAttrFlags::MOUNT_ATTR_NOEXEC | MountAttrFlags::MOUNT_ATTR_NOSUID;
    let root = common::mount::create("tmpfs", &[("mode", "555"), ("size", "4k")], attributes)?;
    if let Some(node) = rdma_cm {
        let (name, mode) = (proxycore::cm::NODE, Mode::from_raw_mode(0o666));
        mknodat(&root, name, FileType::CharacterDevice, mode, node.number)?;
        chmodat(&root, name, mode, AtFlags::empty())?;
    }
    Ok(root)
}

/// Gives this process an empty root, a user of its own with no capability, and the seccomp allow-list. All of that is
/// per thread, so call this before a second one starts. `root` is from [`create_root`], `threads` is how many it may
/// have, and `worker` is its parent.
pub fn confine_parser(root: &OwnedFd, threads: u64, worker: Pid) -> anyhow::Result<()> {
    rlimits::limit_threads(threads)?;
    // rustix may need `/proc` for its first look at this.
    rustix::param::page_size();
    let enter_root = fchdir(root)
        .and_then(|()| chroot("."))
        .and_then(|()| chdir("/"));
    enter_root.context("cannot change the parser's root (it takes CAP_SYS_CHROOT)")?;
    empty_bounding_set();
    let id = FIRST_PARSER_ID + std::process::id();
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    set_thread_groups(&[])
        .and_then(|()| set_thread_res_gid(gid, gid, gid))
        .and_then(|()| set_thread_res_uid(uid, uid, uid))
        .context("cannot give the parser a user of its own (it takes CAP_SETUID and CAP_SETGID on the host)")?;
    keep_capabilities(CapabilitySet::empty())?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    die_with(worker)?;
    syscalls::restrict().context("cannot install the parser's seccomp filter")
}

/// Drops all capabilities but [`BROKER_CAPABILITIES`]. `worker` is this process's parent. Call this before a second
/// thread starts.
pub fn confine_broker(worker: Pid) -> anyhow::Result<()> {
    empty_bounding_set();
    keep_capabilities(BROKER_CAPABILITIES.iter().map(|(bit, _)| *bit).collect())?;
    die_with(worker)
}

fn empty_bounding_set() {
    for bit in 0..u64::BITS {
        // This fails past the kernel's last capability, and without CAP_SETPCAP. `no_new_privs` is enough then.
        let _ = remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit));
    }
}

/// Drops this thread's capabilities except for `wanted`, and any way to regain them by `exec`.
fn keep_capabilities(wanted: CapabilitySet) -> rustix::io::Result<()> {
    set_no_new_privs(true)?;
    let kept = capabilities(None)?.effective & wanted;
    set_capabilities(
        None,
        CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: CapabilitySet::empty(),
        },
    )
}

/// Has this process killed when its parent, `worker`, ends. A change of credentials undoes that, so it comes last.
fn die_with(worker: Pid) -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid() == Some(worker), "the worker has ended");
    Ok(())
}
