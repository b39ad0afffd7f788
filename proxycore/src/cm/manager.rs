use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::{CmHost, DeviceScope, NODE};
use crate::{Caller, Failure, GrantState, TraceSubject};

/// A grant's connection manager.
pub struct ConnectionManager {
    pub(super) grant: Arc<GrantState>,
    pub(super) host: Box<dyn CmHost>,
    pub(super) scope: Box<dyn DeviceScope>,
    next_id: AtomicU32,
}

impl ConnectionManager {
    pub fn new(
        grant: &Arc<GrantState>,
        host: Box<dyn CmHost>,
        scope: Box<dyn DeviceScope>,
    ) -> Arc<ConnectionManager> {
        Arc::new(ConnectionManager {
            grant: Arc::clone(grant),
            host,
            scope,
            next_id: AtomicU32::new(1),
        })
    }

    pub(super) fn next_id(&self) -> u32 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Logs and traces how a request ended.
    pub fn finish(
        &self,
        caller: Caller,
        subject: TraceSubject<'_>,
        failure: Option<&Failure>,
        started: Instant,
    ) {
        let started = self.grant.reporter.traces().then_some(started);
        self.grant.finish(caller, NODE, subject, failure, started);
    }
}
