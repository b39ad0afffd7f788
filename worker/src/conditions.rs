//! Checks that this host and this process can run a worker, the process that serves a sandbox's RDMA calls, and that
//! the worker could isolate its sandbox.
//!
//! Most conditions come from delegates: tasks in a program's address space, which the worker traces and uses to
//! make system calls there. Each error names the unmet condition and its fix.

use anyhow::{bail, ensure};
use common::proc_status::ProcStatus;
use proxycore::policy::Isolation;
use rustix::thread::{CapabilitySet, capabilities};

/// The capabilities that a worker keeps while it serves, with their names for messages.
pub(crate) const WORKER_CAPABILITIES: [(CapabilitySet, &str); 6] = [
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

/// Fails unless this process could start a worker that serves device nodes. That takes root, the worker's capabilities,
/// `CAP_MKNOD`, no seccomp filter, and a setting of the Yama security module that allows tracing.
pub fn require_privileges() -> anyhow::Result<()> {
    let held = capabilities(None)?.effective;
    let needed = WORKER_CAPABILITIES
        .into_iter()
        .chain([(CapabilitySet::MKNOD, "CAP_MKNOD")]);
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

/// Checks that the kernel has what strict isolation needs, which is `mseal`.
///
/// Under strict isolation an unmet condition is an error. Under best effort, this returns a sentence for each.
pub fn check_isolation(isolation: Isolation) -> anyhow::Result<Vec<String>> {
    if passthrough::has_mseal() {
        return Ok(Vec::new());
    }
    let unmet =
        "this kernel has no mseal, so a hostile thread could change a call after it was checked";
    match isolation {
        Isolation::Strict => bail!(
            "{unmet}; use Linux 6.10 or later, or set `isolation = \"best-effort\"` in the policy"
        ),
        Isolation::BestEffort => Ok(vec![unmet.to_owned()]),
    }
}
