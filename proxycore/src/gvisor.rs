use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use crate::{Caller, Failure, OnLoss, Watch};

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
