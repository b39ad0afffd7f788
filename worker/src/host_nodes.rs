//! Finds the host's own device nodes, to which a sandbox's checked calls go.

use std::path::Path;

use anyhow::{Context, ensure};
use broker::HostNode;
use ocispec::host::HostRoot;
use proxycore::policy::Feature;
use proxycore::schema::Driver;
use proxycore::schema::drivers::{self, NoSchema};
use rustix::fs::makedev;
use sysfsfs::Device;

use crate::gvisor;
use crate::spec::Spec;

/// The host's uverbs node of one granted device.
pub struct HostUverbs {
    /// The node.
    pub host: HostNode,
    /// The device's schema: the allow-list that its calls are checked against.
    pub driver: &'static Driver,
}

/// The file name of a node, such as `uverbs0`.
pub fn name(node: &HostNode) -> &str {
    node.path
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// Finds the node of each of `devices`.
///
/// If the spec asks for every device, those whose driver has no schema are removed from `devices` with a warning, as
/// long as one device is left. Any other failure is an error.
pub fn uverbs(spec: &Spec, devices: &mut Vec<Device>) -> anyhow::Result<Vec<HostUverbs>> {
    ensure!(
        !devices.is_empty(),
        "this host has no RDMA device; load its driver, or make one with `rdma link add rxe0 type rxe netdev eth0`"
    );
    let (mut nodes, mut left_out) = (Vec::new(), Vec::new());
    for device in std::mem::take(devices) {
        match examine(spec, &device).with_context(|| format!("cannot serve {}", device.name())) {
            Ok(node) => {
                nodes.push(node);
                devices.push(device);
            }
            Err(error) if spec.devices.is_empty() && error.is::<NoSchema>() => left_out.push(error),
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

/// Opens a device's node to find its driver.
fn examine(spec: &Spec, device: &Device) -> anyhow::Result<HostUverbs> {
    let uverbs = device
        .uverbs()
        .context("it has no uverbs node; run `modprobe ib_uverbs`")?;
    let host = HostNode {
        path: Path::new(common::NODES).join(&uverbs.name),
        number: makedev(uverbs.major, uverbs.minor),
    };
    let driver_id = passthrough::driver_id(&host).with_context(|| {
        format!(
            "cannot use {} (in a container, mount the host's /dev/infiniband)",
            host.path.display()
        )
    })?;
    let driver = drivers::by_id(driver_id)?;
    gvisor::check_driver(spec, driver)?;
    Ok(HostUverbs { host, driver })
}

/// Finds the rdma_cm node. Returns `None` if the policy turns rdma_cm off or the sysfs is a saved copy, whose devices the
/// host's rdma_cm does not know, and also, with a warning, if the node cannot be used: verbs work without it.
pub fn rdma_cm(spec: &Spec) -> Option<HostNode> {
    if !spec.policy.features.has(Feature::RdmaCm) || spec.sysfs_root.is_some() {
        return None;
    }
    let find = || {
        let node = HostRoot::at(None)
            .nodes()
            .into_iter()
            .find(|node| node.name == proxycore::cm::NODE);
        let node = node.context("the rdma_ucm module is not loaded; run `modprobe rdma_ucm`")?;
        let (major, minor) = node.number;
        let host = HostNode {
            path: node.path(),
            number: makedev(major.try_into()?, minor.try_into()?),
        };
        broker::open_privately(&host)
            .with_context(|| format!("cannot use {}", host.path.display()))?;
        anyhow::Ok(host)
    };
    find()
        .inspect_err(|error| tracing::warn!("programs that use librdmacm will not work: {error:#}"))
        .ok()
}
