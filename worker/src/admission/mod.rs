//! Checks a container's spec when it first opens a device, as the CDI hook does before it starts.
//! The device plugin's grants need this, since a runtime without CDI runs no hook.

mod container;

use std::collections::BTreeSet;

use anyhow::Context;
use ocispec::config::{Config, SECCOMP};
use ocispec::{admission, seccomp};
use parking_lot::Mutex;
use proxycore::policy::Isolation;
use proxycore::{Caller, Errno, Failure, Host, HostFile};

use crate::{SeccompSource, Spec};
use container::Container;

/// How a pod gets a seccomp profile that passes.
const POD_FIX: &str = "in a pod, set securityContext.seccompProfile.type to RuntimeDefault, and do not add SYS_PTRACE";

/// A device that only admitted containers can open.
struct Guarded {
    host: Box<dyn Host>,
    isolation: Isolation,
    /// The ids of the containers that have been let in. `None` stands for any that was not found.
    admitted: Mutex<BTreeSet<Option<String>>>,
}

/// `host`, behind the check that the spec calls for.
pub fn guarded(host: Box<dyn Host>, spec: &Spec) -> Box<dyn Host> {
    match spec.filter {
        SeccompSource::CheckedAtOpen => Box::new(Guarded {
            host,
            isolation: spec.policy.isolation,
            admitted: Mutex::default(),
        }),
        _ => host,
    }
}

impl Guarded {
    fn admit(&self, caller: Caller) -> anyhow::Result<()> {
        let container = Container::of(caller.tid);
        let id = container.as_ref().map(|container| container.id.clone());
        if self.admitted.lock().contains(&id) {
            return Ok(());
        }
        let breaches = container
            .context("its OCI spec was not found; run it with containerd or CRI-O")
            .and_then(|container| breaches(&Config::read(&container.spec)?))
            .unwrap_or_else(|error| vec![format!("{error:#}")]);
        for warning in admission::judge(breaches, self.isolation)? {
            tracing::warn!("{warning}");
        }
        self.admitted.lock().insert(id);
        Ok(())
    }
}

fn breaches(config: &Config) -> anyhow::Result<Vec<String>> {
    let host = ocispec::host::HostRoot::at(None);
    let mut found = admission::breaches(config, &host, &host.nodes())?;
    if !found.is_empty() && !config.part(SECCOMP)?.is_some_and(seccomp::denies_the_call) {
        found.push(POD_FIX.to_owned());
    }
    Ok(found)
}

impl Host for Guarded {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        self.admit(caller)
            .map_err(|error| Failure::refused(Errno::EPERM, format!("{error:#}")))?;
        self.host.open(caller)
    }
}
