//! The worker's end of [`abi::tunnel`]: the nodes of a gVisor sandbox.

mod access;
mod answers;
mod events;
mod uverbs;

use std::sync::Arc;

use abi::tunnel::{ATTACH, IOCTL, MAX_FRAME_LEN, WAIT_LEN, WRITE, answer_room};
use abi::{Identify, Message};
use proxycore::{Caller, Errno, Failure, Handover, Programs};

use crate::greeting::errno_of;
use crate::{Ioctl, Node, Reply, Waker, Write};
pub use access::Tunnelled;
use access::parse;
use answers::Answers;
pub use events::EventsNode;
use events::Handed;

/// What a node does with the calls that come out of the tunnel.
pub trait Endpoint: Send + Sync + 'static {
    /// One open of the node.
    type File: Send + Sync;

    fn open(&self, caller: Caller) -> Result<Self::File, Errno>;

    /// As [`Node::closed_unused`].
    fn closed_unused(&self, _opener: Caller) {}

    /// The host node's `st_rdev`.
    fn host_device(&self) -> u64;

    /// `address` is that of the ioctl's argument.
    fn ioctl(
        &self,
        file: &Self::File,
        access: &Tunnelled<'_>,
        request: u32,
        address: u64,
    ) -> Result<Option<Handover>, Failure>;

    fn write(
        &self,
        file: &Self::File,
        access: &Tunnelled<'_>,
        bytes: &[u8],
    ) -> Result<Option<Handover>, Failure>;

    /// As [`Node::poll`].
    fn poll(&self, file: &Self::File, waker: Option<Waker>) -> i16;

    /// Logs and counts a failure of the tunnel's own.
    fn report(&self, caller: Caller, operation: &'static str, failure: &Failure);
}

/// A node that takes frames and nothing else.
pub struct TunnelNode<E> {
    pub endpoint: E,
    pub programs: Arc<dyn Programs>,
    pub events: EventsNode,
}

/// One open of a [`TunnelNode`].
pub struct TunnelFile<F> {
    file: F,
    answers: Answers,
    handed: Handed,
}

impl<E: Endpoint> TunnelNode<E> {
    /// Serves a written frame, and returns what the `write` does.
    pub fn take_frame(
        &self,
        file: &TunnelFile<E::File>,
        caller: Caller,
        bytes: &[u8],
    ) -> Result<usize, Errno> {
        let request = parse(bytes)?;
        let (token, frame) = (request.token, request.frame);
        if frame.kind == ATTACH {
            let attached = self.programs.attach(caller, token, frame.argument);
            attached
                .inspect_err(|failure| self.endpoint.report(caller, "delegate", failure))
                .map_err(|failure| errno_of(&failure))?;
            return Ok(bytes.len());
        }
        let ticket = file.answers.reserve(answer_room(bytes.len()))?;
        let fd_socket = self.events.unbound(token, frame.event_file);
        let access = Tunnelled::new(
            request,
            caller,
            &*self.programs,
            &file.handed,
            fd_socket.is_some(),
        );
        let result = self.perform(&file.file, &access).and_then(|handover| {
            let Some((handover, fd_socket)) = handover.zip(fd_socket) else {
                return Ok(());
            };
            fd_socket.bind(handover.descriptor, &*self.programs)?;
            file.handed.add(token, frame.event_file, &fd_socket);
            let number = i64::from(frame.event_file).to_le_bytes();
            proxycore::CallerAccess::write(
                &access,
                &[(handover.address, &number[..handover.width])],
            )
        });
        let errno = result.err().map(|failure| errno_of(&failure));
        match (access.into_answer(errno), errno) {
            (Some(answer), _) => Ok(ticket.fill(answer)),
            (None, Some(errno)) => Err(errno),
            (None, None) => Ok(bytes.len()),
        }
    }

    /// The answer that a `read` of this size asks for.
    pub fn take_answer(&self, file: &TunnelFile<E::File>, size: usize) -> Result<Vec<u8>, Errno> {
        file.answers.take(size)
    }

    fn perform(&self, file: &E::File, access: &Tunnelled<'_>) -> Result<Option<Handover>, Failure> {
        let frame = access.frame();
        match frame.kind {
            IOCTL if frame.request == Identify::REQUEST => access.exchange(|asked| {
                let host_device = self.endpoint.host_device();
                Ok(Identify {
                    host_device,
                    ..asked
                })
            }),
            IOCTL => self
                .endpoint
                .ioctl(file, access, frame.request, frame.argument),
            WRITE if frame.length <= MAX_FRAME_LEN as u64 => {
                let mut bytes = vec![0; frame.length as usize];
                proxycore::CallerAccess::read(access, &mut [(frame.argument, &mut bytes)])?;
                self.endpoint.write(file, access, &bytes)
            }
            _ => Err(Errno::EINVAL.into()),
        }
    }
}

impl<E: Endpoint> Node for TunnelNode<E> {
    type File = TunnelFile<E::File>;

    const REPLIES_LAST: bool = true;
    const IGNORES_READERS: bool = true;

    fn open(&self, caller: Caller) -> Result<Self::File, Errno> {
        Ok(TunnelFile {
            file: self.endpoint.open(caller)?,
            answers: Answers::default(),
            handed: Handed::default(),
        })
    }

    fn closed_unused(&self, opener: Caller) {
        self.endpoint.closed_unused(opener);
    }

    fn ioctl(&self, _: &Arc<Self::File>, _: Ioctl<'_>, reply: Reply) {
        reply.ioctl(Err(Errno::ENOTTY));
    }

    fn write(&self, file: &Arc<Self::File>, write: Write<'_>, reply: Reply) {
        match self.take_frame(file, write.caller, write.bytes) {
            Ok(count) => reply.written(count),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(&self, file: &Arc<Self::File>, size: usize, reply: Reply) {
        if size == WAIT_LEN {
            // On EAGAIN the sentry polls, and restarts the read after a signal as Linux would.
            return match self.endpoint.poll(&file.file, None) {
                0 => reply.error(Errno::EAGAIN),
                _ => reply.bytes(&[0]),
            };
        }
        match self.take_answer(file, size) {
            Ok(answer) => reply.bytes(&answer),
            Err(errno) => reply.error(errno),
        }
    }

    fn poll(&self, file: &Arc<Self::File>, waker: Option<Waker>) -> i16 {
        self.endpoint.poll(&file.file, waker)
    }
}
