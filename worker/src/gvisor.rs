//! What a worker does differently for a gVisor sandbox.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use abi::tunnel::{EVENTS_NODE, MARKER_FILE, MARKER_LEN};
use anyhow::{Context, ensure};
use cusedev::Channel;
use cusedev::tunnel::{Endpoint, EventsNode, TunnelNode};
use passthrough::Processes;
use passthrough::gvisor::{self, Platform};
use proxycore::policy::{Feature, Policy};
use proxycore::schema::Driver;
use proxycore::{Grant, Programs};

use crate::serve::Start;
use crate::{Gvisor, Mounts, NodeNumber, Spec};

/// The policy, less the features that cannot be made safe in this sandbox.
pub fn narrowed(spec: &Spec) -> Policy {
    let off: &[_] = match spec.gvisor {
        None => &[],
        // The device would follow the stub's mappings, which the sentry drops and hands on as it likes.
        Some(Gvisor::Systrap { .. }) => &[Feature::OnDemandPaging],
        // The worker makes the context, and DEVX would get the worker's rights for good.
        Some(Gvisor::Queries { .. }) => &[Feature::OnDemandPaging, Feature::Devx],
    };
    let mut policy = spec.policy.clone();
    policy.features.0.retain(|feature| !off.contains(feature));
    policy
}

/// Describes the sandbox to [`Processes`], if it is gVisor's, and adds the marker file to its mounts.
pub fn sandbox(spec: &Spec, mounts: &Mounts) -> anyhow::Result<Option<gvisor::Gvisor>> {
    let platform = match &spec.gvisor {
        None => return Ok(None),
        Some(Gvisor::Queries { reason }) => Platform::Other(reason.clone()),
        Some(Gvisor::Systrap { memlock }) => {
            gvisor::check_kernel()?;
            let marker = mounts.add_file(MARKER_FILE, &[])?;
            marker
                .set_len(MARKER_LEN)
                .context("cannot size the marker file")?;
            Platform::Systrap {
                marker,
                memlock: *memlock,
            }
        }
    };
    let network = spec
        .network
        .as_deref()
        .unwrap_or(Path::new("/proc/self/ns/net"));
    Ok(Some(gvisor::Gvisor {
        network: File::open(network)
            .with_context(|| format!("cannot open {}", network.display()))?,
        platform,
        warn: |message| tracing::error!("{message}"),
    }))
}

/// Fails for a driver whose pinned queues could not be watched.
pub fn check_driver(spec: &Spec, driver: &Driver) -> anyhow::Result<()> {
    ensure!(
        !matches!(spec.gvisor, Some(Gvisor::Systrap { .. })) || driver.sizes_its_buffers(),
        "rdmaproxy cannot tell which memory the {} driver pins for a queue, and so cannot keep it safe under \
         gVisor; use runc or crun, or a runsc that has --rdmaproxy",
        driver.name
    );
    Ok(())
}

/// What the nodes of a gVisor sandbox share.
pub struct Tunnel {
    programs: Arc<dyn Programs>,
    events: EventsNode,
}

impl Tunnel {
    /// `None` unless the sandbox is gVisor's.
    pub fn new(processes: &Processes, grant: &Arc<Grant>) -> Option<Tunnel> {
        Some(Tunnel {
            programs: processes.programs()?,
            events: EventsNode::new(grant),
        })
    }

    /// Puts a node behind the tunnel.
    pub fn node<E: Endpoint>(&self, endpoint: E) -> TunnelNode<E> {
        TunnelNode {
            endpoint,
            programs: Arc::clone(&self.programs),
            events: self.events.clone(),
        }
    }

    pub fn events_node(&self) -> anyhow::Result<(NodeNumber, Start)> {
        Ok(super::serve::on_channel(
            EVENTS_NODE,
            Channel::create()?,
            self.events.clone(),
        ))
    }
}
