//! The traits through which the proxy reaches the programs in a gVisor sandbox.
//!
//! There, every request reaches the host from the sentry, gVisor's kernel, and not from the
//! application's thread. So each application address space (a "program") first attaches under a
//! secret token, and then names itself by that token in each request.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use crate::{Caller, Failure, OnLoss, Watch};

/// The secret by which a process in a gVisor sandbox names its address space.
pub type Token = [u64; 2];

/// The programs of one gVisor sandbox.
pub trait Programs: Send + Sync {
    /// Attaches a program: finds the address space that has mapped, at `address`, the page of the
    /// proxy's marker file that belongs to `token`. That file exists only so that such a mapping
    /// shows which host process runs the program.
    fn attach(&self, caller: Caller, token: Token, address: u64) -> Result<(), Failure>;

    /// Returns the attached program with this token, for one request. The loss of any of its
    /// watched pages is not handled until the result is dropped.
    fn enter(&self, token: Token) -> Option<Box<dyn Program>>;

    /// Arranges for `on_ready` to be called, on another thread, whenever one of the host's event
    /// files becomes readable.
    fn watch_file(&self, file: BorrowedFd<'_>, on_ready: OnReady) -> Result<Watch, Failure>;

    /// Whether programs can be attached at all, which depends on gVisor's platform.
    fn can_attach(&self) -> bool;
}

/// A callback for when a file may have become readable.
pub type OnReady = Arc<dyn Fn() + Send + Sync>;

/// One address space of a gVisor sandbox, from when it attaches to its exit or `exec`.
pub trait Program {
    /// The proxy's number for this program, which goes in [`Caller::program`].
    fn id(&self) -> u64;

    /// Starts a watch on pages that are about to be pinned: `on_loss` is called before gVisor can
    /// give them to another process. Fails with [`Need::Memory`](crate::Need::Memory) if the
    /// program must touch them first; `is_touched` says that it claims to have done so.
    fn watch(&self, pages: Range<u64>, is_touched: bool, on_loss: OnLoss)
    -> Result<Watch, Failure>;

    /// Removes and returns up to `most` of the address ranges whose watch has ended.
    fn take_unpinned(&self, most: usize) -> Vec<Range<u64>>;

    /// The program's address of some memory that the proxy can write, and that memory. It lasts as
    /// long as the program does.
    fn shared_memory(&self) -> (u64, &[AtomicU32]);
}
