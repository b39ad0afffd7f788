//! Decides whether a container can be isolated from the host's RDMA devices, from its OCI spec.
//!
//! A breach is a setting that would let the container past the proxy. Each leaves one named condition unmet, which the
//! operator's policy may waive.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use anyhow::ensure;
use common::{NODES, RUN_DIRECTORY};
use oci_spec::runtime::Mount;
use proxycore::policy::Condition;
use serde_json::Value;

use crate::config::{self, Config, SECCOMP};
use crate::host::{DeviceNumber, HostNode, HostRoot};
use crate::view_mounts::SpecMount;
use crate::{device_rules, nvidia, seccomp};

/// The annotation with which crun loads a compiled seccomp filter, which cannot be checked, in place of the spec's.
const RAW_FILTER: &str = "run.oci.seccomp_bpf_data";
/// The annotations in which containerd and CRI-O name a container's pod.
const POD_NAMES: [&str; 2] = ["io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"];

/// One reason why a condition of strict isolation is not met. It displays as the condition's name and the cause.
#[derive(Clone, Debug)]
pub struct Breach {
    /// The condition that is not met.
    pub condition: Condition,
    /// A sentence that names the setting and its fix.
    pub cause: String,
}

impl Breach {
    /// Makes a breach of `condition`.
    pub fn new(condition: Condition, cause: impl Into<String>) -> Breach {
        let cause = cause.into();
        Breach { condition, cause }
    }

    /// The line for the log if the breach is waived.
    pub fn warning(&self) -> String {
        format!("isolation is best-effort: {self}")
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.condition.key(), self.cause)
    }
}

/// What the host's kernel lacks, and a container's spec must make up for.
#[derive(Clone, Copy, Debug, Default)]
pub struct KernelGaps {
    /// Whether it has no `mseal`, so that a seccomp profile must guard the low addresses.
    pub lacks_mseal: bool,
    /// The number of `/dev/udmabuf`, if that may give write access to sealed memory.
    pub unsafe_udmabuf: Option<DeviceNumber>,
}

/// Returns the breaches of a container that runs on the host's kernel, as under runc or crun. `nodes` are the host's
/// own RDMA nodes. Fails if the spec is malformed.
pub fn breaches(
    config: &Config,
    host: &HostRoot,
    nodes: &[HostNode],
    gaps: KernelGaps,
) -> anyhow::Result<Vec<Breach>> {
    let mut found = Vec::new();
    let rules = config.device_rules()?;
    if device_rules::allow_host_nodes(&rules, nodes) {
        let mut cause = "its device rules let it open the host's own RDMA nodes: drop --privileged and wildcard \
             device rules, and with a standing grant, drop /dev/infiniband from its devices"
            .to_owned();
        if nvidia::asks_for_all_nodes(config)? {
            cause += &format!(" and {} from its environment", nvidia::MOFED);
        }
        found.push(Breach::new(Condition::HostNodes, cause));
    }
    if (gaps.unsafe_udmabuf).is_some_and(|number| device_rules::allow(&rules, number)) {
        found.push(Breach::new(
            Condition::Udmabuf,
            "it may open /dev/udmabuf, with which this kernel lets it change a call after it was checked: \
             drop that device, or update the kernel",
        ));
    }
    // With CAP_SYS_RAWIO a heap can start at address 0, and `brk(0)` then unmaps the low addresses.
    let raw_io = gaps.lacks_mseal.then_some("CAP_SYS_RAWIO");
    for capability in ["CAP_SYS_ADMIN", "CAP_SYS_MODULE"]
        .into_iter()
        .chain(raw_io)
    {
        if has_on_host(config, capability)? {
            let cause = format!(
                "it has {capability} on the host, which gets past any proxy: drop it, or use a user namespace"
            );
            found.push(Breach::new(Condition::Capabilities, cause));
        }
    }
    // Only a new pid namespace passes. In a shared one, processes that are not under this container's seccomp profile
    // could take its device file.
    match config.namespace("pid")? {
        Some(namespace) if namespace.path.is_none() => {}
        _ => found.push(Breach::new(
            Condition::PidNamespace,
            "it shares a pid namespace with processes that may call pidfd_getfd: give it its own \
             (no --pid, hostPID or shareProcessNamespace)",
        )),
    }
    found.extend(seccomp_breaches(config, gaps)?);
    found.extend(mounts_over_the_view(&config.mounts()?, host));
    Ok(found)
}

/// Returns a breach for each kind of call that the container's seccomp profile must deny, and may not.
fn seccomp_breaches(config: &Config, gaps: KernelGaps) -> anyhow::Result<Vec<Breach>> {
    let profile = config.part(SECCOMP)?.unwrap_or(&Value::Null);
    let fix = match POD_NAMES.iter().any(|key| config.annotation(key).is_some()) {
        true => {
            "in its pod, set securityContext.seccompProfile to {type: Localhost, localhostProfile: rdmaproxy/default.json}"
        }
        false => {
            "run it with the profile that `rdmaproxy oci seccomp` prints on this host, or through rdmaproxy-runtime"
        }
    };
    let check = |condition, passes: fn(&Value) -> bool, fault: &str| {
        let cause = match config.annotation(RAW_FILTER) {
            Some(_) => {
                format!("its seccomp filter cannot be checked: remove the annotation {RAW_FILTER}")
            }
            None if passes(profile) => return None,
            None => format!("its seccomp profile {fault}: {fix}"),
        };
        Some(Breach::new(condition, cause))
    };
    let fault = "allows pidfd_getfd, which could take the host's device";
    let mut found = Vec::from_iter(check(
        Condition::PidfdGetfd,
        seccomp::denies_pidfd_getfd,
        fault,
    ));
    if gaps.lacks_mseal {
        let fault = "lacks the rules that take the place of mseal on this kernel, so it could change a call after \
                     it was checked";
        found.extend(check(
            Condition::WindowGuard,
            seccomp::guards_low_addresses,
            fault,
        ));
    }
    Ok(found)
}

