//! Builds the sandbox's `rdma_cm` node, through which librdmacm resolves addresses and sets up connections.

use std::sync::Arc;

use broker::HostNode;
use cusedev::cm::CmNode;
use passthrough::cm::HostCm;
use proxycore::Caller;
use proxycore::cm::{ConnectionManager, DeviceScope};
use sysfsfs::Device;

use crate::addresses::Addresses;
use crate::components::Components;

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

/// Builds the node that stands for the host's node `host`. `minor` is the number of its CUSE device.
pub fn node(components: &Components, host: &HostNode, minor: u32) -> CmNode {
    let scope = GrantScope {
        devices: components.devices.clone(),
        addresses: Arc::clone(&components.addresses),
    };
    let (processes, own_number) = (
        Arc::clone(&components.processes),
        rustix::fs::makedev(abi::NODE_MAJOR, minor),
    );
    CmNode::new(
        ConnectionManager::new(
            &components.grant,
            Box::new(HostCm(processes.clone())),
            Box::new(scope),
        ),
        processes.clone(),
        host.number,
        // Tells whether a descriptor that a caller names is an open of this same node.
        Box::new(move |caller, number| Ok(processes.device_behind(caller, number)? == own_number)),
    )
}
