//! What this crate needs from the outside: the tenant, the kernel, and somewhere to report.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::doorbells::{Ringer, Start};
use crate::schema::Driver;
use crate::{Call, Errno, Failure, Refusal, Traced};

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

/// The secret by which a process in a gVisor sandbox names its address space.
pub type Token = [u64; 2];

/// The worker's reach into a gVisor sandbox, whose requests all come from the sentry.
pub trait Programs: Send + Sync {
    /// Finds the address space that has the token's page of the marker file mapped at `address`.
    fn attach(&self, caller: Caller, token: Token, address: u64) -> Result<(), Failure>;

    /// The attached program with this token. Its lost pages are not dealt with until the result is dropped.
    fn enter(&self, token: Token) -> Option<Box<dyn Program>>;

    /// Has `on_ready` called, on another thread, whenever an event file of the host's becomes readable.
    fn watch_file(&self, file: BorrowedFd<'_>, on_ready: OnReady) -> Result<Watch, Failure>;

    /// False on a platform whose programs cannot be attached.
    fn can_attach(&self) -> bool;
}

/// Called when a file may have become readable.
pub type OnReady = Arc<dyn Fn() + Send + Sync>;

/// One address space of a gVisor sandbox, from its first delegated call to its exit or `exec`.
pub trait Program {
    /// For [`Caller::program`].
    fn id(&self) -> u64;

    /// Watches pages that are about to be pinned. It fails with [`Need::Memory`](crate::Need::Memory) if
    /// the program must touch them first.
    fn watch(&self, pages: Range<u64>, is_touched: bool, on_loss: OnLoss)
    -> Result<Watch, Failure>;

    /// Takes up to `most` of the ranges whose watch has ended.
    fn take_unpinned(&self, most: usize) -> Vec<Range<u64>>;
}

/// One granted device.
pub trait Host: Send + Sync {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure>;
}

/// One open uverbs file of the host. Dropping it closes it.
pub trait HostFile: Send + Sync {
    /// Runs a checked call where [`Call::place`] says, and stores its outputs in it, even on failure.
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure>;

    /// Maps the file into the caller, and returns the address.
    fn map(&self, caller: Caller, mapping: Mapping) -> Result<u64, Failure>;

    /// Starts a task in the caller's address space that can send this file the [`crate::doorbells`] alone.
    fn ringer(&self, _: Caller, _: &'static Driver, _: Start) -> Result<Ringer, Failure> {
        Err(Errno::EOPNOTSUPP.into())
    }

    /// Closes the file, and drops `charges` once the kernel has freed its objects. A mapping of the file puts
    /// that off for as long as it lasts.
    fn close(self: Box<Self>, charges: Charges) {
        drop(self);
        drop(charges);
    }
}

/// What a file has been charged. Dropping it gives that back.
pub type Charges = Box<dyn Send>;

/// The arguments of `mmap`, less the descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub address: u64,
    pub length: u64,
    pub protection: i32,
    pub flags: i32,
    pub offset: u64,
}

/// A check that depends on the state of the host, which the schema cannot know.
pub trait CallFilter: Send + Sync {
    /// May refuse a call that passed the schema. `file` is there for queries of the screen's own.
    fn before(&self, caller: Caller, call: &Call, file: &dyn HostFile) -> Result<(), Failure>;

    /// May edit the outputs of a call that succeeded, or fail it, in which case none is copied back.
    fn after(&self, caller: Caller, call: &mut Call) -> Result<(), Failure>;
}

pub trait Reporter: Send + Sync {
    /// `operation` is a name from the schema, never the tenant's text.
    fn refused(&self, caller: Caller, device: &str, operation: &'static str, refusal: &Refusal);

    /// Reports that a running program has lost a region or a context, because its memory went.
    fn revoked(&self, _device: &str, _what: &str) {}

    /// Whether [`Reporter::trace`] is worth calling.
    fn traces(&self) -> bool;

    fn trace(&self, line: &Traced<'_>);
}