/// Returns a breach for each mount that hides a part of the view (the filtered sysfs) behind the host's own sysfs.
///
/// This concerns a standing grant, a named set of devices that is served before any container asks for it: the engine
/// has then put the view's mounts among the spec's own, and they are known by their source in rdmaproxy's run
/// directory.
fn mounts_over_the_view(mounts: &[Mount], host: &HostRoot) -> Vec<Breach> {
    let (mut view_dirs, mut found) = (Vec::new(), Vec::new());
    for mount in mounts {
        if config::bind_source(mount).is_some_and(|source| source.starts_with(RUN_DIRECTORY)) {
            view_dirs
                .extend(Some(config::destination(mount)).filter(|path| path.starts_with("/sys")));
        } else if SpecMount::of(mount, host).exposes_host_devices(&view_dirs) {
            let cause = format!(
                "its mount on {:?} shows the host's other devices: remove it",
                mount.destination()
            );
            found.push(Breach::new(Condition::SysfsMounts, cause));
        }
    }
    found
}

/// Returns the breaches of a container that runs under gVisor: the bind mounts that lead to the host's
/// `/dev/infiniband`. runsc has no device cgroup, and its file server opens any node that it finds in a bind mount.
pub fn breaches_under_runsc(config: &Config) -> anyhow::Result<Vec<Breach>> {
    let mounts = config.mounts()?;
    let sources = mounts.iter().filter_map(config::bind_source);
    let reaches_nodes = |source: &&Path| {
        let source = source.canonicalize().unwrap_or_else(|_| source.into());
        Path::new(NODES).starts_with(&source) || source.starts_with(NODES)
    };
    let breach = |source: &Path| {
        let cause = format!(
            "its mount of {source:?} leads to the host's own RDMA nodes: remove it, or mount less"
        );
        Breach::new(Condition::HostNodes, cause)
    };
    Ok(sources.filter(reaches_nodes).map(breach).collect())
}

/// Whether the container is privileged: its rules allow all devices, and it has `CAP_SYS_ADMIN` on the host.
pub fn is_privileged(config: &Config) -> anyhow::Result<bool> {
    Ok(device_rules::allow_all(&config.device_rules()?) && has_on_host(config, "CAP_SYS_ADMIN")?)
}

/// Fails unless the condition of every breach is among `waived`. The error names each other breach, and the line of the
/// policy that would let the sandbox run.
pub fn enforce(breaches: &[Breach], waived: &BTreeSet<Condition>) -> anyhow::Result<()> {
    let refused = breaches.iter().filter(|it| !waived.contains(&it.condition));
    let refused: Vec<_> = refused.map(Breach::to_string).collect();
    let needed = breaches
        .iter()
        .map(|breach| &breach.condition)
        .chain(waived);
    let needed: BTreeSet<_> = needed.map(|condition| condition.key()).collect();
    ensure!(
        refused.is_empty(),
        "the sandbox cannot be isolated: {}. To run it anyway, put `waive = {:?}` in the policy",
        refused.join("; "),
        Vec::from_iter(needed)
    );
    Ok(())
}

/// Whether the container has a capability in the host's user namespace.
fn has_on_host(config: &Config, capability: &str) -> anyhow::Result<bool> {
    Ok(config.has_capability(capability)? && config.namespace("user")?.is_none())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_told_the_fix_for_a_pod() {
        let cause = |spec| {
            let found = seccomp_breaches(&Config(spec), KernelGaps::default()).unwrap();
            found[0].cause.clone()
        };
        assert!(cause(json!({})).contains("`rdmaproxy oci seccomp`"));
        let of_pod = cause(json!({"annotations": {POD_NAMES[0]: "job"}}));
        assert!(of_pod.contains("localhostProfile: rdmaproxy/default.json"));
    }

    #[test]
    fn udmabuf_and_raw_io_are_refused_only_on_a_kernel_that_they_get_past() {
        let mut profile = Value::Null;
        let denials = seccomp::Denials {
            netlink: true,
            low_addresses: true,
        };
        seccomp::confine(&mut profile, denials).unwrap();
        let config = Config(json!({
            "process": {"capabilities": {"bounding": ["CAP_SYS_RAWIO"]}},
            "linux": {
                "namespaces": [{"type": "pid"}],
                "resources": {"devices": [device_rules::rule(true, (10, 125))]},
                "seccomp": profile,
            },
        }));
        let unmet = |lacks_mseal, unsafe_udmabuf| {
            let gaps = KernelGaps {
                lacks_mseal,
                unsafe_udmabuf,
            };
            let found = breaches(&config, &HostRoot::at(None), &[], gaps).unwrap();
            Vec::from_iter(found.iter().map(|breach| breach.condition))
        };
        assert_eq!(unmet(false, None), []);
        assert_eq!(unmet(false, Some((10, 126))), []);
        assert_eq!(unmet(false, Some((10, 125))), [Condition::Udmabuf]);
        assert_eq!(unmet(true, None), [Condition::Capabilities]);
    }
}
