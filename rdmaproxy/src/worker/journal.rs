//! Where a worker reports refusals and traces.

use proxycore::{Caller, Journal, Refusal, Traced, short_name};

use super::Spec;

pub struct WorkerJournal {
    grant: String,
    traces: bool,
}

impl WorkerJournal {
    pub fn new(spec: &Spec) -> WorkerJournal {
        WorkerJournal {
            grant: spec.grant.clone(),
            traces: spec.trace,
        }
    }
}

impl Journal for WorkerJournal {
    fn refused(&self, caller: Caller, device: &str, operation: &'static str, refusal: &Refusal) {
        let (grant, Refusal { errno, reason }) = (&self.grant, refusal);
        tracing::warn!(
            "{grant}: refused {} on {device} for {} with {errno}: {reason}",
            short_name(operation),
            caller.tid
        );
    }

    fn traces(&self) -> bool {
        self.traces
    }

    fn trace(&self, line: &Traced<'_>) {
        crate::log::line(format_args!("{line}"));
    }
}
