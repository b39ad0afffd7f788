//! The grant's rdma_cm node.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use cusedev::Channel;
use cusedev::cm::CmNode;
use passthrough::cm::{HostCm, device_behind};
use proxycore::Caller;
use proxycore::cm::{Manager, NODE, Scope};
use proxycore::policy::Feature;
use sysfsfs::Device;

use crate::serve::Start;
use crate::{Addresses, NodeNumber, Serving};

struct Granted {
    devices: Vec<Device>,
    addresses: Arc<Addresses>,
}

impl Scope for Granted {
    fn has_device(&self, index: u32) -> bool {
        let has_index = |device| self.addresses.index_of(device) == Some(index);
        self.devices
            .iter()
            .any(|device| has_index(device) && device.is_present())
    }

    fn lack(&self, caller: Caller) -> Option<String> {
        self.addresses.lack(caller.tid, &self.devices)
    }
}

/// There is none if the policy says so, or if the host has none: verbs work without it.
pub fn node(serving: &Serving) -> anyhow::Result<Option<(NodeNumber, Start)>> {
    if !serving.grant.features.has(Feature::RdmaCm) || serving.spec.sysfs_root.is_some() {
        return Ok(None);
    }
    let opened = host_number().and_then(|number| {
        let path = Path::new("/dev/infiniband").join(NODE);
        let host = HostCm::new(path.clone(), number, &serving.processes);
        Ok((
            number,
            host.with_context(|| format!("cannot use {}", path.display()))?,
        ))
    });
    let (host_device, host) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            tracing::warn!("programs that use librdmacm will not work: {error:#}");
            return Ok(None);
        }
    };
    let scope = Granted {
        devices: serving.devices.clone(),
        addresses: Arc::clone(&serving.addresses),
    };
    let channel = Channel::create()?;
    let (major, minor) = (channel.major(), channel.minor());
    let node = CmNode::new(
        Manager::new(&serving.grant, Box::new(host), Box::new(scope)),
        serving.processes.clone(),
        host_device,
        Box::new(move |caller, number| Ok(device_behind(caller, number)? == Some((major, minor)))),
    );
    Ok(Some(serving.node(NODE, channel, node)))
}

fn host_number() -> anyhow::Result<u64> {
    let text = std::fs::read_to_string("/sys/class/misc/rdma_cm/dev").ok();
    let number = text.and_then(|text| {
        let (major, minor) = text.trim().split_once(':')?;
        Some(rustix::fs::makedev(
            major.parse().ok()?,
            minor.parse().ok()?,
        ))
    });
    number.context("the rdma_ucm module is not loaded; run `modprobe rdma_ucm`")
}
