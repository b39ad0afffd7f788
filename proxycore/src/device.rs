//! [`ProxiedDevice`]: what is needed to serve one RDMA device to a sandbox.

use std::sync::Arc;
use std::time::Instant;

use crate::schema::Driver;
use crate::{CallFilter, Caller, Failure, GrantState, TraceSubject, UverbsHost};

/// One device of a grant, which is the devices and the policy that one sandbox was given. Every
/// open of its uverbs node shares it.
pub struct ProxiedDevice {
    /// The device's name in logs, such as `mlx5_0`.
    pub name: String,
    /// The allow-list for the device's driver.
    pub driver: &'static Driver,
    /// The grant that the device belongs to.
    pub grant: Arc<GrantState>,
    /// The host's node, to which checked calls go.
    pub host: Box<dyn UverbsHost>,
    /// Further checks, which run in this order around every call.
    pub filters: Vec<Box<dyn CallFilter>>,
}

impl ProxiedDevice {
    /// Reports how a request to this device ended, by [`GrantState::finish`], and passes its result on.
    pub(crate) fn finish<T>(
        &self,
        caller: Caller,
        subject: TraceSubject<'_>,
        started: Option<Instant>,
        result: Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.grant
            .finish(caller, &self.name, subject, result.as_ref().err(), started);
        result
    }
}
