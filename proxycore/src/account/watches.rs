//! Which object each watch on pinned pages belongs to. Only gVisor's programs have watches.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::regions::Key;
use crate::{Failure, Watch};

/// The object that pins watched pages. It stays unset if the object's handle was never found.
pub(crate) type Owner = Arc<OnceLock<Key>>;

/// Starts a watch on the caller's pages, if they need one. Their loss is reported with the owner.
pub(crate) type Watcher<'a> = &'a dyn Fn(Range<u64>, &Owner) -> Result<Option<Watch>, Failure>;

/// The watch on one buffer.
pub(super) struct Watched {
    owner: Owner,
    _watch: Watch,
}

impl Watched {
    /// Starts the watches for a call, in the order of its buffers.
    pub fn start(watcher: Watcher<'_>, buffers: &[Range<u64>]) -> Result<Vec<Watched>, Failure> {
        let mut started = Vec::new();
        for pages in buffers {
            let owner = Owner::default();
            started.extend(watcher(pages.clone(), &owner)?.map(|_watch| Watched { owner, _watch }));
        }
        Ok(started)
    }
}

#[derive(Default)]
pub(super) struct Watches {
    by_object: HashMap<Key, Vec<Watched>>,
    /// Those of objects that cannot be named. They last until the file is closed.
    unowned: Vec<Watched>,
}

impl Watches {
    /// Books the watches of a new object, whose handle may be unknown.
    pub fn add(&mut self, object: Option<Key>, watches: Vec<Watched>) {
        match object {
            None => self.unowned.extend(watches),
            Some(_) if watches.is_empty() => {}
            Some(key) => {
                for watched in &watches {
                    let _ = watched.owner.set(key);
                }
                let held = self.by_object.entry(key).or_default();
                held.splice(..0, watches);
            }
        }
    }

    /// Ends the watch on an object's own buffer, which a call has replaced. A doorbell record keeps its.
    pub fn remove_first(&mut self, key: Key) {
        if let Some(held) = self.by_object.get_mut(&key).filter(|held| !held.is_empty()) {
            held.remove(0);
        }
    }

    pub fn remove(&mut self, key: Key) {
        self.by_object.remove(&key);
    }

    /// Whether the object that has this key now is the owner, and not a later one with the same handle.
    pub fn is_held_by(&self, key: Key, owner: &Owner) -> bool {
        let mut held = self.by_object.get(&key).into_iter().flatten();
        held.any(|watched| Arc::ptr_eq(&watched.owner, owner))
    }
}
