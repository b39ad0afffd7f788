//! The real device's uverbs file (the host's file) behind one that the sandbox has open, and what
//! happens when its pinned pages are lost.
//!
//! Under gVisor, a page that a program unmaps can be given to another process while the device
//! still has it pinned. So the pin must go first. A memory region is simply deregistered. A queue
//! cannot be destroyed while its context is in use, so for a queue the whole file is closed.

use std::sync::Arc;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};

use crate::account::{FileAccount, WatchOwner};
use crate::kernel_file::KernelFile;
use crate::schema::Driver;
use crate::{Caller, Charge, Errno, Failure, HostFile, Loss, OnLoss, ProxiedDevice};

/// The message for a context that was closed because its pages were lost.
const CLOSED_REASON: &str = "the context was closed, because memory that its device was using was unmapped, \
    protected or moved; destroy a queue before its buffer is freed";

/// An open uverbs file of the host, which may be closed at any time from another thread.
pub(crate) struct UverbsContext {
    device: Arc<ProxiedDevice>,
    /// The file, or `None` once it is closed. Each call holds the read lock.
    open: RwLock<Option<OpenFile>>,
}

/// The host's file, and what its objects count against the sandbox's limits.
pub(crate) struct OpenFile {
    pub file: Box<dyn HostFile>,
    pub account: FileAccount,
    driver: &'static Driver,
    /// The charge for the file itself, against `open_files`.
    open_file: Arc<Charge>,
}

impl OpenFile {
    /// The file, ready for calls on behalf of `caller`.
    pub fn kernel(&self, caller: Caller) -> KernelFile<'_> {
        KernelFile {
            driver: self.driver,
            file: &*self.file,
            caller,
        }
    }
}

impl UverbsContext {
    /// Opens the device's node on the host, with an empty account.
    pub fn open(
        device: &Arc<ProxiedDevice>,
        caller: Caller,
        open_file: &Arc<Charge>,
    ) -> Result<Arc<UverbsContext>, Failure> {
        let (file, budget) = (device.host.open(caller)?, &device.grant.budget);
        let tallied = file.tally().map(|tally| budget.tallied(tally));
        let open = OpenFile {
            file,
            account: FileAccount::new(tallied.as_ref().unwrap_or(budget), device.grant.page_size),
            driver: device.driver,
            open_file: Arc::clone(open_file),
        };
        Ok(Arc::new(UverbsContext {
            device: Arc::clone(device),
            open: RwLock::new(Some(open)),
        }))
    }

    /// Keeps the file open until the guard is dropped. Fails with EIO if it has been closed.
    pub fn lock(&self) -> Result<MappedRwLockReadGuard<'_, OpenFile>, Failure> {
        RwLockReadGuard::try_map(self.open.read(), Option::as_ref)
            .map_err(|_| Failure::refused(Errno::EIO, CLOSED_REASON))
    }

    /// Closes the file. That waits for the calls in flight, and is done under the lock, so whoever
    /// finds the file closed knows that it pins nothing.
    pub fn close(&self) {
        let mut slot = self.open.write();
        if let Some(open) = slot.take() {
            open.file.close(Box::new((open.account, open.open_file)));
        }
    }

    /// Returns the callback that unpins the pages of `owner` when they are lost. It does nothing if
    /// the context or the watch has gone by then.
    pub fn on_loss(self: &Arc<UverbsContext>, caller: Caller, owner: &WatchOwner) -> OnLoss {
        let (context, owner) = (Arc::downgrade(self), Arc::downgrade(owner));
        Arc::new(move |loss| {
            if let Some((context, owner)) = context.upgrade().zip(owner.upgrade()) {
                context.revoke(caller, &owner, loss);
            }
        })
    }

    /// Unpins the pages of `owner`, by deregistering its region or else by closing the file. It
    /// reports that only if the program is still running.
    fn revoke(&self, caller: Caller, owner: &WatchOwner, loss: Loss) {
        let Ok(open) = self.lock() else {
            return;
        };
        let unpinned = open.account.revoke(open.kernel(caller), owner);
        drop(open);
        let what = match unpinned {
            // The region had already gone, or pinned nothing.
            Some(0) => return,
            Some(bytes) => format!(
                "a region of {bytes} bytes was revoked, because its memory was unmapped, protected or moved; \
                 its keys no longer work"
            ),
            None => {
                self.close();
                CLOSED_REASON.to_owned()
            }
        };
        if loss == Loss::Unmapped {
            self.device.grant.reporter.revoked(&self.device.name, &what);
        }
    }
}
