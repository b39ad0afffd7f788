//! The host's file behind an open node, and how it gives up pages that a gVisor program has lost.
//!
//! A region is deregistered. A queue cannot be taken from under its context, so the whole file is closed.

use std::sync::Arc;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};

use crate::account::{FileAccount, WatchOwner};
use crate::kernel_file::KernelFile;
use crate::schema::Driver;
use crate::{Caller, Charge, Errno, Failure, HostFile, Loss, OnLoss, ProxiedDevice};

const CLOSED_REASON: &str = "the context was closed, because memory that its device was using was unmapped, \
    protected or moved; destroy a queue before its buffer is freed";

pub(crate) struct UverbsContext {
    device: Arc<ProxiedDevice>,
    /// Locked for reading during each call. `None` once the file is closed.
    open: RwLock<Option<OpenFile>>,
}

pub(crate) struct OpenFile {
    pub file: Box<dyn HostFile>,
    pub account: FileAccount,
    driver: &'static Driver,
    open_file: Arc<Charge>,
}

impl OpenFile {
    pub fn kernel(&self, caller: Caller) -> KernelFile<'_> {
        KernelFile {
            driver: self.driver,
            file: &*self.file,
            caller,
        }
    }
}

impl UverbsContext {
    pub fn open(
        device: &Arc<ProxiedDevice>,
        caller: Caller,
        open_file: &Arc<Charge>,
    ) -> Result<Arc<UverbsContext>, Failure> {
        let open = OpenFile {
            file: device.host.open(caller)?,
            account: FileAccount::new(&device.grant.budget, device.grant.page_size),
            driver: device.driver,
            open_file: Arc::clone(open_file),
        };
        Ok(Arc::new(UverbsContext {
            device: Arc::clone(device),
            open: RwLock::new(Some(open)),
        }))
    }

    /// Keeps the file open for one call.
    pub fn lock(&self) -> Result<MappedRwLockReadGuard<'_, OpenFile>, Failure> {
        RwLockReadGuard::try_map(self.open.read(), Option::as_ref)
            .map_err(|_| Failure::refused(Errno::EIO, CLOSED_REASON))
    }

    /// Closes the file under the lock, so that whoever finds it closed knows that nothing is pinned.
    pub fn close(&self) {
        let mut slot = self.open.write();
        if let Some(open) = slot.take() {
            open.file.close(Box::new((open.account, open.open_file)));
        }
    }

    /// What to do when the pages of `owner` are lost.
    pub fn on_loss(self: &Arc<UverbsContext>, caller: Caller, owner: &WatchOwner) -> OnLoss {
        let (context, owner) = (Arc::downgrade(self), Arc::downgrade(owner));
        Arc::new(move |loss| {
            if let Some((context, owner)) = context.upgrade().zip(owner.upgrade()) {
                context.revoke(caller, &owner, loss);
            }
        })
    }

    fn revoke(&self, caller: Caller, owner: &WatchOwner, loss: Loss) {
        let Ok(open) = self.lock() else {
            return;
        };
        let unpinned = open.account.revoke(open.kernel(caller), owner);
        drop(open);
        let what = match unpinned {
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
