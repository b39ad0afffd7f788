//! Checks that a container can be isolated, by reading its OCI spec when it first opens a device.
//!
//! The hook that we add by CDI, the Container Device Interface, makes the same check before a container starts. Devices
//! that the Kubernetes device plugin gives out need this one, since a runtime without CDI runs no hook.

mod container;

use std::collections::BTreeSet;

use anyhow::Context;
use ocispec::config::{Config, SECCOMP};
use ocispec::host::HostRoot;
use ocispec::{admission, seccomp};
use parking_lot::Mutex;
use proxycore::policy::Isolation;
use proxycore::{Caller, Errno, Failure, HostFile, UverbsHost};

use crate::spec::{SeccompSource, Spec};
use container::RunningContainer;

/// Advice for Kubernetes users, added when the seccomp profile is among the faults.
const POD_FIX: &str = "in a pod, set securityContext.seccompProfile.type to RuntimeDefault, and do not add SYS_PTRACE";

/// A device that a container can open only after its OCI spec has passed the check.
struct CheckedHost {
    host: Box<dyn UverbsHost>,
    isolation: Isolation,
    /// The ids of the containers that have been admitted, which are not checked again. `None` stands for all callers
    /// whose container was not found, whom only best-effort isolation admits.
    admitted: Mutex<BTreeSet<Option<String>>>,
}

/// Puts the check in front of `host` if `spec` leaves it to the worker (this process), and otherwise returns `host` as
/// it is.
pub fn check_at_open(host: Box<dyn UverbsHost>, spec: &Spec) -> Box<dyn UverbsHost> {
    match spec.seccomp_source {
        SeccompSource::CheckedAtOpen => Box::new(CheckedHost {
            host,
            isolation: spec.policy.isolation,
            admitted: Mutex::default(),
        }),
        _ => host,
    }
}

impl CheckedHost {
    /// Checks the calling thread's container. Under strict isolation a fault is an error; under best effort it is
    /// logged. A spec that cannot be found or read is a fault too.
    fn admit(&self, caller: Caller) -> anyhow::Result<()> {
        let container = RunningContainer::of(caller.tid);
        let id = container.as_ref().map(|container| container.id.clone());
        if self.admitted.lock().contains(&id) {
            return Ok(());
        }
        let breaches = container
            .context("its OCI spec was not found; run it with containerd or CRI-O")
            .and_then(|container| breaches(&Config::read(&container.config_path)?))
            .unwrap_or_else(|error| vec![format!("{error:#}")]);
        for warning in admission::enforce(breaches, self.isolation)? {
            tracing::warn!("{warning}");
        }
        self.admitted.lock().insert(id);
        Ok(())
    }
}

/// Returns a sentence for each setting in a container's spec that would break isolation.
fn breaches(config: &Config) -> anyhow::Result<Vec<String>> {
    let host = HostRoot::at(None);
    let mut found = admission::breaches(config, &host, &host.nodes())?;
    if !found.is_empty()
        && !config
            .part(SECCOMP)?
            .is_some_and(seccomp::denies_pidfd_getfd)
    {
        found.push(POD_FIX.to_owned());
    }
    Ok(found)
}

impl UverbsHost for CheckedHost {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        self.admit(caller)
            .map_err(|error| Failure::refused(Errno::EPERM, format!("{error:#}")))?;
        self.host.open(caller)
    }
}
