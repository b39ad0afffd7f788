//! An open file of the host's device on which delegates make calls, and what is tracked about their use of it.
//!
//! A delegate is a task in an application's address space that makes system calls for us.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::task::DelegateTask;

/// The worker's descriptor for a file. Each delegate gets a copy at its first call on the file, and keeps that
/// until the file is marked closed.
pub struct DelegatedFile {
    file: Arc<OwnedFd>,
    /// Present until the file is marked closed. Each [`FileClaim`] has a weak reference to it.
    open: Option<Arc<()>>,
    /// Each [`FileClaim`] has a strong reference to this, so its count shows whether any is left. It says whether the
    /// file has been mapped.
    claims: Arc<AtomicBool>,
    /// The delegates that were killed during a call on the file. Each may yet finish that call.
    lost: Mutex<Vec<Arc<DelegateTask>>>,
}

/// Records that one delegate has a descriptor for a [`DelegatedFile`]. It is dropped when that is closed.
pub(super) struct FileClaim {
    open: Weak<()>,
    claims: Arc<AtomicBool>,
}

impl DelegatedFile {
    /// Wraps a file that no delegate has yet.
    pub fn new(file: OwnedFd) -> DelegatedFile {
        DelegatedFile {
            file: Arc::new(file),
            open: Some(Arc::new(())),
            claims: Arc::default(),
            lost: Mutex::default(),
        }
    }

    /// Returns a reference to the worker's descriptor that does not keep it open.
    pub fn downgrade(&self) -> Weak<OwnedFd> {
        Arc::downgrade(&self.file)
    }

    /// Makes every delegate's descriptor for the file stale.
    pub fn mark_closed(&mut self) {
        self.open = None;
    }

    /// Whether any delegate still has a descriptor for the file.
    pub fn is_held_by_a_delegate(&self) -> bool {
        Arc::strong_count(&self.claims) > 1
    }

    pub(super) fn claim(&self) -> FileClaim {
        FileClaim {
            open: self.open.as_ref().map_or_else(Weak::new, Arc::downgrade),
            claims: Arc::clone(&self.claims),
        }
    }

    /// Records that the file is being mapped into an application.
    pub(super) fn note_mapping(&self) {
        self.claims.store(true, Ordering::Relaxed);
    }

    /// Records that a delegate's call on the file never returned.
    pub(super) fn note_lost_call(&self, delegate: &Arc<DelegateTask>) {
        self.lock_lost().push(Arc::clone(delegate));
    }

    /// Whether a call that never returned may still take effect, because its delegate has not died.
    pub fn has_lost_call(&self) -> bool {
        !self.lock_lost().is_empty()
    }

    /// Locks `lost`, after removing the delegates that have died.
    fn lock_lost(&self) -> MutexGuard<'_, Vec<Arc<DelegateTask>>> {
        let mut lost = self.lost.lock();
        lost.retain(|delegate| !delegate.is_dead());
        lost
    }
}

impl AsFd for DelegatedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl FileClaim {
    /// Whether this is a claim on `file`.
    pub fn is_on(&self, file: &DelegatedFile) -> bool {
        Arc::ptr_eq(&self.claims, &file.claims)
    }

    /// Whether an application may have a mapping of the file.
    pub fn was_mapped(&self) -> bool {
        self.claims.load(Ordering::Relaxed)
    }

    /// Whether the file has been marked closed, or dropped.
    pub fn is_closed(&self) -> bool {
        self.open.strong_count() == 0
    }
}
