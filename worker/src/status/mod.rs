//! Tells `rdmaproxy status` about this worker: whoever connects to its socket gets one [`GrantStatus`].

pub mod ended;
mod report;
pub mod sockets;

use std::io::Write;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use proxycore::Grant;
use proxycore::policy::{Feature, Isolation, Resource};
use sysfsfs::Device;

pub use report::{
    DeviceStatus, Ended, GrantStatus, PortStatus, RefusalKind, Refusals, Report, Unresponsive,
    Usage,
};

use crate::addresses::Addresses;
use crate::reporter::WorkerReporter;
use crate::serve::Start;
use crate::{SeccompSource, Serving, Spec};

const WRITE_PATIENCE: Duration = Duration::from_secs(2);

/// Opens what the status server needs. The closure starts it, once the worker is confined.
pub fn prepare(serving: &Serving) -> anyhow::Result<Start> {
    let listener = match sockets::listen(&serving.spec.instance) {
        Ok(listener) => listener,
        // The sandbox does not depend on it.
        Err(error) => {
            tracing::warn!("`rdmaproxy status` will not show this grant: {error:#}");
            return Ok(Box::new(|| Ok(())));
        }
    };
    let source = Source {
        spec: serving.spec.clone(),
        grant: Arc::clone(&serving.grant),
        reporter: Arc::clone(&serving.reporter),
        devices: serving.devices.clone(),
        addresses: Arc::clone(&serving.addresses),
        not_guaranteed: (serving.waived.iter().cloned())
            .chain(sandbox_caveat(&serving.spec))
            .collect(),
    };
    Ok(Box::new(move || {
        let thread = std::thread::Builder::new()
            .name("status".to_owned())
            .stack_size(256 << 10);
        thread.spawn(move || source.serve(&listener))?;
        Ok(())
    }))
}

/// What the way in which the sandbox was made leaves unguaranteed.
fn sandbox_caveat(spec: &Spec) -> Option<String> {
    let caveat = match spec.filter {
        _ if spec.sysfs_only => return None,
        SeccompSource::Verified => return None,
        SeccompSource::CheckedAtOpen if spec.policy.isolation == Isolation::Strict => return None,
        SeccompSource::CheckedAtOpen => {
            "a container whose spec breaks isolation is let in; the grant's log says if one was"
        }
        SeccompSource::Exec => {
            "`rdmaproxy exec` makes no container, so root, or a user with a process outside it, can open the host's \
            own nodes; run an untrusted program in a container"
        }
        SeccompSource::Manual => {
            "`rdmaproxy mount` confines no program, so one that uses it can open the host's own nodes or call \
            pidfd_getfd; run an untrusted program in a container"
        }
    };
    Some(caveat.to_owned())
}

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

struct Source {
    spec: Spec,
    grant: Arc<Grant>,
    reporter: Arc<WorkerReporter>,
    devices: Vec<Device>,
    addresses: Arc<Addresses>,
    not_guaranteed: Vec<String>,
}

impl Source {
    fn serve(&self, listener: &UnixListener) {
        for connection in listener.incoming() {
            let answered = connection.and_then(|mut connection| {
                connection.set_write_timeout(Some(WRITE_PATIENCE))?;
                connection.write_all(&serde_json::to_vec(&self.status())?)
            });
            // With no descriptor to spare, `accept` fails again at once.
            if answered.is_err() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }

    fn status(&self) -> GrantStatus {
        let budget = &self.grant.budget;
        let usage = |resource: &Resource| {
            let (used, limit) = (budget.used(*resource), budget.limits().in_force(*resource));
            let limit = limit.filter(|limit| *limit != proxycore::policy::UNLIMITED);
            (resource.key().to_owned(), Usage { used, limit })
        };
        let features = self.grant.features.0.iter();
        GrantStatus {
            name: self.spec.grant.clone(),
            instance: self.spec.instance.clone(),
            worker_pid: std::process::id(),
            isolation: match self.not_guaranteed.is_empty() {
                true => self.spec.policy.isolation,
                false => Isolation::BestEffort,
            },
            not_guaranteed: self.not_guaranteed.clone(),
            notes: netlink_note(&self.spec).into_iter().collect(),
            features: features.map(|it| it.key().to_owned()).collect(),
            devices: self.devices.iter().map(|it| self.device(it)).collect(),
            resources: Resource::ALL.iter().map(usage).collect(),
            refusals: self.reporter.refusals(),
            lost_log_lines: self.reporter.lost_lines(),
        }
    }

    fn device(&self, device: &Device) -> DeviceStatus {
        let usable = self.addresses.usable(device);
        let port = |port| {
            let on_port = usable.iter().filter(|gid| gid.port == port);
            PortStatus {
                port,
                gid_indexes: on_port.map(|gid| gid.index).collect(),
            }
        };
        DeviceStatus {
            name: device.name().to_owned(),
            present: device.is_present(),
            ports: device.ports().into_iter().map(port).collect(),
        }
    }
}
