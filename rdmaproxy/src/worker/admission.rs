//! Keeps a sandbox that has no seccomp filter at all from opening a node.

use std::sync::Arc;

use passthrough::Processes;
use proxycore::policy::Isolation;
use proxycore::{Caller, Errno, Failure, Host, HostFile};

use super::{Filter, Spec};

struct FilteredOnly {
    host: Box<dyn Host>,
    processes: Arc<Processes>,
}

/// `host`, behind the check that the spec calls for.
pub fn guarded(host: Box<dyn Host>, spec: &Spec, processes: &Arc<Processes>) -> Box<dyn Host> {
    match (spec.filter, spec.policy.isolation) {
        (Filter::Unverified, Isolation::Strict) => Box::new(FilteredOnly {
            host,
            processes: Arc::clone(processes),
        }),
        _ => host,
    }
}

impl Host for FilteredOnly {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure> {
        const MODE_FILTER: &str = "2";
        if self.processes.status(caller, "Seccomp")? != MODE_FILTER {
            let reason = "the container has no seccomp filter, so it could take the host's device with pidfd_getfd; \
                set securityContext.seccompProfile.type to RuntimeDefault, or `isolation = \"best-effort\"` in the policy";
            return Err(Failure::refused(Errno::EPERM, reason));
        }
        self.host.open(caller)
    }
}
