use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::Failure;

/// The thread that made a request, as the kernel names it to the worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    pub tid: u32,
    pub uid: u32,
    pub gid: u32,
    /// Under gVisor that thread is the sentry's, and this is the worker's number for the application's
    /// address space, once it has been found.
    pub program: Option<u64>,
}

/// The caller's side of one request. Nothing read through it is believed.
pub trait CallerAccess {
    fn caller(&self) -> Caller;

    /// Fills each buffer from the address beside it.
    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure>;

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure>;

    /// A copy of the caller's descriptor, or `None` if it has no such one.
    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure>;

    /// Whether a descriptor that the call makes can be delivered.
    fn has_fd_socket(&self) -> bool;

    /// Watches pages that a call is about to pin, if they could be given to another process while pinned.
    /// Linux keeps a pinned page out of use by itself, and gVisor's sentry does not.
    fn watch(&self, _pages: Range<u64>, _on_loss: OnLoss) -> Result<Option<Watch>, Failure> {
        Ok(None)
    }
}

/// Dropping it ends the watch. The pages must be unpinned by then.
pub type Watch = Box<dyn Send + Sync>;

/// Called when watched pages are being taken from the program. It must unpin them before it returns.
pub type OnLoss = Arc<dyn Fn(Loss) + Send + Sync>;

/// Why watched pages are being taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// The program goes on without them.
    Unmapped,
    /// The program has exited, or executed another.
    Ended,
}

/// Tells one run of a program, and its forks, from whatever any of them executes later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image(pub Vec<u8>);

/// The worker's reach into the processes of a sandbox. A caller waits for its reply, so its thread id and
/// its address space stay its own meanwhile.
pub trait ProcessAccess: Send + Sync {
    fn read(&self, caller: Caller, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure>;

    fn write(&self, caller: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure>;

    /// A copy of the caller's descriptor, or `None` if it has no such one.
    fn descriptor(&self, caller: Caller, number: i32) -> Result<Option<OwnedFd>, Failure>;

    /// A copy of the caller's descriptor, if that is one end of a socket pair that it made.
    fn fd_socket(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure>;

    /// Sends a descriptor, without waiting.
    fn post(&self, fd_socket: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<(), Failure>;

    fn image(&self, caller: Caller) -> Result<Image, Failure>;

    /// Makes a delegate from the caller's child. Both pids are as the caller sees them; 0 if none was needed.
    /// A `pid` of 0 says that the caller could make no child.
    fn adopt(&self, caller: Caller, pid: u64) -> Result<u64, Failure>;

    /// Writes a line to the standard error of an earlier caller that has no preload to do so.
    fn tell(&self, _caller: Caller, _line: &str) {}
}
