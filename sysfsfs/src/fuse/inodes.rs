//! The inodes that the kernel holds, and their paths.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::INodeNo;
use rustix::io::{Errno, Result};

/// Several times a large host's whole sysfs. Only a reader that makes netdevs without end
/// gets here, and the kernel's reclaim makes room again.
const MAX_INODES: usize = 400_000;

/// Children share their parent's part of the path.
struct Name {
    parent: Option<Arc<Name>>,
    name: Box<OsStr>,
}

struct Inode {
    name: Arc<Name>,
    lookups: u64,
}

#[derive(Default)]
pub(super) struct Inodes(HashMap<INodeNo, Inode>);

impl Inodes {
    pub fn path(&self, number: INodeNo) -> Result<PathBuf> {
        let names = std::iter::successors(self.name(number)?, |name| name.parent.as_ref());
        let names: Vec<_> = names.map(|name| &*name.name).collect();
        Ok(names.into_iter().rev().collect())
    }

    pub fn remember(&mut self, number: INodeNo, parent: INodeNo, name: &OsStr) -> Result<()> {
        if let Some(inode) = self.0.get_mut(&number) {
            inode.lookups += 1;
        } else if self.0.len() < MAX_INODES {
            let name = Arc::new(Name {
                parent: self.name(parent)?.cloned(),
                name: name.into(),
            });
            self.0.insert(number, Inode { name, lookups: 1 });
        } else {
            return Err(Errno::NFILE);
        }
        Ok(())
    }

    pub fn forget(&mut self, number: INodeNo, lookups: u64) {
        if let Some(inode) = self.0.get_mut(&number) {
            inode.lookups = inode.lookups.saturating_sub(lookups);
            if inode.lookups == 0 {
                self.0.remove(&number);
            }
        }
    }

    /// The root has none.
    fn name(&self, number: INodeNo) -> Result<Option<&Arc<Name>>> {
        if number == INodeNo::ROOT {
            return Ok(None);
        }
        self.0
            .get(&number)
            .map(|inode| Some(&inode.name))
            .ok_or(Errno::STALE)
    }
}
