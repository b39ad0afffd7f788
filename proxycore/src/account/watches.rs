//! Tracks which kernel object each watch on pinned pages belongs to.
//!
//! Under gVisor, a page that a program unmaps can be given to another process while the device
//! still has it pinned. A watch calls the proxy back before the page can be reused, and the
//! callback unpins it by deregistering the region or by closing the whole uverbs file. Outside
//! gVisor there are no watches.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::ObjectKey;
use crate::kernel_file::KernelFile;
use crate::{Failure, Watch};

/// The object that pins watched pages. It is set once the object's handle is known. If that is
/// never found, it stays empty, and a loss of the pages closes the whole file.
pub(crate) type WatchOwner = Arc<OnceLock<ObjectKey>>;

/// A function that starts a watch on the caller's pages, if they need one. Their loss will be
/// reported with the given owner.
type StartWatch<'a> = &'a dyn Fn(Range<u64>, &WatchOwner) -> Result<Option<Watch>, Failure>;

/// What the code that counts objects and pinned memory needs to make one of the sandbox's calls.
#[derive(Clone, Copy)]
pub(crate) struct CallEnv<'a> {
    /// The real device's open uverbs file, on which the call is made.
    pub kernel: KernelFile<'a>,
    /// Starts a watch on pages that the call will pin.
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
            let watch = (self.start_watch)(pages.clone(), &owner)?;
            started.extend(watch.map(|_watch| BufferWatch { owner, _watch }));
        }
        Ok(started)
    }
}

/// The watches of one open file. Removing one ends it.
#[derive(Default)]
pub(super) struct WatchTable {
    by_object: HashMap<ObjectKey, Vec<BufferWatch>>,
    /// The watches of objects whose handle is unknown. They last until the file is closed, as it is
    /// if any of their pages are lost.
    unowned: Vec<BufferWatch>,
}

impl WatchTable {
    /// Stores watches, ahead of any that the object has. `object` is `None` if its handle is
    /// unknown.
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

    /// Ends the watch on a queue's ring, which a resize has replaced. The watch on its doorbell
    /// record stays. The ring's watch is the first, since a call lists the ring before its other
    /// buffers. Call this before [`WatchTable::add`] puts the new ring's in front.
    pub fn remove_first(&mut self, key: ObjectKey) {
        if let Some(owned) = self.by_object.get_mut(&key)
            && !owned.is_empty()
        {
            owned.remove(0);
        }
    }

    /// Ends all the watches of an object.
    pub fn remove(&mut self, key: ObjectKey) {
        self.by_object.remove(&key);
    }

    /// Whether `owner` is the object that has this key now, and not an earlier one with the same
    /// handle.
    pub fn is_owned_by(&self, key: ObjectKey, owner: &WatchOwner) -> bool {
        let mut owned = self.by_object.get(&key).into_iter().flatten();
        owned.any(|watched| Arc::ptr_eq(&watched.owner, owner))
    }
}
