//! What a node sends to the kernel: replies to CUSE requests, and wake-ups for `poll`.

use std::sync::Arc;

use abi::cast::low_u32;
use abi::need;
use proxycore::{Errno, Failure, Need};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::channel::CuseChannel;
use crate::reader::RequestReader;
use crate::wire::{self, IoctlOut, OpenOut, PollOut, WriteOut};

/// The means to answer one request, once. The request's caller waits for the answer and cannot be killed meanwhile,
/// so dropping an unused reply answers `EIO`.
#[derive(Debug)]
pub struct Reply {
    /// The channel to answer on, or `None` once the answer has been sent.
    channel: Option<Arc<CuseChannel>>,
    unique: u64,
    /// If set, the reader and this request's turn, for [`RequestReader::claim`]. Just before the answer is sent, this
    /// thread then volunteers to poll for the next request, which can follow at once.
    reader: Option<(Arc<RequestReader>, u64)>,
}

impl Reply {
    pub(crate) fn new(
        channel: &Arc<CuseChannel>,
        unique: u64,
        reader: Option<(Arc<RequestReader>, u64)>,
    ) -> Reply {
        Reply {
            reader,
            channel: Some(Arc::clone(channel)),
            unique,
        }
    }

    /// The kernel's id for the request, by which an interrupt names it.
    pub(crate) fn unique(&self) -> u64 {
        self.unique
    }

    /// Fails the request.
    pub(crate) fn error(mut self, errno: Errno) {
        // A reply cannot carry the kernel's internal errors, from 512 up. After ENOSYS, FUSE would never send this
        // kind of request again.
        let carried = if errno == Errno::ENOSYS || !(1..512).contains(&errno.0) {
            Errno::EOPNOTSUPP
        } else {
            errno
        };
        self.send(-carried.0, [&[], &[]]);
    }

    /// Answers an `open` with the handle of the new file.
    pub(crate) fn opened(self, fh: u64) {
        let out = OpenOut {
            fh,
            ..OpenOut::default()
        };
        self.bytes(out.as_bytes());
    }

    /// Answers a `write` with the number of bytes taken.
    pub(crate) fn written(self, count: usize) {
        let size = low_u32(count as u64);
        self.bytes(WriteOut { size, padding: 0 }.as_bytes());
    }

    /// Answers a `poll` with the `POLL*` events that are ready.
    pub(crate) fn polled(self, events: i16) {
        let out = PollOut {
            revents: events.cast_unsigned().into(),
            padding: 0,
        };
        self.bytes(out.as_bytes());
    }

    /// Answers an ioctl with an error, or with the bytes that overwrite the start of its argument.
    pub(crate) fn ioctl(mut self, result: Result<&[u8], Errno>) {
        let (result, output) = match result {
            Ok(output) => (0, output),
            // FUSE would turn ENOSYS into ENOTTY, after which libibverbs stops using ioctls.
            Err(Errno::ENOSYS) => (-libc::EOPNOTSUPP, &[][..]),
            Err(errno) => (-errno.0, &[][..]),
        };
        let out = IoctlOut {
            result,
            ..IoctlOut::default()
        };
        self.send(0, [out.as_bytes(), output]);
    }

    /// Answers with success and this body, such as the data of a `read`.
    pub(crate) fn bytes(mut self, bytes: &[u8]) {
        self.send(0, [bytes, &[]]);
    }

    fn send(&mut self, error: i32, parts: [&[u8]; 2]) {
        if let Some(channel) = self.channel.take() {
            self.reader
                .iter()
                .for_each(|(reader, turn)| reader.claim(*turn));
            // Sending fails only when the request is gone: it was aborted, or the caller's buffer was bad.
            let _ = channel.send(self.unique, error, parts);
        }
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.send(-libc::EIO, [&[], &[]]);
    }
}

/// Wakes the threads that sleep in `poll` on one open file.
#[derive(Clone, Debug)]
pub struct Waker {
    channel: Arc<CuseChannel>,
    /// The kernel's handle for the file, from its poll request.
    handle: u64,
}

impl Waker {
    pub(crate) fn new(channel: &Arc<CuseChannel>, handle: u64) -> Waker {
        Waker {
            channel: Arc::clone(channel),
            handle,
        }
    }

    /// Makes the kernel poll the file again.
    pub(crate) fn wake(&self) {
        // Sending fails only when the device is gone.
        let _ = self
            .channel
            .send(0, wire::NOTIFY_POLL, [self.handle.as_bytes(), &[]]);
    }
}

/// Answers an ioctl whose argument is a message of the preload, our library in the sandbox. `answer` returns the
/// message to send back.
pub fn exchange<M: FromBytes + IntoBytes + Immutable>(
    input: &[u8],
    reply: Reply,
    answer: impl FnOnce(M) -> Result<M, Failure>,
) {
    match M::read_from_bytes(input)
        .map_err(|_| Errno::EINVAL.into())
        .and_then(answer)
    {
        Ok(message) => reply.ioctl(Ok(message.as_bytes())),
        Err(failure) => reply.ioctl(Err(errno_of(&failure))),
    }
}

/// Returns the error that the caller sees for a failure. A need, something that the preload must supply before it
/// repeats the call, becomes its number in `abi::need`.
pub fn errno_of(failure: &Failure) -> Errno {
    match failure {
        Failure::Kernel(errno) => *errno,
        Failure::Explained(refusal) | Failure::Refused(refusal) | Failure::Lost(refusal) => {
            refusal.errno
        }
        Failure::Needs(Need::Caller) => Errno(need::IOCTL),
        Failure::Needs(Need::Delegate) => Errno(need::DELEGATE),
        Failure::Needs(Need::FdSocket) => Errno(need::FD_SOCKET),
        Failure::Needs(Need::Attachment) => Errno(need::ATTACHMENT),
        Failure::Needs(Need::Memory) => Errno(need::MEMORY),
        Failure::Needs(Need::Later) => Errno(need::LATER),
    }
}
