//! The long-lived parts of a worker, the host process that serves one sandbox. Its device nodes and its status server
//! share them.

use std::sync::Arc;

use cusedev::tunnel::{EventsNode, TunnelEndpoint, TunnelNode};
use cusedev::{CuseChannel, CuseNode};
use passthrough::{Processes, WindowGuard};
use proxycore::GrantState;
use sysfsfs::{Device, Sysfs};

use crate::addresses::Addresses;
use crate::gvisor;
use crate::mounts::Mounts;
use crate::node::PendingNode;
use crate::reporter::WorkerReporter;
use crate::spec::Spec;

/// The state of one worker, built once at its start.
pub struct Components {
    /// What the worker was asked to serve.
    pub spec: Spec,
    /// The policy in force, and what the sandbox uses of each limit.
    pub grant: Arc<GrantState>,
    /// Counts and logs refused calls.
    pub reporter: Arc<WorkerReporter>,
    /// Access to the sandbox's processes: their memory, descriptors and namespaces.
    pub processes: Arc<Processes>,
    /// The granted devices.
    pub devices: Vec<Device>,
    /// Tells which of the devices' GIDs a caller may use.
    pub addresses: Arc<Addresses>,
    /// The handler of a gVisor sandbox's events node. Each open of that stands in for one event file of the host's,
    /// such as a completion channel, since gVisor cannot wait on those. `None` for any other sandbox.
    pub events: Option<EventsNode>,
}

impl Components {
    /// Finds the spec's devices in `sysfs` and builds the parts. Some of them add a file to `mounts`.
    pub fn new(
        spec: Spec,
        guard: WindowGuard,
        sysfs: &Sysfs,
        mounts: &Mounts,
    ) -> anyhow::Result<Components> {
        let reporter = Arc::new(WorkerReporter::new(&spec, mounts)?);
        let grant = GrantState::new(
            &gvisor::effective_policy(&spec),
            reporter.clone(),
            rustix::param::page_size() as u64,
        );
        let sandbox = gvisor::describe_sandbox(&spec, mounts)?;
        let processes = Processes::new(&grant.budget, guard, sandbox)?;
        let devices = sysfs.select(&spec.devices)?;
        Ok(Components {
            addresses: Addresses::new(&devices, spec.network.as_deref(), &processes)?,
            events: spec.gvisor.is_some().then(|| EventsNode::new(&grant)),
            spec,
            grant,
            reporter,
            processes,
            devices,
        })
    }

    /// Prepares to serve `handler` on the CUSE device `channel`, behind the tunnel if the sandbox is gVisor's: calls
    /// then arrive by `write`, since gVisor forwards no ioctl.
    pub fn node(
        &self,
        name: &str,
        channel: Arc<CuseChannel>,
        handler: impl CuseNode + TunnelEndpoint,
    ) -> PendingNode {
        match self.processes.programs().zip(self.events.clone()) {
            Some((programs, events)) => {
                let tunnel = TunnelNode {
                    endpoint: handler,
                    programs,
                    events,
                };
                PendingNode::new(name, channel, tunnel)
            }
            None => PendingNode::new(name, channel, handler),
        }
    }
}
