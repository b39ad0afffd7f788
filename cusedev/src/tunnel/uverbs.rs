//! `/dev/infiniband/uverbsN` behind the tunnel.

use messages::{EmptyGids, Map, Message};
use proxycore::wire::RDMA_VERBS_IOCTL;
use proxycore::{Caller, Errno, Failure, Handover, Session, Tenant};

use super::{Endpoint, Tunnelled};
use crate::greeting::errno_of;
use crate::{UverbsNode, Waker, uverbs};

impl Endpoint for UverbsNode {
    type File = Session;

    fn open(&self, caller: Caller) -> Result<Session, Errno> {
        Session::open(&self.device, caller).map_err(|failure| errno_of(&failure))
    }

    fn closed_unused(&self, opener: Caller) {
        self.report_no_preload(opener);
    }

    fn host_device(&self) -> u64 {
        self.host_device
    }

    fn ioctl(
        &self,
        session: &Session,
        tenant: &Tunnelled<'_>,
        request: u32,
        address: u64,
    ) -> Result<Option<Handover>, Failure> {
        match request {
            RDMA_VERBS_IOCTL => session.ioctl_at(tenant, address),
            Map::REQUEST => tenant.exchange(|map| uverbs::map(session, tenant, map)),
            EmptyGids::REQUEST => {
                tenant.exchange(|asked| self.empty_gids(session, tenant.caller(), asked))
            }
            _ => Err(Errno::ENOTTY.into()),
        }
    }

    fn write(
        &self,
        session: &Session,
        tenant: &Tunnelled<'_>,
        bytes: &[u8],
    ) -> Result<Option<Handover>, Failure> {
        session.write(tenant, bytes)
    }

    fn poll(&self, _: &Session, _: Option<Waker>) -> i16 {
        crate::server::ALWAYS_READY
    }

    fn report(&self, caller: Caller, operation: &'static str, failure: &Failure) {
        self.device
            .grant
            .report(caller, &self.device.name, operation, failure);
    }
}
