//! What this crate needs from the outside: the tenant, the kernel, and somewhere to report.

use crate::doorbells::{RingerStart, RunningRinger};
use crate::schema::Driver;
use crate::{Call, Caller, Errno, Failure, MmapArgs};

/// One granted device.
pub trait HostDevice: Send + Sync {
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure>;
}

/// One open uverbs file of the host. Dropping it closes it.
pub trait HostFile: Send + Sync {
    /// Runs a checked call where [`Call::place`] says, and stores its outputs in it, even on failure.
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure>;

    /// Maps the file into the caller, and returns the address.
    fn map(&self, caller: Caller, mapping: MmapArgs) -> Result<u64, Failure>;

    /// Starts a task in the caller's address space that can send this file the [`crate::doorbells`] alone.
    fn ringer(
        &self,
        _: Caller,
        _: &'static Driver,
        _: RingerStart,
    ) -> Result<RunningRinger, Failure> {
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

/// A check that depends on the state of the host, which the schema cannot know.
pub trait CallFilter: Send + Sync {
    /// May refuse a call that passed the schema. `file` is there for queries of the screen's own.
    fn before(&self, caller: Caller, call: &Call, file: &dyn HostFile) -> Result<(), Failure>;

    /// May edit the outputs of a call that succeeded, or fail it, in which case none is copied back.
    fn after(&self, caller: Caller, call: &mut Call) -> Result<(), Failure>;
}
