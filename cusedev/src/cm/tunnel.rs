//! The node `/dev/infiniband/rdma_cm` under gVisor, where commands arrive as frames of the tunnel (`abi::tunnel`):
//! messages that the preload, our library in the sandbox, writes to the node.
//!
//! No write waits for an event here, because gVisor's kernel holds up the program's page faults for as long as a
//! write lasts. `GET_EVENT` fails with `need::EVENT` instead, and the preload then waits in a `read`.

use std::time::Instant;

use abi::need;
use proxycore::cm::{self, CmKind};
use proxycore::decode::Rejected;
use proxycore::{Caller, CallerAccess, Errno, Failure, Handover, Image, TraceSubject};
use zerocopy::IntoBytes;

use super::{CmFile, CmNode};
use crate::tunnel::{TunnelAccess, TunnelEndpoint};
use crate::{CuseNode, Waker};

impl TunnelEndpoint for CmNode {
    type File = CmFile;

    fn open(&self, caller: Caller) -> Result<CmFile, Errno> {
        CuseNode::open(self, caller)
    }

    fn host_device(&self) -> u64 {
        self.0.host_device
    }

    fn ioctl(
        &self,
        _: &CmFile,
        _: &TunnelAccess<'_>,
        _: u32,
        _: u64,
    ) -> Result<Option<Handover>, Failure> {
        Err(Errno::ENOTTY.into())
    }

    fn write(
        &self,
        file: &CmFile,
        access: &TunnelAccess<'_>,
        bytes: &[u8],
    ) -> Result<Option<Handover>, Failure> {
        let (node, open, caller, started) = (&self.0, &file.open, access.caller(), Instant::now());
        let mut command =
            cm::decode(access, bytes).map_err(|Rejected { operation, failure }| {
                node.report(caller, operation, &failure, started);
                failure
            })?;
        // The frame's secret token identifies its program, and sending a frame shows that it means to use the node.
        let program = Image(access.token().as_bytes().to_vec());
        open.attachments.add(program.clone());
        let result = node.perform(open, access, &mut command, |_| Ok(program));
        if command.kind() == CmKind::GetEvent && result == Err(Errno::EAGAIN.into()) {
            return Err(Errno(need::EVENT).into());
        }
        let subject = TraceSubject::Other(command.name(), &command);
        node.manager
            .finish(caller, subject, result.as_ref().err(), started);
        node.deliver_events(open);
        result.map(|()| None)
    }

    fn poll(&self, file: &CmFile, waker: Option<Waker>) -> i16 {
        file.open.poll(waker)
    }

    fn report(&self, caller: Caller, operation: &'static str, failure: &Failure) {
        self.0.report(caller, operation, failure, Instant::now());
    }
}
