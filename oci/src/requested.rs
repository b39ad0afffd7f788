//! Finds the host's RDMA devices that a spec asks for, by listing their nodes or by mounting them.

use std::path::Path;

use anyhow::{Context, bail};
use common::NODES;
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use ocispec::config::{self, Config};
use ocispec::host::{HostNode, HostRoot, INFINIBAND_MAJOR, KERNEL_MINORS};
use ocispec::{admission, device_rules};
use sysfsfs::Device;

use crate::runtime::RuntimeKind;

/// Whether an entry of `linux.devices` is one of the host's RDMA `nodes`, or claims to be one by its path or its
/// major. The nodes of a grant, whose minors lie above the kernel's, are not.
pub fn is_host_node(device: &LinuxDevice, nodes: &[HostNode]) -> bool {
    let number = (device.major(), device.minor());
    let is_character = matches!(device.typ(), LinuxDeviceType::C | LinuxDeviceType::U);
    let is_ours = number.0 == INFINIBAND_MAJOR && number.1 >= KERNEL_MINORS;
    let is_known = number.0 == INFINIBAND_MAJOR || nodes.iter().any(|node| node.number == number);
    !is_ours && (device.path().starts_with(NODES) || (is_character && is_known))
}

/// Returns the uverbs nodes, among the host's `nodes`, that the spec asks for. Fails if the spec lists a uverbs
/// node that the host lacks, or is unprivileged and lists only other RDMA nodes, such as `rdma_cm`.
pub fn uverbs_nodes(
    config: &Config,
    nodes: &[HostNode],
    kind: RuntimeKind,
) -> anyhow::Result<Vec<HostNode>> {
    let mut listed = config.devices()?;
    listed.retain(|device| is_host_node(device, nodes));
    let mounts = config.mounts()?;
    let mut bound: Vec<_> = mounts.iter().filter_map(config::bind_source).collect();
    bound.retain(|source| source.starts_with(NODES));
    if listed.is_empty() && bound.is_empty() {
        return Ok(Vec::new());
    }
    let mut numbers = Vec::new();
    for device in &listed {
        let (path, number) = (device.path(), (device.major(), device.minor()));
        let claims_uverbs = path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"uverbs"));
        let is_it = |node: &HostNode| node.number == number && node.is_uverbs();
        if nodes.iter().any(is_it) {
            numbers.push(number);
        } else if claims_uverbs {
            let (major, minor) = number;
            bail!(
                "the spec gives {path:?} the number {major}:{minor}, which no RDMA device of this host has; \
                 list it anew from `ls -l /dev/infiniband`"
            );
        }
    }
    // A bind mount asks for a node only if the device rules allow that node, or the runtime is runsc. A mount of
    // the whole directory counts only if `linux.devices` lists no uverbs node.
    let rules = config.device_rules()?;
    let is_bound = |node: &HostNode| {
        let holds_it = |source: &&Path| {
            *source == node.path() || (numbers.is_empty() && *source == Path::new(NODES))
        };
        bound.iter().any(holds_it)
            && (kind == RuntimeKind::Runsc || device_rules::allow(&rules, node.number))
    };
    let is_requested =
        |node: &&HostNode| node.is_uverbs() && (numbers.contains(&node.number) || is_bound(node));
    let requested: Vec<_> = nodes.iter().filter(is_requested).cloned().collect();
    if let Some(other) = listed.first().filter(|_| requested.is_empty())
        && !admission::is_privileged(config)?
    {
        bail!(
            "the spec lists {:?} but no RDMA device to use it with; add a /dev/infiniband/uverbsN, or remove it",
            other.path()
        );
    }
    Ok(requested)
}

/// Finds the devices behind `nodes`: in the host's network namespace, or else in the container's, at `network`. The
/// flag is true in the second case, which arises in the kernel's exclusive RDMA namespace mode.
pub fn devices_of(
    nodes: &[HostNode],
    host: &HostRoot,
    network: Option<&Path>,
) -> anyhow::Result<(Vec<Device>, bool)> {
    if nodes.is_empty() {
        return Ok((Vec::new(), false));
    }
    if let Some(devices) = host.devices_of(nodes, None)? {
        return Ok((devices, false));
    }
    let devices = host.devices_of(nodes, network)?.context(
        "the devices are neither all in the host's network namespace nor all in the container's; \
         move them with `rdma dev set NAME netns NS` before the container is created",
    )?;
    Ok((devices, true))
}
