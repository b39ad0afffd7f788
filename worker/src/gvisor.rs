//! What a worker does differently for a gVisor sandbox.
//!
//! gVisor's kernel, the sentry, passes no ioctl on to a host device. So the sandbox's calls arrive through the
//! tunnel: as messages that the preload library writes to a node. On the systrap platform each program runs in a
//! host process, its stub, whose mappings the sentry controls.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use abi::tunnel::{EVENTS_NODE, MARKER_FILE, MARKER_LEN};
use anyhow::{Context, ensure};
use cusedev::CuseChannel;
use cusedev::tunnel::{EventsNode, TunnelEndpoint, TunnelNode};
use passthrough::Processes;
use passthrough::gvisor::{self, GvisorConfig, Platform};
use proxycore::policy::{Feature, Policy};
use proxycore::schema::Driver;
use proxycore::{GrantState, Programs};

use crate::mounts::Mounts;
use crate::node::PendingNode;
use crate::spec::{GvisorSupport, Spec};

/// Returns the spec's policy, less the features that cannot be made safe under gVisor if the sandbox is gVisor's.
pub fn effective_policy(spec: &Spec) -> Policy {
    let off: &[_] = match spec.gvisor {
        None => &[],
        // With on-demand paging the device would follow the stub's mappings, which the sentry drops and reuses
        // at any time.
        Some(GvisorSupport::Systrap { .. }) => &[Feature::OnDemandPaging],
        // Here the worker itself creates the context, and a DEVX context would keep the worker's rights.
        Some(GvisorSupport::Queries { .. }) => &[Feature::OnDemandPaging, Feature::Devx],
    };
    let mut policy = spec.policy.clone();
    policy.features.0.retain(|feature| !off.contains(feature));
    policy
}

/// Describes a gVisor sandbox to [`Processes`], or returns `None` for any other.
///
/// For systrap this also adds the marker file to `mounts`. A program maps that file, and the worker finds the
/// program's stub by that mapping.
pub fn describe_sandbox(spec: &Spec, mounts: &Mounts) -> anyhow::Result<Option<GvisorConfig>> {
    let platform = match &spec.gvisor {
        None => return Ok(None),
        Some(GvisorSupport::Queries { reason }) => Platform::Other(reason.clone()),
        Some(GvisorSupport::Systrap { memlock }) => {
            gvisor::check_kernel()?;
            let marker = mounts.add_library_file(MARKER_FILE, &[])?;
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
    Ok(Some(GvisorConfig {
        network: File::open(network)
            .with_context(|| format!("cannot open {}", network.display()))?,
        platform,
        warn: |message| tracing::error!("{message}"),
    }))
}

/// Fails if the sandbox runs on systrap and the driver's schema does not say which memory a queue pins. The worker
/// must watch all pinned memory, since the sentry could otherwise reuse it.
pub fn check_driver(spec: &Spec, driver: &Driver) -> anyhow::Result<()> {
    ensure!(
        !matches!(spec.gvisor, Some(GvisorSupport::Systrap { .. })) || driver.sizes_its_buffers(),
        "rdmaproxy cannot tell which memory the {} driver pins for a queue, and so cannot keep it safe under \
         gVisor; use runc or crun, or a runsc that has --rdmaproxy",
        driver.name
    );
    Ok(())
}

/// The worker's end of the tunnel: the state that all nodes of a gVisor sandbox share.
pub struct Tunnel {
    /// The sandbox's programs, which are the callers of tunnelled calls.
    programs: Arc<dyn Programs>,
    /// The handler of the events node, which [`Tunnel::events_node`] describes.
    events: EventsNode,
}

impl Tunnel {
    /// Makes the tunnel, or returns `None` if the sandbox is not gVisor's.
    pub fn new(processes: &Processes, grant: &Arc<GrantState>) -> Option<Tunnel> {
        Some(Tunnel {
            programs: processes.programs()?,
            events: EventsNode::new(grant),
        })
    }

    /// Wraps a node's handler in one that takes its calls from the tunnel.
    pub fn wrap<E: TunnelEndpoint>(&self, endpoint: E) -> TunnelNode<E> {
        TunnelNode {
            endpoint,
            programs: Arc::clone(&self.programs),
            events: self.events.clone(),
        }
    }

    /// Creates the events node. Each open of it stands in for one event file of the host's, such as a completion
    /// channel, since gVisor cannot wait on those.
    pub fn events_node(&self) -> anyhow::Result<PendingNode> {
        let channel = CuseChannel::create()?;
        Ok(PendingNode::new(EVENTS_NODE, channel, self.events.clone()))
    }
}
