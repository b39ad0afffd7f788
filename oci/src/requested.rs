//! Finds the host's RDMA devices that a container's OCI spec asks for.
//!
//! A spec asks for a device by naming its uverbs node, the character device through which programs use it. It either
//! lists the node in `linux.devices`, or bind-mounts the node or its whole directory, `/dev/infiniband` ([`NODES`]).

use std::path::Path;

use anyhow::{Context, bail};
use common::NODES;
use oci_spec::runtime::{LinuxDevice, LinuxDeviceType};
use ocispec::config::{self, Config};
use ocispec::host::{HostNode, HostRoot, INFINIBAND_MAJOR, KERNEL_MINOR_LIMIT};
use ocispec::{admission, device_rules};
use sysfsfs::Device;

use crate::runtime::RuntimeKind;

/// Whether an entry of `linux.devices` is one of the host's RDMA `nodes`, or claims to be one by its path or its major.
/// A node that the proxy serves is not: it has the same major, but a minor above the kernel's.
pub fn is_host_node(device: &LinuxDevice, nodes: &[HostNode]) -> bool {
    let number = (device.major(), device.minor());
    let is_character = matches!(device.typ(), LinuxDeviceType::C | LinuxDeviceType::U);
    let is_proxy_node = number.0 == INFINIBAND_MAJOR && number.1 >= KERNEL_MINOR_LIMIT;
    let is_known = number.0 == INFINIBAND_MAJOR || nodes.iter().any(|node| node.number == number);
    !is_proxy_node && (device.path().starts_with(NODES) || (is_character && is_known))
}

/// Returns the uverbs nodes, among the host's `nodes`, that the spec asks for. Fails if the spec lists a uverbs node
/// that the host lacks, or if it lists another RDMA node, such as `rdma_cm`, but neither lists nor mounts a uverbs
/// node. A privileged spec is spared the second error: engines list every node of the host in it, whether it wants RDMA
/// or not.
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
    // A bind mount asks for a node only if the container could then open it: if the device rules allow that node, or
    // under gVisor's runsc, which applies no device rules. A mount of the whole directory counts only if
    // `linux.devices` lists no uverbs node, since such a list says more exactly what is wanted.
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

/// Finds the devices behind `nodes`: in the host's network namespace, or else in the container's, at `network`. Returns
/// them, and whether they are in the container's namespace. That happens in the kernel's exclusive RDMA namespace mode,
/// where a device shows in only one namespace.
pub fn devices_of(
    nodes: &[HostNode],
    host: &HostRoot,
    network: Option<&Path>,
) -> anyhow::Result<(Vec<Device>, bool)> {
    if nodes.is_empty() {
        return Ok((Vec::new(), false));
    }
    // This finds nothing unless all of the devices show in the host's namespace.
    if let Some(devices) = host.devices_of(nodes, None)? {
        return Ok((devices, false));
    }
    let devices = host.devices_of(nodes, network)?.context(
        "the devices are neither all in the host's network namespace nor all in the container's; \
         move them with `rdma dev set NAME netns NS` before the container is created",
    )?;
    Ok((devices, true))
}
