//! What all the device nodes of one grant share: its policy, its budget and its log.
//!
//! A grant is the set of devices, with a policy, that one sandbox was given. Its budget counts what
//! is in use against the policy's limits.

use std::sync::Arc;
use std::time::Instant;

use crate::policy::{Feature, Features, Policy};
use crate::{Budget, Caller, Errno, Failure, Refusal, TraceLine, TraceSubject, short_name};

/// The destination of a grant's refusals and traces.
pub trait Reporter: Send + Sync {
    /// Reports a failure whose cause the proxy knows. `operation` is a name from our allow-list,
    /// never text from the sandbox.
    fn refused(&self, caller: Caller, device: &str, operation: &'static str, refusal: &Refusal);

    /// Reports that a running program has lost a region or a context, because gVisor is about to
    /// reuse the memory behind it. The second argument says which, for the log.
    fn revoked(&self, _device: &str, _what: &str) {}

    /// Whether tracing is on. If not, [`Reporter::trace`] is not called.
    fn traces(&self) -> bool;

    /// Records one finished request.
    fn trace(&self, line: &TraceLine<'_>);
}

/// The state that all the device nodes of a grant share.
pub struct GrantState {
    /// The features that the policy switches on.
    pub features: Features,
    /// The policy's limits, and the use of each.
    pub budget: Arc<Budget>,
    /// Where refusals and traces go.
    pub reporter: Arc<dyn Reporter>,
    /// The host's page size in bytes. Pinned memory is counted in whole pages.
    pub page_size: u64,
}

impl GrantState {
    /// Builds the state of a grant that has used nothing yet.
    pub fn new(policy: &Policy, reporter: Arc<dyn Reporter>, page_size: u64) -> Arc<GrantState> {
        let budget = Budget::new(policy.limits.clone());
        Arc::new(GrantState {
            features: policy.features.clone(),
            budget,
            reporter,
            page_size,
        })
    }

    /// Reports a failure, if the proxy knows its cause: it refused the call, can explain the
    /// kernel's error, or lost the task that made the call. A bare error from the kernel is not
    /// reported, and nor is the request for DEVX that healthy programs make.
    pub fn report(&self, caller: Caller, device: &str, operation: &'static str, failure: &Failure) {
        if let Failure::Explained(refusal) | Failure::Refused(refusal) | Failure::Lost(refusal) =
            failure
            && !self.is_request_for_devx(operation, failure)
        {
            self.reporter.refused(caller, device, operation, refusal);
        }
    }

    /// Whether the failure is that of a request for a context with DEVX, mlx5's firmware commands,
    /// while the policy has that off. libmlx5 makes one at every open, and then does without. Our
    /// library in the sandbox tells a program that cannot.
    fn is_request_for_devx(&self, operation: &'static str, failure: &Failure) -> bool {
        let refusal = || self.features.require(Feature::Devx, Errno::EOPNOTSUPP);
        short_name(operation) == "GET_CONTEXT" && refusal().as_ref() == Err(failure)
    }

    /// Returns the start time of a request, if tracing is on.
    pub(crate) fn start_trace(&self) -> Option<Instant> {
        self.reporter.traces().then(Instant::now)
    }

    /// Ends a request: reports its failure, if any, and traces it if it has a start time.
    pub(crate) fn finish(
        &self,
        caller: Caller,
        device: &str,
        subject: TraceSubject<'_>,
        failure: Option<&Failure>,
        started: Option<Instant>,
    ) {
        match failure {
            // Our library in the sandbox must first supply something, such as a task. It will
            // repeat the request, and that attempt is reported instead.
            Some(Failure::Needs(_)) => return,
            Some(failure) => self.report(caller, device, subject.name(), failure),
            None => {}
        }
        if let Some(took) = started.map(|started| started.elapsed()) {
            self.reporter.trace(&TraceLine {
                caller,
                device,
                subject,
                failure,
                took,
            });
        }
    }
}
