//! Builds the sandbox's `rdma_cm` node, through which librdmacm resolves addresses and sets up connections.

use std::sync::Arc;

use anyhow::Context;
use cusedev::CuseChannel;
use cusedev::cm::CmNode;
use ocispec::host::HostRoot;
use passthrough::cm::{HostCm, device_behind};
use proxycore::Caller;
use proxycore::cm::{ConnectionManager, DeviceScope, NODE};
use proxycore::policy::Feature;
use sysfsfs::Device;

use crate::addresses::Addresses;
use crate::components::Components;
use crate::node::PendingNode;

/// Keeps rdma_cm to the devices that the sandbox was granted. The host has one rdma_cm node for all of its devices.
struct GrantScope {
    devices: Vec<Device>,
    addresses: Arc<Addresses>,
}

impl DeviceScope for GrantScope {
    fn has_device(&self, index: u32) -> bool {
        let has_index = |device| self.addresses.index_of(device) == Some(index);
        self.devices
            .iter()
            .any(|device| has_index(device) && device.is_present())
    }

    fn explain_missing_address(&self, caller: Caller) -> Option<String> {
        self.addresses.no_address_message(caller.tid, &self.devices)
    }
}

/// Creates the node. Returns `None` if the policy turns rdma_cm off or the sysfs is a saved copy, whose devices the
/// host's rdma_cm does not know, and also, with a warning, if the host's node cannot be used: verbs work without it.
pub fn node(components: &Components) -> anyhow::Result<Option<PendingNode>> {
    if !components.grant.features.has(Feature::RdmaCm) || components.spec.sysfs_root.is_some() {
        return Ok(None);
    }
    let (host_device, host) = match open_host(components) {
        Ok(opened) => opened,
        Err(error) => {
            tracing::warn!("programs that use librdmacm will not work: {error:#}");
            return Ok(None);
        }
    };
    let scope = GrantScope {
        devices: components.devices.clone(),
        addresses: Arc::clone(&components.addresses),
    };
    let channel = CuseChannel::create()?;
    let (major, minor) = (abi::NODE_MAJOR, channel.minor());
    let handler = CmNode::new(
        ConnectionManager::new(&components.grant, Box::new(host), Box::new(scope)),
        components.processes.clone(),
        host_device,
        // Tells whether a descriptor that a caller names is an open of this same node.
        Box::new(move |caller, number| Ok(device_behind(caller, number)? == Some((major, minor)))),
    );
    Ok(Some(components.node(NODE, channel, handler)))
}

/// Prepares to use the host's own rdma_cm node. Also returns that node's device number.
fn open_host(components: &Components) -> anyhow::Result<(u64, HostCm)> {
    let mut nodes = HostRoot::at(None).nodes().into_iter();
    let node = nodes.find(|node| node.name == NODE);
    let node = node.context("the rdma_ucm module is not loaded; run `modprobe rdma_ucm`")?;
    let (major, minor) = node.number;
    let number = rustix::fs::makedev(major.try_into()?, minor.try_into()?);
    let host = HostCm::new(node.path(), number, &components.processes)
        .with_context(|| format!("cannot use {}", node.path().display()))?;
    Ok((number, host))
}
