//! The worker's side of `rdmaproxy status`: a thread that writes one [`GrantStatus`], as JSON, to each client that
//! connects to the worker's Unix socket. It reads nothing from the client.
//!
//! The worker is the host process that serves one grant: the devices and the policy that a sandbox was given.

use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::time::Duration;

use proxycore::policy::{Feature, Isolation, Resource, UNLIMITED};
use sysfsfs::Device;

use crate::addresses::Addresses;
use crate::components::Components;
use crate::setup::Setup;
use crate::spec::{SeccompSource, Spec};
use crate::status::{DeviceStatus, GrantStatus, PortStatus, Usage};

/// How long a client that does not read can hold up the next.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after an error. With no descriptor to spare, `accept` would fail again at once.
const RETRY_DELAY: Duration = Duration::from_millis(10);

/// A worker's listening status socket.
pub struct StatusServer {
    listener: UnixListener,
    worker_pid: u32,
    broker_pid: u32,
}

impl StatusServer {
    /// Starts the thread that answers clients, if the worker has a status socket.
    pub fn start(setup: &Setup, components: Components, broker_pid: u32) -> io::Result<()> {
        let Some(listener) = &setup.status_socket else {
            return Ok(());
        };
        let server = StatusServer {
            listener: listener.try_clone()?,
            worker_pid: setup.worker_pid,
            broker_pid,
        };
        let thread = common::threads::small_thread("status", 256);
        thread.spawn(move || server.serve(&components)).map(drop)
    }

    fn serve(&self, components: &Components) {
        for connection in self.listener.incoming() {
            let answered = connection.and_then(|mut connection| {
                connection.set_write_timeout(Some(WRITE_TIMEOUT))?;
                connection.write_all(&serde_json::to_vec(&self.status(components))?)
            });
            if answered.is_err() {
                std::thread::sleep(RETRY_DELAY);
            }
        }
    }

    fn status(&self, components: &Components) -> GrantStatus {
        let (spec, budget) = (&components.spec, &components.grant.budget);
        let usage = |resource: &Resource| {
            let (used, limit) = (budget.used(*resource), budget.limits().in_force(*resource));
            let limit = limit.filter(|limit| *limit != UNLIMITED);
            (resource.key().to_owned(), Usage { used, limit })
        };
        let features = components.grant.features.0.iter();
        let device = |device| device_status(device, &components.addresses);
        let caveat = sandbox_caveat(spec);
        GrantStatus {
            name: spec.grant.clone(),
            instance: spec.instance.clone(),
            worker_pid: self.worker_pid,
            parser_pid: std::process::id(),
            broker_pid: self.broker_pid,
            crashes: components.reporter.crashes.clone(),
            isolation: match caveat {
                None => spec.policy.isolation,
                Some(_) => Isolation::BestEffort,
            },
            not_guaranteed: caveat.map(str::to_owned).into_iter().collect(),
            notes: netlink_note(spec).into_iter().collect(),
            features: features.map(|feature| feature.key().to_owned()).collect(),
            devices: components.devices.iter().map(device).collect(),
            resources: Resource::ALL.iter().map(usage).collect(),
            refusals: components.reporter.refusals(),
            lost_log_lines: components.reporter.lost_lines(),
            // The client adds the rest from root's records.
            ..GrantStatus::default()
        }
    }
}

fn device_status(device: &Device, addresses: &Addresses) -> DeviceStatus {
    let usable = addresses.usable_gids(device);
    let port_status = |port| {
        let on_port = usable.iter().filter(|slot| slot.port == port);
        PortStatus {
            port,
            gid_indexes: on_port.map(|slot| slot.index).collect(),
        }
    };
    DeviceStatus {
        name: device.name().to_owned(),
        stable_name: device.stable_name().map(str::to_owned),
        present: device.is_present(),
        ports: device.ports().into_iter().map(port_status).collect(),
    }
}

/// Says why isolation is not guaranteed, if the cause is the way in which the sandbox is made.
fn sandbox_caveat(spec: &Spec) -> Option<&'static str> {
    match spec.seccomp_source {
        _ if spec.sysfs_only => None,
        SeccompSource::Verified | SeccompSource::CheckedAtOpen => None,
        SeccompSource::Exec => Some(
            "`rdmaproxy exec` makes no container, so root, or a user with a process outside it, can open the host's \
            own nodes; run an untrusted program in a container",
        ),
        SeccompSource::Manual => Some(
            "`rdmaproxy mount` confines no program, so one that uses it can open the host's own nodes or call \
            pidfd_getfd; run an untrusted program in a container",
        ),
    }
}

/// A warning for the status, if the sandbox may be able to open RDMA netlink. gVisor does not offer that socket.
fn netlink_note(spec: &Spec) -> Option<String> {
    let condition = match spec.policy.features.has(Feature::RdmaNetlink) {
        _ if spec.gvisor.is_some() || spec.sysfs_only => return None,
        true => "rdma_netlink is on",
        false if spec.writes_filter => return None,
        false => "unless a container's seccomp profile is from `rdmaproxy oci seccomp`",
    };
    Some(format!(
        "RDMA netlink can show other devices and other grants' objects ({condition})"
    ))
}
