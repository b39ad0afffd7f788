//! The trait through which the view, the filtered sysfs, learns each reading thread's network. The worker implements it.

use std::io;
use std::os::fd::OwnedFd;

use crate::Device;

/// Tells which GIDs and netdevs belong to the network of a thread that reads the view. Each `pid` is a thread's
/// id, or 0 if that is unknown.
pub trait ReaderNetwork: Send + Sync {
    /// Whether the thread may see a filled GID slot. If not, the slot reads as empty in `gids`,
    /// `gid_attrs/types` and `gid_attrs/ndevs`. It is not called for empty slots.
    fn sees_gid(&self, pid: u32, device: &Device, port: u32, index: u32) -> bool;

    /// Identifies the thread's network namespace. An id may be reused once its namespace is gone. This is called
    /// once in each request that involves a netdev, so it should be cheap.
    fn network_id(&self, pid: u32) -> Option<u64>;

    /// Returns a detached, read-only sysfs of the thread's network namespace, as [`common::mount::sysfs`] makes.
    /// The view keeps those of the last few namespaces.
    fn mount_sysfs(&self, pid: u32) -> io::Result<OwnedFd>;
}
