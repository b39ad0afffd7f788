//! The interface between the CUSE server and the code that implements a character device.

use std::sync::Arc;

use proxycore::{Caller, Errno};

use crate::mailbox::Mailbox;
use crate::reply::{Reply, Waker};

/// The events that Linux reports for a device that has no `poll` operation.
pub(crate) const ALWAYS_READY: i16 =
    libc::POLLIN | libc::POLLOUT | libc::POLLRDNORM | libc::POLLWRNORM;

/// The file operations of a character device. They may block, since another thread takes the next request. An
/// operation that is given a [`Reply`] may also keep it and answer later.
pub trait CuseNode: Send + Sync + 'static {
    /// The state of one open of the node. It is dropped at the last close, before that `close` returns.
    type File: Send + Sync;

    /// Whether every operation uses its [`Reply`] on its own thread, and returns right after. The server can then start
    /// to busy-poll for the next request before the reply is sent.
    const REPLIES_LAST: bool = false;

    /// Whether a read-only open skips [`CuseNode::open`], and gives a file on which every call fails. gVisor opens each
    /// node that way for itself and never closes it, which would use up the sandbox's limit on `open_files`.
    const IGNORES_READERS: bool = false;

    /// Opens the node for a caller, or fails its `open`.
    fn open(&self, caller: Caller) -> Result<Self::File, Errno>;

    /// Is called when a file that was opened for reading and writing is closed without any request but `poll`.
    fn closed_unused(&self, _opener: Caller) {}

    /// Serves an `ioctl`.
    fn ioctl(&self, _file: &Self::File, _request: Ioctl<'_>, reply: Reply) {
        reply.ioctl(Err(Errno::ENOTTY));
    }

    /// Returns the file's mailbox, if it has one.
    fn mailbox(&self, _file: &Self::File) -> Option<Arc<Mailbox>> {
        None
    }

    /// Serves a message from the file's mailbox, and puts the answer there.
    fn posted(&self, _file: &Self::File, _message: &[u8], _mailbox: &Mailbox) {}

    /// Serves a `write`.
    fn write(&self, file: &Self::File, request: Write<'_>, reply: Reply);

    /// Serves a `read` of at most this many bytes.
    fn read(&self, _file: &Self::File, _most: usize, reply: Reply) {
        reply.error(Errno::EINVAL);
    }

    /// Returns the `POLL*` events that are ready. If a waker is given, the caller is about to sleep, and the node
    /// must use the waker when that changes.
    fn poll(&self, _file: &Self::File, _waker: Option<Waker>) -> i16 {
        ALWAYS_READY
    }

    /// Is called when the caller of the request `unique` has a signal, which can be before the request arrives or
    /// after its reply. Returning false makes the kernel send the interrupt again, as long as the request is
    /// unanswered.
    fn interrupt(&self, _unique: u64) -> bool {
        true
    }
}

/// The arguments of an `ioctl` on a node.
pub struct Ioctl<'a> {
    /// The thread that made the call.
    pub caller: Caller,
    /// The request code.
    pub request: u32,
    /// The argument: an address in the caller.
    pub address: u64,
    /// A copy of the memory at `address`, as long as the request code says.
    pub input: &'a [u8],
}

/// The arguments of a `write` on a node.
pub struct Write<'a> {
    /// The thread that made the call.
    pub caller: Caller,
    /// Whether the file has `O_NONBLOCK`.
    pub is_nonblocking: bool,
    /// A copy of what was written.
    pub bytes: &'a [u8],
}
