//! The choice of what carries out the calls on a device that a sandbox was granted: the host's kernel, or in tests a
//! model of a driver.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use passthrough::{HostDevice, Processes};
use proxycore::UverbsHost;
use sysfsfs::{Device, Uverbs};

/// What carries out the calls on one granted device, once the worker (this process) has validated them.
pub struct Backing {
    /// The device's `enum rdma_driver_id`, which selects the schema, the allow-list that calls are validated against.
    pub driver_id: u32,
    /// Opens the device, once for each open of the worker's node.
    pub host: Box<dyn UverbsHost>,
}

/// A function that makes the [`Backing`] of a device, from its uverbs node and access to the sandbox's processes.
pub type Backend = fn(&Device, &Uverbs, &Arc<Processes>) -> anyhow::Result<Backing>;

/// The [`Backend`] of the real program: it backs a device with the host's own node in `/dev/infiniband`.
pub fn host_backing(
    device: &Device,
    uverbs: &Uverbs,
    processes: &Arc<Processes>,
) -> anyhow::Result<Backing> {
    let device = device.clone();
    let path = Path::new(common::NODES).join(&uverbs.name);
    let number = rustix::fs::makedev(uverbs.major, uverbs.minor);
    let driver_id = passthrough::driver_id(&path, number).with_context(|| {
        format!(
            "cannot use {} (in a container, mount the host's /dev/infiniband)",
            path.display()
        )
    })?;
    let host = HostDevice::new(path, number, move || device.is_present(), processes);
    Ok(Backing {
        driver_id,
        host: Box::new(host),
    })
}
