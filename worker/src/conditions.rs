//! What the host and the worker must offer for the invariants to hold.

use anyhow::bail;
use proxycore::policy::Isolation;
use rustix::thread::{CapabilitySet, capabilities};

/// What a worker uses after it has started.
pub const WORKER_CAPABILITIES: [(CapabilitySet, &str); 6] = [
    (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN"),
    (CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE"),
    // To give a delegate its caller's limits and CPUs, and to end it.
    (CapabilitySet::SYS_RESOURCE, "CAP_SYS_RESOURCE"),
    (CapabilitySet::SYS_NICE, "CAP_SYS_NICE"),
    (CapabilitySet::KILL, "CAP_KILL"),
    // To read another user's `/proc/PID/auxv`.
    (CapabilitySet::DAC_READ_SEARCH, "CAP_DAC_READ_SEARCH"),
];

/// Fails, naming the fix, unless this process could start a worker that serves nodes.
pub fn require_privileges() -> anyhow::Result<()> {
    let held = capabilities(None)?.effective;
    let needed = WORKER_CAPABILITIES
        .into_iter()
        .chain([(CapabilitySet::MKNOD, "CAP_MKNOD")]);
    let missing: Vec<_> = needed
        .filter(|(bit, _)| !held.contains(*bit))
        .map(|(_, name)| name)
        .collect();
    if !rustix::process::geteuid().is_root() {
        bail!(
            "serving devices takes root's privileges (CAP_SYS_ADMIN, CAP_SYS_PTRACE); run it with sudo"
        );
    }
    if !missing.is_empty() {
        bail!(
            "this process lacks {}; run it as root with those capabilities",
            missing.join(", ")
        );
    }
    let status = std::fs::read_to_string("/proc/self/status")?;
    if status
        .lines()
        .any(|line| line.starts_with("Seccomp:") && !line.ends_with('0'))
    {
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

/// Strict isolation fails on an unmet condition. Best effort returns what is then not guaranteed.
pub fn waived(isolation: Isolation) -> anyhow::Result<Vec<String>> {
    if passthrough::has_mseal() {
        return Ok(Vec::new());
    }
    let lack =
        "this kernel has no mseal, so a hostile thread could change a call after it was checked";
    match isolation {
        Isolation::Strict => bail!(
            "{lack}; use Linux 6.10 or later, or set `isolation = \"best-effort\"` in the policy"
        ),
        Isolation::BestEffort => Ok(vec![lack.to_owned()]),
    }
}
