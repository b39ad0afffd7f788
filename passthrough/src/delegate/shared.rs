//! A host file, as delegates hold it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Pool;
use super::leash::Leash;

/// A file that delegates keep once they have used it. Dropping this takes it from them, and then closes it.
pub struct Shared {
    pub(super) file: Arc<OwnedFd>,
    /// Delegates hold weak references to it.
    life: Option<Arc<()>>,
    /// Each delegate that has the file holds a strong one.
    pub(super) holders: Arc<()>,
    /// The delegates that were killed during a call on it. Each may yet finish that call.
    lost: Mutex<Vec<Arc<Leash>>>,
    /// The gVisor programs into which the file has been mapped.
    mappers: Mutex<Vec<Weak<dyn Mapper>>>,
    pool: Arc<Pool>,
}

/// An address space whose mappings of a file must be removed before the file can really close.
pub(crate) trait Mapper: Send + Sync {
    fn unmap_file(&self, file: BorrowedFd<'_>);
}

impl Shared {
    pub(crate) fn new(file: OwnedFd, pool: &Arc<Pool>) -> Shared {
        Shared {
            file: Arc::new(file),
            lost: Mutex::default(),
            life: Some(Arc::new(())),
            holders: Arc::new(()),
            mappers: Mutex::default(),
            pool: Arc::clone(pool),
        }
    }

    pub(crate) fn add_mapper(&self, mapper: Weak<dyn Mapper>) {
        let mut mappers = self.mappers.lock();
        mappers.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&mapper));
        mappers.push(mapper);
    }

    pub(super) fn note_lost_call(&self, delegate: &Arc<Leash>) {
        self.has_lost_call();
        self.lost.lock().push(Arc::clone(delegate));
    }

    /// Whether a call whose result never came may still take effect.
    pub(crate) fn has_lost_call(&self) -> bool {
        let mut lost = self.lost.lock();
        lost.retain(|delegate| !delegate.is_dead());
        !lost.is_empty()
    }

    pub(super) fn life(&self) -> Weak<()> {
        self.life.as_ref().map_or_else(Weak::new, Arc::downgrade)
    }
}

impl AsFd for Shared {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        for mapper in self.mappers.get_mut().iter().filter_map(Weak::upgrade) {
            mapper.unmap_file(self.file.as_fd());
        }
        self.life = None;
        self.pool.sweep();
        self.pool.await_release(&self.holders);
    }
}
