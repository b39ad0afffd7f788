//! The node `/dev/infiniband/uverbsN` under gVisor, where calls arrive as frames of the tunnel (`abi::tunnel`):
//! messages that our library in the sandbox writes to the node, since gVisor forwards no ioctl.

use abi::verbs::RDMA_VERBS_IOCTL;
use abi::{EmptyGids, Map, Message};
use proxycore::{Caller, CallerAccess, Errno, Failure, Handover, UverbsSession};

use super::{TunnelAccess, TunnelEndpoint};
use crate::reply::errno_of;
use crate::{UverbsNode, Waker, uverbs};

impl TunnelEndpoint for UverbsNode {
    type File = UverbsSession;

    fn open(&self, caller: Caller) -> Result<UverbsSession, Errno> {
        UverbsSession::open(&self.device, caller).map_err(|failure| errno_of(&failure))
    }

    fn closed_unused(&self, opener: Caller) {
        self.report_no_preload(opener);
    }

    fn host_device(&self) -> u64 {
        self.host_device
    }

    fn ioctl(
        &self,
        session: &UverbsSession,
        access: &TunnelAccess<'_>,
        request: u32,
        address: u64,
    ) -> Result<Option<Handover>, Failure> {
        match request {
            RDMA_VERBS_IOCTL => session.ioctl_at(access, address),
            Map::REQUEST => access.exchange(|map| uverbs::map(session, access, map)),
            EmptyGids::REQUEST => {
                access.exchange(|asked| self.empty_gids(session, access.caller(), asked))
            }
            _ => Err(Errno::ENOTTY.into()),
        }
    }

    fn write(
        &self,
        session: &UverbsSession,
        access: &TunnelAccess<'_>,
        bytes: &[u8],
    ) -> Result<Option<Handover>, Failure> {
        session.write(access, bytes)
    }

    fn poll(&self, _: &UverbsSession, _: Option<Waker>) -> i16 {
        crate::node::ALWAYS_READY
    }

    fn report(&self, caller: Caller, operation: &'static str, failure: &Failure) {
        UverbsNode::report(self, caller, operation, failure);
    }
}
