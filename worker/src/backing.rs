//! What stands behind a granted device.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use passthrough::{HostDevice, Processes};
use proxycore::Host;
use sysfsfs::{Device, Uverbs};

pub struct Backing {
    /// `enum rdma_driver_id`
    pub driver_id: u32,
    pub host: Box<dyn Host>,
}

pub type Backend = fn(&Device, &Uverbs, &Arc<Processes>) -> anyhow::Result<Backing>;

/// The host's own node.
pub fn host_backing(
    device: &Device,
    uverbs: &Uverbs,
    processes: &Arc<Processes>,
) -> anyhow::Result<Backing> {
    let device = device.clone();
    let path = Path::new("/dev/infiniband").join(&uverbs.name);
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
