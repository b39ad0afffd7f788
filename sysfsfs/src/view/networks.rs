//! sysfs shows netdevs by the network namespace of its mount, so the view reads them from a
//! sysfs of the reader's namespace.

use std::os::fd::{AsFd, OwnedFd};

use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Result;

use crate::recent::Recent;
use crate::tree::{Disk, Tree};

/// The readers of one grant are rarely in more than two namespaces.
const KEPT_NAMESPACES: usize = 8;

pub(super) struct Networks {
    proc: OwnedFd,
    /// Our own namespace and tree, for when we may not mount another.
    own: (u64, Tree),
    /// By the namespace's inode number.
    trees: Mutex<Recent<Tree, KEPT_NAMESPACES>>,
}

impl Networks {
    pub fn new(own_tree: Tree) -> Result<Self> {
        let proc = fs::open(
            "/proc",
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let own_number = fs::statat(&proc, "thread-self/ns/net", AtFlags::empty())?.st_ino;
        Ok(Self {
            proc,
            own: (own_number, own_tree),
            trees: Mutex::default(),
        })
    }

    /// The sysfs of a thread's namespace, if that can be found out.
    pub fn of(&self, pid: u32) -> Option<Tree> {
        let path = format!("{pid}/ns/net");
        let namespace = fs::openat(
            &self.proc,
            path,
            OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .ok()?;
        let number = fs::fstat(&namespace).ok()?.st_ino;
        let mut trees = self.trees.lock();
        // A dead namespace's number is reused, but only after its loopback device is gone.
        let kept = trees
            .take(number)
            .filter(|tree| tree.exists("class/net/lo"));
        let tree = kept.or_else(|| match Disk::of_network(namespace.as_fd()) {
            Ok(disk) => Some(disk.into()),
            Err(_) if number == self.own.0 => Some(self.own.1.clone()),
            Err(error) => {
                tracing::debug!(pid, %error, "cannot show a reader's own netdevs");
                None
            }
        })?;
        trees.put(number, tree.clone());
        Some(tree)
    }
}
