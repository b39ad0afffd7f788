//! [`ConnectionManager`]: what all the open `rdma_cm` files of one grant share. A grant is the
//! devices and the policy that one sandbox was given.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use super::{CmHost, DeviceScope, NODE};
use crate::{Caller, Failure, GrantState, TraceSubject};

/// The `rdma_cm` node of one grant.
pub struct ConnectionManager {
    pub(super) grant: Arc<GrantState>,
    pub(super) host: Box<dyn CmHost>,
    pub(super) scope: Box<dyn DeviceScope>,
    /// The next number to give the sandbox for an id, rdma_cm's counterpart of a socket. It is
    /// shared so that an id keeps its number when it migrates to another file.
    next_id: AtomicU32,
}

impl ConnectionManager {
    /// Makes the node for a grant. Commands go to `host`, and ids are confined to the devices in
    /// `scope`.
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

    /// Returns a new number for an id. The numbers wrap, so it may still be in use.
    pub(super) fn next_id(&self) -> u32 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Reports how a request ended, and traces it if tracing is on.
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
