//! Finds the sysfs of a thread's network namespace. A sysfs shows the netdevs of the namespace in which it was
//! mounted, so the view, the filtered sysfs, mounts one for each reader's namespace, and reads netdevs from that.

use std::os::fd::{AsFd, OwnedFd};

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Result;

use crate::lru::LruCache;
use crate::tree::{DiskTree, Tree};

/// How many mounts are kept. The readers of one view are rarely in more than two namespaces.
const CACHED_NAMESPACES: usize = 8;

/// A cache of sysfs mounts, one for each network namespace.
pub(super) struct NetnsTrees {
    /// The `/proc` directory, in which readers' namespaces are looked up.
    proc: OwnedFd,
    /// The inode number of this process's namespace, and its tree. That serves readers in the same namespace
    /// if we lack the privilege to mount.
    own: (u64, Tree),
    /// The mounts, by their namespace's inode number.
    trees: Mutex<LruCache<Tree, CACHED_NAMESPACES>>,
}

impl NetnsTrees {
    /// Makes an empty cache. `own_tree` is the sysfs of the calling thread's namespace.
    pub fn new(own_tree: Tree) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let proc = fs::open("/proc", flags, Mode::empty())?;
        let own_inode = fs::statat(&proc, "thread-self/ns/net", AtFlags::empty())?.st_ino;
        Ok(Self {
            proc,
            own: (own_inode, own_tree),
            trees: Mutex::default(),
        })
    }

    /// Returns the sysfs of the namespace of the thread `pid`, or `None` if that cannot be opened or mounted.
    pub fn of(&self, pid: u32) -> Option<Tree> {
        let path = format!("{pid}/ns/net");
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let namespace = fs::openat(&self.proc, path, flags, Mode::empty()).ok()?;
        let inode = fs::fstat(&namespace).ok()?.st_ino;
        let mut trees = self.trees.lock();
        // The cached tree may be that of a dead namespace with the same inode number. The number is reused
        // only after that namespace's loopback device is gone, so check for that.
        let kept = trees.take(inode).filter(|tree| tree.exists("class/net/lo"));
        let tree = kept.or_else(|| match DiskTree::of_network(namespace.as_fd()) {
            Ok(disk) => Some(disk.into()),
            Err(_) if inode == self.own.0 => Some(self.own.1.clone()),
            Err(error) => {
                tracing::debug!(pid, %error, "cannot show a reader's own netdevs");
                None
            }
        })?;
        trees.put(inode, tree.clone());
        Some(tree)
    }
}
