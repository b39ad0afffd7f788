//! Takes back the RDMA nodes that NVIDIA's container toolkit adds to a spec.
//!
//! For a container with the variable `NVIDIA_MOFED=enabled`, the toolkit lists every uverbs node of the host, and
//! rdma_cm. The tenant chooses its variables, so that must not count as a grant. The toolkit appends one device rule for
//! each node, whether or not the spec has one already. So a node that the engine gave has two, and the others have one.

use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup as Rule, LinuxDeviceType};

use crate::config::{Config, DEVICE_RULES, DEVICES};
use crate::device_rules;
use crate::host::HostNode;

/// The entry of a container's environment that makes the toolkit add the nodes.
pub const MOFED: &str = "NVIDIA_MOFED=enabled";

/// Whether the container has [`MOFED`] in its environment.
pub fn asks_for_all_nodes(config: &Config) -> anyhow::Result<bool> {
    let env: Vec<String> = config.get("/process/env")?;
    Ok(env.iter().any(|entry| entry == MOFED))
}

/// For a container that has [`MOFED`], removes the last rule that allows each of the host's `nodes`, and then each such node
/// that no other rule allows. Returns the names of the nodes that it has taken away.
///
/// A spec does not show whether the toolkit has edited it. If it has not, the container loses nodes that it was given,
/// which is the safe mistake.
pub fn take_back_nodes(config: &mut Config, nodes: &[HostNode]) -> anyhow::Result<Vec<String>> {
    let (mut rules, mut taken) = (config.device_rules()?, Vec::new());
    for node in nodes {
        let (major, minor) = node.number;
        let is_for_it = |rule: &Rule| {
            rule.allow()
                && device_rules::is_for_rdma(rule, nodes)
                && (rule.major(), rule.minor()) == (Some(major), Some(minor))
        };
        let Some(last) = rules.iter().rposition(is_for_it) else {
            continue;
        };
        rules.remove(last);
        config.list_mut(DEVICE_RULES)?.remove(last);
        if !device_rules::allow(&rules, node.number) {
            taken.push(node);
        }
    }
    config.remove_from(DEVICES, |device: &LinuxDevice| {
        let is_it = |node: &&HostNode| node.number == (device.major(), device.minor());
        device.typ() == LinuxDeviceType::C && taken.iter().any(is_it)
    })?;
    Ok(taken.into_iter().map(|node| node.name.clone()).collect())
}
