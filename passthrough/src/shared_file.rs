//! An open file of the host's device that the parser (this process) shares with delegates, and the steps that close it
//! everywhere.
//!
//! A delegate is a task in the application's address space that makes system calls for us. It keeps
//! its descriptor for a file between calls, so the kernel frees the file only once each delegate has closed it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::delegate::DelegatedFile;
use crate::delegates::Delegates;

/// A host file on which delegates can make calls. Dropping it has them close their descriptors for it, and
/// then closes the parser's.
pub struct SharedFile {
    pub(crate) file: DelegatedFile,
    /// The gVisor programs into which the file has been mapped.
    mappers: Mutex<Vec<Weak<dyn Mapper>>>,
    delegates: Arc<Delegates>,
}

/// An address space from which the parser must unmap a file when the file is closed, since a mapping would
/// keep the file alive.
pub(crate) trait Mapper: Send + Sync {
    /// Removes every mapping of `file`.
    fn unmap_file(&self, file: BorrowedFd<'_>);
}

impl SharedFile {
    pub(crate) fn new(file: OwnedFd, delegates: &Arc<Delegates>) -> SharedFile {
        SharedFile {
            file: DelegatedFile::new(file),
            mappers: Mutex::default(),
            delegates: Arc::clone(delegates),
        }
    }

    /// Records that the file is being mapped into `mapper`.
    pub(crate) fn add_mapper(&self, mapper: Weak<dyn Mapper>) {
        let mut mappers = self.mappers.lock();
        mappers.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&mapper));
        mappers.push(mapper);
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        for mapper in self.mappers.get_mut().iter().filter_map(Weak::upgrade) {
            mapper.unmap_file(self.file.as_fd());
        }
        self.delegates.close(&mut self.file);
    }
}
