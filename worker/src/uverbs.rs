//! Builds a sandbox's `uverbsN` nodes, one for each device that it was granted, through which libibverbs makes its
//! calls.

use std::sync::Arc;

use cusedev::UverbsNode;
use passthrough::HostDevice;
use proxycore::CallFilter;
use sysfsfs::Device;

use crate::addresses::{self, GidFilter};
use crate::admission;
use crate::components::Components;
use crate::host_nodes::HostUverbs;
use crate::setup::Setup;

/// Builds the node of each granted device.
pub fn nodes(setup: &Setup, components: &Components) -> anyhow::Result<Vec<UverbsNode>> {
    let granted = setup.devices.iter().zip(&setup.uverbs).enumerate();
    granted
        .map(|(index, (device, uverbs))| Ok(node(components, index.try_into()?, device, uverbs)))
        .collect()
}

/// Builds one device's node, with the checks of the container and of its GIDs in front of the host's device.
fn node(components: &Components, index: u16, device: &Device, uverbs: &HostUverbs) -> UverbsNode {
    let Components {
        spec,
        addresses,
        processes,
        grant,
        ..
    } = components;
    let watched = device.clone();
    let host = HostDevice::new(
        index,
        move || watched.is_present(),
        processes,
        &grant.budget,
    );
    let mut host = admission::check_at_open(Box::new(host), spec, processes);
    let mut filters: Vec<Box<dyn CallFilter>> = Vec::new();
    // The netdevs of a captured sysfs, a saved copy, are in no namespace of this host, so its GIDs have no owner.
    if spec.sysfs_root.is_none() {
        host = addresses::track_openers(host, addresses, device);
        filters.push(Box::new(GidFilter::new(addresses, device)));
    }
    UverbsNode {
        device: Arc::new(proxycore::ProxiedDevice {
            name: device.sandbox_name().to_owned(),
            driver: uverbs.driver,
            grant: Arc::clone(grant),
            host,
            filters,
        }),
        sandbox: processes.clone(),
        host_device: uverbs.host.number,
    }
}
