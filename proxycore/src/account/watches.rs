//! Which object each watch on pinned pages belongs to. Only gVisor's programs have watches.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::ObjectKey;
use crate::kernel_file::KernelFile;
use crate::{Failure, Watch};

/// The object that pins watched pages. It stays unset if the object's handle was never found.
pub(crate) type WatchOwner = Arc<OnceLock<ObjectKey>>;

type StartWatch<'a> = &'a dyn Fn(Range<u64>, &WatchOwner) -> Result<Option<Watch>, Failure>;

#[derive(Clone, Copy)]
pub(crate) struct CallEnv<'a> {
    pub kernel: KernelFile<'a>,
    pub start_watch: StartWatch<'a>,
}

/// The watch on one buffer.
pub(super) struct BufferWatch {
    owner: WatchOwner,
    _watch: Watch,
}

impl CallEnv<'_> {
    /// Starts the watches for a call, in the order of its buffers.
    pub(super) fn watch(&self, buffers: &[Range<u64>]) -> Result<Vec<BufferWatch>, Failure> {
        let mut started = Vec::new();
        for pages in buffers {
            let owner = WatchOwner::default();
            started.extend(
                (self.start_watch)(pages.clone(), &owner)?
                    .map(|_watch| BufferWatch { owner, _watch }),
            );
        }
        Ok(started)
    }
}

#[derive(Default)]
pub(super) struct WatchTable {
    by_object: HashMap<ObjectKey, Vec<BufferWatch>>,
    /// Those of objects that cannot be named. They last until the file is closed.
    unowned: Vec<BufferWatch>,
}

impl WatchTable {
    /// Books the watches of a new object, whose handle may be unknown.
    pub fn add(&mut self, object: Option<ObjectKey>, watches: Vec<BufferWatch>) {
        match object {
            None => self.unowned.extend(watches),
            Some(_) if watches.is_empty() => {}
            Some(key) => {
                for watched in &watches {
                    let _ = watched.owner.set(key);
                }
                let owned = self.by_object.entry(key).or_default();
                owned.splice(..0, watches);
            }
        }
    }

    /// Ends the watch on an object's own buffer, which a call has replaced. A doorbell record keeps its.
    pub fn remove_first(&mut self, key: ObjectKey) {
        if let Some(owned) = self
            .by_object
            .get_mut(&key)
            .filter(|owned| !owned.is_empty())
        {
            owned.remove(0);
        }
    }

    pub fn remove(&mut self, key: ObjectKey) {
        self.by_object.remove(&key);
    }

    /// Whether the object that has this key now is the owner, and not a later one with the same handle.
    pub fn is_owned_by(&self, key: ObjectKey, owner: &WatchOwner) -> bool {
        let mut owned = self.by_object.get(&key).into_iter().flatten();
        owned.any(|watched| Arc::ptr_eq(&watched.owner, owner))
    }
}
