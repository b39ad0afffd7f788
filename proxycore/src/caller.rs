//! The traits through which the validator reaches the memory and the descriptors of the tenant, the
//! sandbox's untrusted code.
//!
//! The caller is the tenant's thread that made a request. The preload is our library inside the
//! tenant's processes, and the descriptor socket is the Unix socket on which it receives
//! descriptors that the kernel made. A delegate is a task that shares the caller's address space
//! and makes calls for it. The sentry is gVisor's kernel.

use std::num::NonZeroU64;
use std::ops::{Deref, Range};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crate::{Errno, Failure};

/// The thread that made a request, as the host's kernel identifies it to the proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    /// The thread id, in the proxy's pid namespace.
    pub tid: u32,
    /// The thread's file-system user id.
    pub uid: u32,
    /// The thread's file-system group id.
    pub gid: u32,
    /// Under gVisor, the [`Program::id`](crate::Program::id) of the application's address space,
    /// once it has been found. The other fields then describe a thread of the sentry.
    pub program: Option<u64>,
    /// The random number that the preload draws once in each program, if the request has it. A
    /// process that sends the same one again has not called `exec`, or has passed it on by choice.
    pub nonce: Option<NonZeroU64>,
    /// Whether the request followed the last one at once, from another CPU than the proxy's. Polling
    /// for the next then pays.
    pub is_in_burst: bool,
}

impl Caller {
    /// Adds the nonce that a request has, which is 0 if the preload could draw none.
    pub fn with_nonce(self, nonce: u64) -> Caller {
        Caller {
            nonce: NonZeroU64::new(nonce),
            ..self
        }
    }
}

/// Access to the caller for the length of one request. Whatever is read through it is untrusted.
pub trait CallerAccess {
    /// The thread that made the request.
    fn caller(&self) -> Caller;

    /// Fills each buffer from the address beside it, in the caller's memory.
    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure>;

    /// Writes each buffer to the address beside it, in the caller's memory.
    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure>;

    /// Duplicates one of the caller's descriptors. Returns `None` if that number is not open.
    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure>;

    /// Whether there is a descriptor socket, on which a descriptor that the call makes can be
    /// delivered.
    fn has_fd_socket(&self) -> bool;

    /// Whether the request came by a way that does not show who made it. [`CallerAccess::caller`] is
    /// then only for the log.
    fn is_anonymous(&self) -> bool {
        false
    }

    /// Starts a watch on pages that a call is about to pin, if they could be given to another
    /// process while pinned. gVisor's sentry can do that. Linux cannot, so the default returns
    /// `None`.
    fn watch(&self, _pages: Range<u64>, _on_loss: OnLoss) -> Result<Option<Watch>, Failure> {
        Ok(None)
    }
}

/// A guard that keeps a watch on pages or on a file going until it is dropped. Watched pages must
/// be unpinned by then.
pub type Watch = Box<dyn Send + Sync>;

/// A callback for when watched pages are being taken from the program. It must unpin them before it
/// returns.
pub type OnLoss = Arc<dyn Fn(Loss) + Send + Sync>;

/// Why watched pages are being taken from a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The program has unmapped, protected or moved the pages, and keeps running.
    Unmapped,
    /// The program has exited, or has called `execve`.
    Ended,
}

/// The identity of one `execve`. A process and its forks have equal images until one of them
/// executes another program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image(pub Vec<u8>);

/// Memory that the tenant can change at any time.
pub type SharedMemory = Box<dyn Deref<Target = [AtomicU32]> + Send + Sync>;

/// Access to any process of a sandbox. Each method acts on a caller that is blocked in a request,
/// so its thread id and its address space cannot pass to another task meanwhile.
pub trait ProcessAccess: Send + Sync {
    /// Fills each buffer from the address beside it, in the caller's memory.
    fn read(&self, caller: Caller, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure>;

    /// Writes each buffer to the address beside it, in the caller's memory.
    fn write(&self, caller: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure>;

    /// Duplicates one of the caller's descriptors. Returns `None` if that number is not open.
    fn descriptor(&self, caller: Caller, number: i32) -> Result<Option<OwnedFd>, Failure>;

    /// Duplicates the caller's descriptor socket. Fails unless `number` is one end of a socket pair
    /// that the caller made.
    fn fd_socket(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure>;

    /// Sends `descriptor` over a descriptor socket, without blocking.
    fn post(&self, fd_socket: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<(), Failure>;

    /// Makes `size` bytes of zeroed memory, and sends its file over a descriptor socket. By default
    /// that is not supported.
    fn share(&self, _fd_socket: BorrowedFd<'_>, _size: usize) -> Result<SharedMemory, Failure> {
        Err(Errno::EOPNOTSUPP.into())
    }

    /// The identity of the program that the caller is running.
    fn image(&self, caller: Caller) -> Result<Image, Failure>;

    /// Turns the caller's child `pid` into a delegate. Returns the delegate's pid, or 0 if none was
    /// needed. Both pids are in the caller's namespace, and a `pid` of 0 says that the caller could
    /// not make a child.
    fn adopt(&self, caller: Caller, pid: u64) -> Result<u64, Failure>;

    /// Tells a recent caller on its standard error that it has no preload, and so nothing to print why its calls fail.
    /// By default it is not told.
    fn tell_no_preload(&self, _caller: Caller) {}
}
