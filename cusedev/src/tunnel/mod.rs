//! The nodes of a gVisor sandbox: the host's end of the tunnel ([`abi::tunnel`]).
//!
//! gVisor's kernel (the sentry) forwards only `read`, `write` and `poll` to a node. So the preload, our library in the
//! sandbox, writes each call as a frame, with copies of the memory that the call points to, and reads the answer.
//! [`TunnelNode`] handles the frames and answers, and a [`TunnelEndpoint`] serves the calls in them.

mod access;
mod answers;
mod events;
mod frame;
mod uverbs;

use std::sync::Arc;

use abi::cast::to_usize;
use abi::tunnel::{ATTACH, IN_SLOT, IOCTL, MAX_FRAME_LEN, WAIT_LEN, WRITE, answer_room};
use abi::{Identify, Message};
use proxycore::{Caller, CallerAccess, Errno, Failure, Handover, Programs};

use crate::reply::errno_of;
use crate::{CuseNode, Reply, Waker, Write};
use access::Answer;
pub use access::TunnelAccess;
use answers::Answers;
use events::BoundEventFiles;
pub use events::EventsNode;
use frame::parse;

/// Serves the calls that come out of the tunnel, for one kind of node.
pub trait TunnelEndpoint: Send + Sync + 'static {
    /// The state of one open of the node.
    type File: Send + Sync;

    /// Opens the node for a caller, or fails its `open`.
    fn open(&self, caller: Caller) -> Result<Self::File, Errno>;

    /// Is called when a file is closed without having been used, like [`CuseNode::closed_unused`].
    fn closed_unused(&self, _opener: Caller) {}

    /// The host node's `st_rdev`.
    fn host_device(&self) -> u64;

    /// Serves an ioctl whose argument is at `address` in the program. Returns the descriptor that it created, if any.
    fn ioctl(
        &self,
        file: &Self::File,
        access: &TunnelAccess<'_>,
        request: u32,
        address: u64,
    ) -> Result<Option<Handover>, Failure>;

    /// Serves a `write` of `bytes`. Returns the descriptor that it created, if any.
    fn write(
        &self,
        file: &Self::File,
        access: &TunnelAccess<'_>,
        bytes: &[u8],
    ) -> Result<Option<Handover>, Failure>;

    /// Returns the `POLL*` events that are ready, like [`CuseNode::poll`].
    fn poll(&self, file: &Self::File, waker: Option<Waker>) -> i16;

    /// Logs and counts a failure that happened in the tunnel, outside any call of the endpoint.
    fn report(&self, caller: Caller, operation: &'static str, failure: &Failure);
}

/// A node that takes only frames, and passes the calls in them to a [`TunnelEndpoint`].
pub struct TunnelNode<E> {
    /// Serves the calls.
    pub endpoint: E,
    /// The sandbox's programs, which frames name by their tokens.
    pub programs: Arc<dyn Programs>,
    /// The node whose opens stand in for the descriptors that calls create.
    pub events: EventsNode,
}

/// One open of a [`TunnelNode`].
pub struct TunnelFile<F> {
    file: F,
    answers: Answers,
    event_files: BoundEventFiles,
}

impl<E: TunnelEndpoint> TunnelNode<E> {
    /// Serves a written frame, and returns the result of the `write`: the frame's length, [`IN_SLOT`], or a ticket, the small number
    /// of an answer that the preload must read.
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
        let event_file = self.events.unbound(token, frame.event_file);
        let access = TunnelAccess::new(
            request,
            caller,
            &*self.programs,
            &file.event_files,
            event_file.is_some(),
        );
        let result = self.perform(&file.file, &access).and_then(|handover| {
            let Some((handover, event_file)) = handover.zip(event_file) else {
                return Ok(());
            };
            event_file.bind(handover.descriptor, &*self.programs)?;
            file.event_files.add(token, frame.event_file, &event_file);
            let number = i64::from(frame.event_file).to_le_bytes();
            access.write(&[(handover.address, &number[..handover.width])])
        });
        let errno = result.err().map(|failure| errno_of(&failure));
        match (access.into_answer(errno), errno) {
            (Answer::ToRead(answer), _) => Ok(ticket.fill(answer)),
            (Answer::InSlot, _) => Ok(IN_SLOT),
            (Answer::None, Some(errno)) => Err(errno),
            (Answer::None, None) => Ok(bytes.len()),
        }
    }

    /// Removes and returns the answer that a `read` of this size asks for.
    pub fn take_answer(&self, file: &TunnelFile<E::File>, size: usize) -> Result<Vec<u8>, Errno> {
        file.answers.take(size)
    }

    /// Makes the call that a frame holds.
    fn perform(
        &self,
        file: &E::File,
        access: &TunnelAccess<'_>,
    ) -> Result<Option<Handover>, Failure> {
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
                let mut bytes = vec![0; to_usize(frame.length)];
                access.read(&mut [(frame.argument, &mut bytes)])?;
                self.endpoint.write(file, access, &bytes)
            }
            _ => Err(Errno::EINVAL.into()),
        }
    }
}

impl<E: TunnelEndpoint> CuseNode for TunnelNode<E> {
    type File = TunnelFile<E::File>;

    const REPLIES_LAST: bool = true;
    const IGNORES_READERS: bool = true;

    fn open(&self, caller: Caller) -> Result<Self::File, Errno> {
        Ok(TunnelFile {
            file: self.endpoint.open(caller)?,
            answers: Answers::default(),
            event_files: BoundEventFiles::default(),
        })
    }

    fn closed_unused(&self, opener: Caller) {
        self.endpoint.closed_unused(opener);
    }

    fn write(&self, file: &Self::File, write: Write<'_>, reply: Reply) {
        match self.take_frame(file, write.caller, write.bytes) {
            Ok(count) => reply.written(count),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(&self, file: &Self::File, size: usize, reply: Reply) {
        if size == WAIT_LEN {
            // This read only waits for an event. On EAGAIN the sentry polls the node, and restarts the read after a
            // signal as Linux would.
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

    fn poll(&self, file: &Self::File, waker: Option<Waker>) -> i16 {
        self.endpoint.poll(&file.file, waker)
    }
}
