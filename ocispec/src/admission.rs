//! Finds what in a spec would break an invariant. Each finding names its fix.

use std::path::Path;

use anyhow::bail;
use common::{NODES, RUN_DIRECTORY};
use oci_spec::runtime::Mount;
use proxycore::policy::Isolation;

use crate::config::{self, Config, SECCOMP};
use crate::host::{HostNode, HostRoot};
use crate::view_mounts::Footprint;
use crate::{device_rules, seccomp};

/// With it, crun loads a filter that we cannot read in place of the spec's.
const RAW_FILTER: &str = "run.oci.seccomp_bpf_data";

/// For a container that runs on the host's kernel.
pub fn breaches(
    config: &Config,
    host: &HostRoot,
    nodes: &[HostNode],
) -> anyhow::Result<Vec<String>> {
    let mut found = Vec::new();
    if device_rules::reach_the_host(&config.device_rules()?, nodes) {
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
    } else if !config.part(SECCOMP)?.is_some_and(seccomp::denies_the_call) {
        found.push(
            "its seccomp profile allows pidfd_getfd, which could take the host's device: run it with \
             rdmaproxy's profile (`rdmaproxy oci seccomp` prints one), or through rdmaproxy-runtime"
                .to_owned(),
        );
    }
    found.extend(mounts_over_the_view(&config.mounts()?, host));
    Ok(found)
}

/// For a standing grant, whose view the engine has put among the spec's own mounts.
fn mounts_over_the_view(mounts: &[Mount], host: &HostRoot) -> Vec<String> {
    let (mut covers, mut found) = (Vec::new(), Vec::new());
    for mount in mounts {
        if config::bind_source(mount).is_some_and(|source| source.starts_with(RUN_DIRECTORY)) {
            covers.extend(Some(config::destination(mount)).filter(|path| path.starts_with("/sys")));
        } else if Footprint::of(mount, host).uncovers(&covers) {
            found.push(format!(
                "its mount on {:?} shows the host's other devices: remove it",
                mount.destination()
            ));
        }
    }
    found
}

/// runsc has no device cgroup, and its gofer opens any node that it finds in a bind mount.
pub fn breaches_under_runsc(config: &Config) -> anyhow::Result<Vec<String>> {
    let mounts = config.mounts()?;
    let sources = mounts.iter().filter_map(config::bind_source);
    let reaches_nodes = |source: &&Path| {
        let source = source.canonicalize().unwrap_or_else(|_| source.into());
        Path::new(NODES).starts_with(&source) || source.starts_with(NODES)
    };
    let finding = |source: &Path| {
        format!(
            "its mount of {source:?} leads to the host's own RDMA nodes: remove it, or mount less"
        )
    };
    Ok(sources.filter(reaches_nodes).map(finding).collect())
}

pub fn is_privileged(config: &Config) -> anyhow::Result<bool> {
    let rules = config.device_rules()?;
    let last_for_all = rules.iter().rfind(|rule| device_rules::is_for_all(rule));
    Ok(last_for_all.is_some_and(|rule| rule.allow()) && has_on_host(config, "CAP_SYS_ADMIN")?)
}

/// Strict isolation fails on a breach. Best effort returns a warning for each.
pub fn judge(breaches: Vec<String>, isolation: Isolation) -> anyhow::Result<Vec<String>> {
    if isolation == Isolation::Strict && !breaches.is_empty() {
        bail!(
            "the container cannot be isolated: {}. To run it anyway, set `isolation = \"best-effort\"` in the policy",
            breaches.join("; ")
        );
    }
    let warning = |breach| format!("isolation is best-effort: {breach}");
    Ok(breaches.into_iter().map(warning).collect())
}

fn has_on_host(config: &Config, capability: &str) -> anyhow::Result<bool> {
    Ok(config.has_capability(capability)? && config.namespace("user")?.is_none())
}
