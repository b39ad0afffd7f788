//! Decides whether a container can be isolated from the host's RDMA devices, from its OCI spec.
//!
//! A breach is a setting that would let the container past the proxy. Each is reported as a sentence about the
//! container that names the setting and its fix.

use std::path::Path;

use anyhow::bail;
use common::{NODES, RUN_DIRECTORY};
use oci_spec::runtime::Mount;
use proxycore::policy::Isolation;

use crate::config::{self, Config, SECCOMP};
use crate::host::{HostNode, HostRoot};
use crate::view_mounts::SpecMount;
use crate::{device_rules, seccomp};

/// The annotation with which crun loads a compiled seccomp filter, which cannot be checked, in place of the spec's.
const RAW_FILTER: &str = "run.oci.seccomp_bpf_data";

/// Returns the breaches of a container that runs on the host's kernel, as under runc or crun. `nodes` are the host's
/// own RDMA nodes. Fails if the spec is malformed.
pub fn breaches(
    config: &Config,
    host: &HostRoot,
    nodes: &[HostNode],
) -> anyhow::Result<Vec<String>> {
    let mut found = Vec::new();
    if device_rules::allow_host_nodes(&config.device_rules()?, nodes) {
        found.push(
            "its device rules let it open the host's own RDMA nodes: drop --privileged and wildcard \
             device rules, and with a standing grant, drop /dev/infiniband from its devices"
                .to_owned(),
        );
    }
    for capability in ["CAP_SYS_ADMIN", "CAP_SYS_MODULE"] {
        if has_on_host(config, capability)? {
            found.push(format!(
                "it has {capability} on the host, which gets past any proxy: drop it, or use a user namespace"
            ));
        }
    }
    // Only a new pid namespace passes. In a shared one, processes that are not under this container's seccomp profile
    // could take its device file.
    match config.namespace("pid")? {
        Some(namespace) if namespace.path.is_none() => {}
        _ => found.push(
            "it shares a pid namespace with processes that may call pidfd_getfd: give it its own \
             (no --pid, hostPID or shareProcessNamespace)"
                .to_owned(),
        ),
    }
    if config.annotation(RAW_FILTER).is_some() {
        found.push(format!(
            "its seccomp filter cannot be checked: remove the annotation {RAW_FILTER}"
        ));
    } else if !config
        .part(SECCOMP)?
        .is_some_and(seccomp::denies_pidfd_getfd)
    {
        found.push(
            "its seccomp profile allows pidfd_getfd, which could take the host's device: run it with \
             rdmaproxy's profile (`rdmaproxy oci seccomp` prints one), or through rdmaproxy-runtime"
                .to_owned(),
        );
    }
    found.extend(mounts_over_the_view(&config.mounts()?, host));
    Ok(found)
}

/// Returns a breach for each mount that hides a part of the view (the filtered sysfs) behind the host's own sysfs.
///
/// This concerns a standing grant, a named set of devices that is served before any container asks for it: the engine
/// has then put the view's mounts among the spec's own, and they are known by their source in rdmaproxy's run
/// directory.
fn mounts_over_the_view(mounts: &[Mount], host: &HostRoot) -> Vec<String> {
    let (mut view_dirs, mut found) = (Vec::new(), Vec::new());
    for mount in mounts {
        if config::bind_source(mount).is_some_and(|source| source.starts_with(RUN_DIRECTORY)) {
            view_dirs
                .extend(Some(config::destination(mount)).filter(|path| path.starts_with("/sys")));
        } else if SpecMount::of(mount, host).exposes_host_devices(&view_dirs) {
            found.push(format!(
                "its mount on {:?} shows the host's other devices: remove it",
                mount.destination()
            ));
        }
    }
    found
}

/// Returns the breaches of a container that runs under gVisor: the bind mounts that lead to the host's
/// `/dev/infiniband`. runsc has no device cgroup, and its file server opens any node that it finds in a bind mount.
pub fn breaches_under_runsc(config: &Config) -> anyhow::Result<Vec<String>> {
    let mounts = config.mounts()?;
    let sources = mounts.iter().filter_map(config::bind_source);
    let reaches_nodes = |source: &&Path| {
        let source = source.canonicalize().unwrap_or_else(|_| source.into());
        Path::new(NODES).starts_with(&source) || source.starts_with(NODES)
    };
    let breach = |source: &Path| {
        format!(
            "its mount of {source:?} leads to the host's own RDMA nodes: remove it, or mount less"
        )
    };
    Ok(sources.filter(reaches_nodes).map(breach).collect())
}

/// Whether the container is privileged: its rules allow all devices, and it has `CAP_SYS_ADMIN` on the host.
pub fn is_privileged(config: &Config) -> anyhow::Result<bool> {
    Ok(device_rules::allow_all(&config.device_rules()?) && has_on_host(config, "CAP_SYS_ADMIN")?)
}

/// Applies the isolation level of the operator's policy to a container's breaches. Strict isolation fails if there is
/// any. Best effort returns a warning for each.
pub fn enforce(breaches: Vec<String>, isolation: Isolation) -> anyhow::Result<Vec<String>> {
    if isolation == Isolation::Strict && !breaches.is_empty() {
        bail!(
            "the container cannot be isolated: {}. To run it anyway, set `isolation = \"best-effort\"` in the policy",
            breaches.join("; ")
        );
    }
    let warning = |breach| format!("isolation is best-effort: {breach}");
    Ok(breaches.into_iter().map(warning).collect())
}

/// Whether the container has a capability in the host's user namespace.
fn has_on_host(config: &Config, capability: &str) -> anyhow::Result<bool> {
    Ok(config.has_capability(capability)? && config.namespace("user")?.is_none())
}
