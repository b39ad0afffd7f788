use std::sync::Arc;
use std::time::Instant;

use crate::schema::Driver;
use crate::{CallFilter, Caller, Failure, GrantState, HostDevice, TraceSubject};

/// One device of a grant.
pub struct ProxiedDevice {
    pub name: String,
    pub driver: &'static Driver,
    pub grant: Arc<GrantState>,
    pub host: Box<dyn HostDevice>,
    pub filters: Vec<Box<dyn CallFilter>>,
}

impl ProxiedDevice {
    /// Reports how a request to this device ended, by [`GrantState::finish`].
    pub(crate) fn finish(
        &self,
        caller: Caller,
        subject: TraceSubject<'_>,
        failure: Option<&Failure>,
        started: Option<Instant>,
    ) {
        self.grant
            .finish(caller, &self.name, subject, failure, started);
    }
}
