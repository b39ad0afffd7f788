//! Checks that a container can be isolated, by reading its OCI spec when it first opens a device.
//!
//! The hook that we add by CDI, the Container Device Interface, makes the same check before a container starts. Devices
//! that the Kubernetes device plugin gives out need this one, since a runtime without CDI runs no hook.
//!
//! The broker makes the check, since reading the spec takes privilege, and the parser asks it to at each open.

mod container;
mod workload;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use ocispec::admission::{self, Breach, KernelGaps};
use ocispec::config::Config;
use ocispec::host::HostRoot;
use parking_lot::Mutex;
use passthrough::Processes;
use proxycore::policy::{Condition, Policy};
use proxycore::{Caller, Errno, Failure, HostFile, UverbsHost};

use crate::conditions;
use crate::spec::{SeccompSource, Spec};
use crate::status::{Workload, waived};
use container::RunningContainer;

/// Checks the container of the thread `tid`, which must be waiting for an answer, on a kernel that has `gaps`. Fails if
/// it leaves a condition unmet that `policy` does not waive. Otherwise returns the waived ones that it leaves unmet,
/// and its names.
fn admit(tid: u32, policy: &Policy, gaps: KernelGaps) -> anyhow::Result<(Vec<Breach>, Workload)> {
    let host = HostRoot::at(None);
    let config = RunningContainer::of(tid)
        .context("its OCI spec was not found; run it with containerd or CRI-O")
        .and_then(|container| Config::read(&container.config_path));
    let workload = config.as_ref().map(Workload::of).unwrap_or_default();
    let breaches = config
        .and_then(|config| admission::breaches(&config, &host, &host.nodes(), gaps))
        .unwrap_or_else(|error| vec![Breach::new(Condition::ReadableSpec, format!("{error:#}"))]);
    admission::enforce(&breaches, &policy.waived())?;
    Ok((breaches, workload))
}

/// The broker's side of the check.
struct Checker {
    /// The worker's unique id.
    instance: String,
    policy: Policy,
    gaps: KernelGaps,
    /// The ids of the containers that have been admitted, which are not checked again. `None` stands for all callers
    /// whose container was not found, whom only a waiver admits.
    admitted: Mutex<BTreeSet<Option<String>>>,
}

/// Returns the function by which the broker checks the container of a thread. Its result is empty if the container is
/// admitted, and otherwise the text of the refusal.
pub(crate) fn checker(spec: &Spec) -> Box<dyn Fn(u32) -> Vec<u8> + Send + Sync> {
    if spec.seccomp_source != SeccompSource::CheckedAtOpen {
        return Box::new(|_| Vec::new());
    }
    let checker = Checker {
        instance: spec.instance.clone(),
        policy: spec.policy.clone(),
        gaps: conditions::kernel_gaps(),
        admitted: Mutex::default(),
    };
    Box::new(move |tid| match checker.admit(tid) {
        Ok(()) => Vec::new(),
        Err(error) => format!("{error:#}").into_bytes(),
    })
}

impl Checker {
    /// Checks the container of the thread `tid`, unless it has passed before, and reports what is waived for it.
    fn admit(&self, tid: u32) -> anyhow::Result<()> {
        let id = RunningContainer::of(tid).map(|container| container.id);
        if self.admitted.lock().contains(&id) {
            return Ok(());
        }
        let (breaches, workload) = admit(tid, &self.policy, self.gaps)?;
        waived::report(&self.instance, &breaches)?;
        workload.record(&self.instance);
        // The check may have found a container where the search above found none. That admits no unknown caller.
        if id.is_some()
            || breaches
                .iter()
                .any(|it| it.condition == Condition::ReadableSpec)
        {
            self.admitted.lock().insert(id);
        }
        Ok(())
    }
}

/// A device that a container can open only after its OCI spec has passed the check.
struct CheckedHost {
    host: Box<dyn UverbsHost>,
    processes: Arc<Processes>,
}

/// Puts the check in front of `host` if `spec` leaves it to the worker, and otherwise returns `host` as it is.
pub(crate) fn check_at_open(
    host: Box<dyn UverbsHost>,
    spec: &Spec,
    processes: &Arc<Processes>,
) -> Box<dyn UverbsHost> {
    match spec.seccomp_source {
        SeccompSource::CheckedAtOpen => Box::new(CheckedHost {
            host,
            processes: Arc::clone(processes),
        }),
        _ => host,
    }
}

impl UverbsHost for CheckedHost {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        let refusal = self.processes.check_container(caller)?;
        if !refusal.is_empty() {
            return Err(Failure::refused(
                Errno::EPERM,
                String::from_utf8_lossy(&refusal),
            ));
        }
        self.host.open(caller)
    }
}
