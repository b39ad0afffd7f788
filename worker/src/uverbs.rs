//! Builds a sandbox's `uverbsN` nodes, one for each device that it was granted, through which libibverbs makes its
//! calls.

use std::sync::Arc;

use anyhow::{Context, ensure};
use cusedev::{CuseChannel, UverbsNode};
use proxycore::CallFilter;
use proxycore::schema::drivers::{self, NoSchema};
use rustix::fs::makedev;
use sysfsfs::Device;

use crate::addresses::{self, GidFilter};
use crate::components::Components;
use crate::node::PendingNode;
use crate::{admission, gvisor};

/// Creates a node for each granted device.
///
/// If the spec asks for every device, those whose driver has no schema (no allow-list) are removed from
/// `components.devices` with a warning, as long as one device is left. Any other failure is an error.
pub fn nodes(components: &mut Components) -> anyhow::Result<Vec<PendingNode>> {
    ensure!(
        !components.devices.is_empty(),
        "this host has no RDMA device; load its driver, or make one with `rdma link add rxe0 type rxe netdev eth0`"
    );
    let grants_all = components.spec.devices.is_empty();
    let (mut nodes, mut left_out) = (Vec::new(), Vec::new());
    for device in std::mem::take(&mut components.devices) {
        match node(components, &device).with_context(|| format!("cannot serve {}", device.name())) {
            Ok(node) => {
                nodes.push(node);
                components.devices.push(device);
            }
            Err(error) if grants_all && error.is::<NoSchema>() => left_out.push(error),
            Err(error) => return Err(error),
        }
    }
    if nodes.is_empty() {
        return Err(left_out.swap_remove(0));
    }
    for error in left_out {
        tracing::warn!("{error:#}");
    }
    Ok(nodes)
}

/// Creates one device's node, with the checks of the container and of its GIDs in front of the host's device.
fn node(components: &Components, device: &Device) -> anyhow::Result<PendingNode> {
    let (spec, addresses) = (&components.spec, &components.addresses);
    let uverbs = device
        .uverbs()
        .context("it has no uverbs node; run `modprobe ib_uverbs`")?;
    let backing = (spec.backend)(device, uverbs, &components.processes)?;
    let mut host = admission::check_at_open(backing.host, spec);
    let mut filters: Vec<Box<dyn CallFilter>> = Vec::new();
    // The netdevs of a captured sysfs, a saved copy, are in no namespace of this host, so its GIDs have no owner.
    if spec.sysfs_root.is_none() {
        host = addresses::track_openers(host, addresses, device);
        filters.push(Box::new(GidFilter::new(addresses, device)));
    }
    let driver = drivers::by_id(backing.driver_id)?;
    gvisor::check_driver(spec, driver)?;
    (components.reporter).note_driver(driver, &components.grant.features)?;
    let handler = UverbsNode {
        device: Arc::new(proxycore::ProxiedDevice {
            name: device.name().to_owned(),
            driver,
            grant: Arc::clone(&components.grant),
            host,
            filters,
        }),
        sandbox: components.processes.clone(),
        host_device: makedev(uverbs.major, uverbs.minor),
    };
    Ok(components.node(&uverbs.name, CuseChannel::create()?, handler))
}
