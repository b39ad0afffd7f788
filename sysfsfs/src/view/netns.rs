//! Finds the sysfs of a thread's network namespace. A sysfs shows the netdevs of the namespace in which it was
//! mounted, so the view, the filtered sysfs, has one mounted for each reader's namespace, and reads netdevs from that.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::network::ReaderNetwork;
use crate::lru::LruCache;
use crate::tree::{DiskTree, Tree};

/// How many mounts are kept. The readers of one view are rarely in more than two namespaces.
const CACHED_NAMESPACES: usize = 8;

/// Where the trees of readers' network namespaces come from.
pub(super) enum NetnsTrees {
    /// From a [`ReaderNetwork`], with a cache of its mounts by their namespace's id.
    Mounted(
        Arc<dyn ReaderNetwork>,
        Mutex<LruCache<Tree, CACHED_NAMESPACES>>,
    ),
    /// There is only this tree, for the readers that `/proc` shows to be in this process's namespace.
    Own(Tree),
}

impl NetnsTrees {
    /// Returns the sysfs of the namespace of the thread `pid`, or `None` if there is none to be had.
    pub fn of(&self, pid: u32) -> Option<Tree> {
        let (network, trees) = match self {
            Self::Mounted(network, trees) => (network, trees),
            Self::Own(tree) => {
                return (namespace(pid)? == namespace("self")?).then(|| tree.clone());
            }
        };
        let id = network.network_id(pid)?;
        let mut trees = trees.lock();
        // The cached tree may be that of a dead namespace with the same id. The id is reused only after that
        // namespace's loopback device is gone, so check for that.
        let kept = trees.take(id).filter(|tree| tree.exists("class/net/lo"));
        let tree = kept.or_else(|| {
            let mounted = network.mount_sysfs(pid).and_then(DiskTree::of_mount);
            let log =
                |error: &_| tracing::debug!(pid, %error, "cannot show a reader's own netdevs");
            mounted.inspect_err(log).ok().map(Tree::from)
        })?;
        trees.put(id, tree.clone());
        Some(tree)
    }
}

/// Returns the inode number of the network namespace of `task`, a name in `/proc`.
fn namespace(task: impl std::fmt::Display) -> Option<u64> {
    Some(
        std::fs::metadata(format!("/proc/{task}/ns/net"))
            .ok()?
            .ino(),
    )
}
