use std::sync::Arc;
use std::time::Instant;

use crate::policy::{Features, Policy};
use crate::{Budget, Caller, Failure, Refusal, TraceLine, TraceSubject};

pub trait Reporter: Send + Sync {
    /// `operation` is a name from the schema, never the tenant's text.
    fn refused(&self, caller: Caller, device: &str, operation: &'static str, refusal: &Refusal);

    /// Reports that a running program has lost a region or a context, because its memory went.
    fn revoked(&self, _device: &str, _what: &str) {}

    /// Whether [`Reporter::trace`] is worth calling.
    fn traces(&self) -> bool;

    fn trace(&self, line: &TraceLine<'_>);
}

/// What all the nodes of a grant share.
pub struct GrantState {
    pub features: Features,
    pub budget: Arc<Budget>,
    pub reporter: Arc<dyn Reporter>,
    pub page_size: u64,
}

impl GrantState {
    pub fn new(policy: &Policy, reporter: Arc<dyn Reporter>, page_size: u64) -> Arc<GrantState> {
        let budget = Budget::new(policy.limits.clone());
        Arc::new(GrantState {
            features: policy.features.clone(),
            budget,
            reporter,
            page_size,
        })
    }

    /// Logs and counts a failure whose cause the proxy knows.
    pub fn report(&self, caller: Caller, device: &str, operation: &'static str, failure: &Failure) {
        if let Failure::Explained(refusal) | Failure::Refused(refusal) | Failure::Lost(refusal) =
            failure
        {
            self.reporter.refused(caller, device, operation, refusal);
        }
    }

    pub(crate) fn start_trace(&self) -> Option<Instant> {
        self.reporter.traces().then(Instant::now)
    }

    pub(crate) fn finish(
        &self,
        caller: Caller,
        device: &str,
        subject: TraceSubject<'_>,
        failure: Option<&Failure>,
        started: Option<Instant>,
    ) {
        match failure {
            // The preload will repeat the request, and that attempt is reported instead.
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
