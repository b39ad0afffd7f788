//! The table of inodes that the kernel holds. FUSE requests name files by inode number and the view, the filtered
//! sysfs, by path, so this maps the one to the other.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::INodeNo;
use rustix::io::{Errno, Result};

/// The table's limit: several times a large host's whole sysfs. Only a reader that keeps creating netdevs
/// reaches it, and the kernel's reclaim then makes room again.
const MAX_INODES: usize = 400_000;

/// The last component of a path, with a link to the rest. Children share their parent's part, to save memory.
struct PathComponent {
    parent: Option<Arc<PathComponent>>,
    name: Box<OsStr>,
}

struct Inode {
    name: Arc<PathComponent>,
    /// FUSE's lookup count: the references that the kernel has not yet forgotten.
    lookups: u64,
}

/// The inodes that the kernel has looked up and not forgotten. The root is implicit.
#[derive(Default)]
pub(super) struct Inodes(HashMap<INodeNo, Inode>);

impl Inodes {
    /// Returns an inode's path relative to the root, or ESTALE if the inode is unknown.
    pub fn path(&self, number: INodeNo) -> Result<PathBuf> {
        let names = std::iter::successors(self.name(number)?, |name| name.parent.as_ref());
        let names: Vec<_> = names.map(|name| &*name.name).collect();
        Ok(names.into_iter().rev().collect())
    }

    /// Counts one lookup of the inode `number`, which is `name` in `parent`. Fails with ENFILE if the inode is
    /// new and the table is full.
    pub fn remember(&mut self, number: INodeNo, parent: INodeNo, name: &OsStr) -> Result<()> {
        if let Some(inode) = self.0.get_mut(&number) {
            inode.lookups += 1;
        } else if self.0.len() < MAX_INODES {
            let name = Arc::new(PathComponent {
                parent: self.name(parent)?.cloned(),
                name: name.into(),
            });
            self.0.insert(number, Inode { name, lookups: 1 });
        } else {
            return Err(Errno::NFILE);
        }
        Ok(())
    }

    /// Subtracts `lookups` from an inode's count, and removes the inode at zero.
    pub fn forget(&mut self, number: INodeNo, lookups: u64) {
        if let Some(inode) = self.0.get_mut(&number) {
            inode.lookups = inode.lookups.saturating_sub(lookups);
            if inode.lookups == 0 {
                self.0.remove(&number);
            }
        }
    }

    /// Returns an inode's last path component, `None` for the root, or ESTALE if the inode is unknown.
    fn name(&self, number: INodeNo) -> Result<Option<&Arc<PathComponent>>> {
        if number == INodeNo::ROOT {
            return Ok(None);
        }
        Ok(Some(&self.0.get(&number).ok_or(Errno::STALE)?.name))
    }
}
