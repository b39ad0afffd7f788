//! The long-lived parts of a parser, the unprivileged process that serves one sandbox. Its device nodes and its status
//! server share them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use cusedev::tunnel::{EventsNode, TunnelEndpoint, TunnelNode};
use cusedev::{CuseChannel, CuseNode};
use passthrough::{Processes, ProcessesConfig};
use proxycore::GrantState;
use sysfsfs::Device;

use crate::addresses::Addresses;
use crate::gvisor;
use crate::reporter::WorkerReporter;
use crate::setup::Setup;
use crate::spec::Spec;
use crate::status::Crashes;

/// The state of one parser, built once at its start.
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
    /// Builds the parts. `broker` is the socket to the broker, and `crashes` are those of earlier parsers and brokers.
    pub fn new(setup: &Setup, broker: OwnedFd, crashes: Crashes) -> anyhow::Result<Components> {
        let spec = &setup.spec;
        let reporter = Arc::new(WorkerReporter::new(
            spec,
            &setup.devices,
            setup.notices.try_clone()?,
            setup.proc.try_clone()?,
            crashes,
        )?);
        let grant = GrantState::new(
            &gvisor::effective_policy(spec),
            reporter.clone(),
            rustix::param::page_size() as u64,
        );
        let config = ProcessesConfig {
            broker,
            proc: setup.proc.try_clone()?,
            ledger: &setup.ledger,
            guard: setup.guard,
            gvisor: gvisor::describe_sandbox(spec, setup.marker),
        };
        let processes = Processes::new(&grant.budget, config)?;
        let host_networks = setup
            .host_networks
            .iter()
            .map(std::fs::File::try_clone)
            .collect::<io::Result<_>>()?;
        let devices = setup
            .devices
            .iter()
            .cloned()
            .zip(setup.indexes.iter().copied());
        let (network, is_fixed) = (setup.network.try_clone()?, spec.network.is_some());
        Ok(Components {
            addresses: Addresses::new(devices, network, is_fixed, host_networks, &processes),
            events: spec.gvisor.is_some().then(|| EventsNode::new(&grant)),
            spec: spec.clone(),
            grant,
            reporter,
            processes,
            devices: setup.devices.clone(),
        })
    }

    /// Starts to serve `handler` on the CUSE device `channel`, behind the tunnel if the sandbox is gVisor's: calls
    /// then arrive by `write`, since gVisor forwards no ioctl.
    pub fn serve(
        &self,
        channel: Arc<CuseChannel>,
        handler: impl CuseNode + TunnelEndpoint,
    ) -> io::Result<()> {
        match self.processes.programs().zip(self.events.clone()) {
            Some((programs, events)) => cusedev::serve(
                channel,
                TunnelNode {
                    endpoint: handler,
                    programs,
                    events,
                },
            ),
            None => cusedev::serve(channel, handler),
        }
    }
}
