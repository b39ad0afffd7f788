//! What this crate needs from the outside: the tenant, the kernel, and somewhere to report.

use std::os::fd::{BorrowedFd, OwnedFd};

use crate::doorbells::{Ringer, Start};
use crate::schema::Driver;
use crate::{Call, Errno, Failure, Refusal, Traced};

/// The thread that made a request, as the kernel names it to the worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caller {
    pub tid: u32,
    pub uid: u32,
    pub gid: u32,
}

/// The caller's side of one request. Nothing read through it is believed.
pub trait Tenant {
    fn caller(&self) -> Caller;

    /// Fills each buffer from the address beside it.
    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure>;

    fn write(&self, parts: &[(u64, &[u8])]) -> Result<(), Failure>;

    /// A copy of the caller's descriptor, or `None` if it has no such one.
    fn descriptor(&self, number: i32) -> Result<Option<OwnedFd>, Failure>;

    /// Whether a descriptor that the call makes can be delivered.
    fn has_mailbox(&self) -> bool;

    /// False under runsc, whose applications have no address space on the host.
    fn can_delegate(&self) -> bool {
        true
    }
}

/// Tells one run of a program, and its forks, from whatever any of them executes later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image(pub Vec<u8>);

/// The worker's reach into the processes of a sandbox. A caller waits for its reply, so its thread id and
/// its address space stay its own meanwhile.
pub trait Sandbox: Send + Sync {
    fn read(&self, caller: Caller, parts: &mut [(u64, &mut [u8])]) -> Result<(), Failure>;

    fn write(&self, caller: Caller, parts: &[(u64, &[u8])]) -> Result<(), Failure>;

    /// A copy of the caller's descriptor, or `None` if it has no such one.
    fn descriptor(&self, caller: Caller, number: i32) -> Result<Option<OwnedFd>, Failure>;

    /// A copy of the caller's descriptor, if that is one end of a socket pair that it made.
    fn mailbox(&self, caller: Caller, number: i32) -> Result<OwnedFd, Failure>;

    /// Sends a descriptor, without waiting.
    fn post(&self, mailbox: BorrowedFd<'_>, descriptor: BorrowedFd<'_>) -> Result<(), Failure>;

    fn image(&self, caller: Caller) -> Result<Image, Failure>;

    /// Makes a delegate from the caller's child. Both pids are as the caller sees them; 0 if none was needed.
    fn adopt(&self, caller: Caller, pid: u64) -> Result<u64, Failure>;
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
    fn ringer(&self, _: Caller, _: &Driver, _: Start) -> Result<Ringer, Failure> {
        Err(Errno::EOPNOTSUPP.into())
    }
}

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
pub trait Screen: Send + Sync {
    /// May refuse a call that passed the schema. `file` is there for queries of the screen's own.
    fn before(&self, caller: Caller, call: &Call, file: &dyn HostFile) -> Result<(), Failure>;

    /// May edit the outputs of a call that succeeded, or fail it, in which case none is copied back.
    fn after(&self, caller: Caller, call: &mut Call) -> Result<(), Failure>;
}

pub trait Journal: Send + Sync {
    /// `operation` is a name from the schema, never the tenant's text.
    fn refused(&self, caller: Caller, device: &str, operation: &'static str, refusal: &Refusal);

    /// Whether [`Journal::trace`] is worth calling.
    fn traces(&self) -> bool;

    fn trace(&self, line: &Traced<'_>);
}
