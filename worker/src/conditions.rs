//! Checks that this host and this process can run a worker, the process that serves a sandbox's RDMA calls, and that
//! the worker could isolate its sandbox.
//!
//! Most conditions come from delegates: tasks in a program's address space, which the worker traces and uses to
//! make system calls there. Each error names the unmet condition and its fix.

use std::path::Path;

use anyhow::{bail, ensure};
use common::proc_status::ProcStatus;
use ocispec::admission::{self, Breach, KernelGaps};
use ocispec::host::HostRoot;
use passthrough::WindowGuard;
use proxycore::policy::{Condition, Policy};
use rustix::thread::{CapabilitySet, capabilities};

/// The capabilities that the broker, the privileged process of a worker, keeps while it serves, with their names for messages.
pub(crate) const BROKER_CAPABILITIES: [(CapabilitySet, &str); 6] = [
    // To make mounts, enter network namespaces, and suspend a delegate's seccomp filters.
    (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN"),
    // To trace delegates, and to reach the memory and descriptors of the sandbox's processes.
    (CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE"),
    // These three are to give a delegate its program's limits and CPU affinity, and to kill it.
    (CapabilitySet::SYS_RESOURCE, "CAP_SYS_RESOURCE"),
    (CapabilitySet::SYS_NICE, "CAP_SYS_NICE"),
    (CapabilitySet::KILL, "CAP_KILL"),
    // To read another user's `/proc/PID/auxv`.
    (CapabilitySet::DAC_READ_SEARCH, "CAP_DAC_READ_SEARCH"),
];

/// The further capabilities that it takes to make the nodes, and to take the parser's privileges away.
const SETUP_CAPABILITIES: [(CapabilitySet, &str); 4] = [
    (CapabilitySet::MKNOD, "CAP_MKNOD"),
    (CapabilitySet::SYS_CHROOT, "CAP_SYS_CHROOT"),
    (CapabilitySet::SETUID, "CAP_SETUID"),
    (CapabilitySet::SETGID, "CAP_SETGID"),
];

/// Fails unless this process could start a worker that serves device nodes. That takes root, the capabilities above,
/// no seccomp filter, and a setting of the Yama security module that allows tracing.
pub fn require_privileges() -> anyhow::Result<()> {
    let held = capabilities(None)?.effective;
    let needed = BROKER_CAPABILITIES.into_iter().chain(SETUP_CAPABILITIES);
    let missing: Vec<_> = needed
        .filter(|(bit, _)| !held.contains(*bit))
        .map(|(_, name)| name)
        .collect();
    ensure!(
        rustix::process::geteuid().is_root(),
        "serving devices takes root's privileges (CAP_SYS_ADMIN, CAP_SYS_PTRACE); run it with sudo"
    );
    ensure!(
        missing.is_empty(),
        "this process lacks {}; run it as root with those capabilities",
        missing.join(", ")
    );
    let status = ProcStatus::of("self")?;
    if status.field("Seccomp").is_some_and(|mode| mode != "0") {
        bail!(
            "a process under a seccomp filter cannot hold delegates; run it on the host, or in an unconfined container"
        );
    }
    if std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
        .is_ok_and(|scope| scope.trim() == "3")
    {
        bail!(
            "kernel.yama.ptrace_scope is 3, which forbids tracing delegates; set it to 2 or lower, and reboot"
        );
    }
    Ok(())
}

/// Finds out what this kernel lacks. A seccomp filter on this process can make it seem to
/// lack more.
pub fn kernel_gaps() -> KernelGaps {
    let udmabuf = HostRoot::at(None).device_number(Path::new("/sys/class/misc/udmabuf"));
    KernelGaps {
        lacks_mseal: !passthrough::has_mseal(),
        unsafe_udmabuf: udmabuf.filter(|_| !passthrough::udmabuf_respects_seals()),
    }
}

/// Chooses what keeps the windows of a sandbox on this kernel in place. A window is the memory from which the kernel
/// reads the sandbox's checked calls.
pub fn window_guard(policy: &Policy) -> WindowGuard {
    if passthrough::has_mseal() {
        WindowGuard::Mseal
    } else if policy.waived().contains(&Condition::WindowGuard) {
        WindowGuard::None
    } else {
        WindowGuard::LowAddresses
    }
}

/// Checks the conditions that concern the host, for a sandbox that runs on its kernel. Fails if one is unmet and
/// `policy` does not waive it. Otherwise returns the waived ones that are unmet.
pub fn check_host(policy: &Policy) -> anyhow::Result<Vec<Breach>> {
    let cause = match window_guard(policy) {
        WindowGuard::Mseal => None,
        WindowGuard::LowAddresses => check_lowest_address(),
        WindowGuard::None => Some(
            "this kernel has no mseal, and the policy waives the seccomp rules that take its place, so a hostile \
             thread could change a call after it was checked: remove the waiver, or use Linux 6.10 or later"
                .to_owned(),
        ),
    };
    let breaches = Vec::from_iter(cause.map(|cause| Breach::new(Condition::WindowGuard, cause)));
    admission::enforce(&breaches, &policy.waived())?;
    Ok(breaches)
}

/// Returns the cause if `vm.mmap_min_addr` rules low windows out. At 0, a heap can start at address 0, and the `brk(0)`
/// that every program needs would unmap them. A high value leaves them no room.
fn check_lowest_address() -> Option<String> {
    let setting = HostRoot::at(None).text("/proc/sys/vm/mmap_min_addr");
    let setting = setting.unwrap_or_else(|| "unknown".to_owned());
    let fits = |lowest| lowest > 0 && WindowGuard::low_windows().any(|window| window >= lowest);
    (!setting.parse().is_ok_and(fits)).then(|| {
        format!(
            "this kernel has no mseal, and what takes its place does not work while vm.mmap_min_addr is {setting}: \
             run `sysctl vm.mmap_min_addr=65536`"
        )
    })
}
