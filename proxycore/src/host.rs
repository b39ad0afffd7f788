//! The traits through which checked calls reach the host's kernel.

use std::sync::Arc;

use crate::doorbells::{RingerStart, RunningRinger};
use crate::schema::Driver;
use crate::{Call, Caller, Errno, Failure, MmapArgs, Tally};

/// The host's uverbs node for one device that the sandbox was granted.
pub trait UverbsHost: Send + Sync {
    /// Opens the node on behalf of `caller`.
    fn open(&self, caller: Caller) -> Result<Box<dyn HostFile>, Failure>;
}

/// One open uverbs file of the host. Dropping it closes it.
pub trait HostFile: Send + Sync {
    /// Makes a checked call, from a task that stands in for the caller if [`Call::needs_caller`].
    /// The outputs are stored in `call`, even on failure.
    fn call(&self, caller: Caller, call: &mut Call) -> Result<(), Failure>;

    /// Maps the file into the caller's address space, and returns the address.
    fn map(&self, caller: Caller, mapping: MmapArgs) -> Result<u64, Failure>;

    /// Starts a ringer: a task in the caller's address space that can send this file the fixed
    /// requests of [`crate::doorbells`], and nothing else. By default that is not supported.
    fn ringer(
        &self,
        _: Caller,
        _: &'static Driver,
        _: RingerStart,
    ) -> Result<RunningRinger, Failure> {
        Err(Errno::EOPNOTSUPP.into())
    }

    /// Where the file's charges are to be recorded, if anywhere.
    fn tally(&self) -> Option<Arc<dyn Tally>> {
        None
    }

    /// Closes the file, and drops `charges` once the kernel has freed the file's objects. That does
    /// not happen while any mapping of the file remains.
    fn close(self: Box<Self>, charges: Charges) {
        drop(self);
        drop(charges);
    }
}

/// Everything that one file counts against the sandbox's limits. Dropping it frees those amounts.
pub type Charges = Box<dyn Send>;

/// A check that depends on the state of the host, which the schema, a fixed allow-list of calls,
/// cannot know.
pub trait CallFilter: Send + Sync {
    /// Whether the filter leaves this call alone, whoever makes it.
    fn ignores(&self, call: &Call) -> bool;

    /// Runs before a call that has passed the schema, and may refuse it or edit its inputs. The
    /// filter can use `file` for queries of its own.
    fn before(&self, caller: Caller, call: &mut Call, file: &dyn HostFile) -> Result<(), Failure>;

    /// Runs after a call that succeeded. It may edit the outputs, or fail the call, in which case
    /// no output is copied back to the caller.
    fn after(&self, caller: Caller, call: &mut Call) -> Result<(), Failure>;
}
