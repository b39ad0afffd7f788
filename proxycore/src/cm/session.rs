//! One open of the `rdma_cm` node by the tenant, the sandbox's untrusted code: it runs checked
//! commands, and copies their responses back.

use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::channel::{EventChannel, destroy_kernel_id};
use super::{CmCommand, CmKind, ConnectionManager};
use crate::policy::Resource;
use crate::{Caller, CallerAccess, Charge, Errno, Failure, OnReady};

/// One open `rdma_cm` file of the tenant, backed by an open file of the host's real `rdma_cm`.
pub struct CmSession {
    /// The file's state and its share of the policy's limit on `open_files`, or `None` once closed.
    /// The lock is held from the check of an id's device to the end of the command, but never while
    /// the tenant's memory is accessed, which can block.
    channel: Mutex<Option<(EventChannel, Charge)>>,
}

impl CmSession {
    /// Opens the host's file, if the sandbox's limit on open files allows it.
    pub fn open(manager: &Arc<ConnectionManager>, caller: Caller) -> Result<CmSession, Failure> {
        let charge = manager.grant.budget.charge(Resource::OpenFiles, 1)?;
        let channel = EventChannel::new(manager, manager.host.open()?, caller);
        Ok(CmSession {
            channel: Mutex::new(Some((channel, charge))),
        })
    }

    /// Closes the host's file, and so destroys every id, even if other threads still refer to the
    /// session.
    pub fn close(&self) {
        let closed = self.channel.lock().take();
        drop(closed);
    }

    fn lock(&self) -> Result<MappedMutexGuard<'_, EventChannel>, Failure> {
        MutexGuard::try_map(self.channel.lock(), |open| Some(&mut open.as_mut()?.0))
            .map_err(|_| Errno::EBADF.into())
    }

    /// Arranges for `on_event` to be called whenever the kernel queues an event, after which
    /// [`CmSession::has_event`] may be true.
    pub fn watch(&self, on_event: OnReady) -> Result<(), Failure> {
        self.lock()?.file.watch(on_event)
    }

    /// Whether the tenant has an event to read. A closed file has none.
    pub fn has_event(&self) -> bool {
        self.lock().is_ok_and(|mut channel| channel.has_event())
    }

    /// Whether this file has the id that the tenant knows by this number.
    pub fn has_id(&self, id: u32) -> bool {
        self.lock()
            .is_ok_and(|channel| channel.ids.contains_key(&id))
    }

    /// Runs a command, and copies its response to the tenant. `GET_EVENT` fails with EAGAIN instead
    /// of waiting. For a `MIGRATE_ID` from another file, use [`CmSession::adopt`].
    pub fn perform(
        &self,
        access: &dyn CallerAccess,
        command: &mut CmCommand,
    ) -> Result<(), Failure> {
        let (caller, id) = (access.caller(), command.id());
        match command.kind() {
            CmKind::GetEvent => return self.deliver(access, command),
            CmKind::Create => self.lock()?.create(caller, command)?,
            CmKind::Destroy => command.set_response_u32(self.destroy(caller, id)?),
            CmKind::Leave => command.set_response_u32(self.lock()?.leave(caller, id)?),
            CmKind::Migrate => command.set_response_u32(self.lock()?.id(id)?.delivered),
            _ => self.lock()?.run(caller, command)?,
        }
        // If the tenant cannot be told the number of a new id or membership, undo it, as the kernel
        // does.
        command.copy_back(access).inspect_err(|_| {
            let _ = match command.kind() {
                CmKind::Create => self.destroy(caller, command.response_u32()),
                CmKind::Join => self
                    .lock()
                    .and_then(|mut open| open.leave(caller, command.response_u32())),
                _ => Ok(0),
            };
        })
    }

    /// Runs `MIGRATE_ID`, which moves an id here from the file `from`.
    pub fn adopt(
        &self,
        access: &dyn CallerAccess,
        from: &CmSession,
        command: &mut CmCommand,
    ) -> Result<(), Failure> {
        // Lock the two in address order, since another thread may be migrating an id the other way.
        let (mut new, mut old) = match std::ptr::from_ref(self).cmp(&std::ptr::from_ref(from)) {
            std::cmp::Ordering::Equal => return self.perform(access, command),
            std::cmp::Ordering::Less => (self.lock()?, from.lock()?),
            std::cmp::Ordering::Greater => {
                let old = from.lock()?;
                (self.lock()?, old)
            }
        };
        command.set_response_u32(old.id(command.id())?.delivered);
        new.adopt(access.caller(), &mut old, command)?;
        drop((new, old));
        command.copy_back(access)
    }

    /// Destroys an id, and returns how many of its events were delivered. The kernel may wait for a
    /// peer, so the lock is released first, and the file's other ids can go on.
    fn destroy(&self, caller: Caller, id: u32) -> Result<u32, Failure> {
        let mut channel = self.lock()?;
        let (file, removed) = (Arc::clone(&channel.file), channel.remove(id)?);
        drop(channel);
        for kernel_id in removed.iter().filter_map(|id| id.kernel_id) {
            destroy_kernel_id(&*file, caller, kernel_id);
        }
        Ok(removed.last().map_or(0, |id| id.delivered))
    }

    /// Runs `GET_EVENT`. The event stays queued if it cannot be copied to the tenant.
    fn deliver(&self, access: &dyn CallerAccess, command: &mut CmCommand) -> Result<(), Failure> {
        let pending = self.lock()?.take_event().ok_or(Errno::EAGAIN)?;
        let room = command.response.len();
        command.response.copy_from_slice(&pending.event.0[..room]);
        command.copy_back(access).inspect_err(|_| {
            if let Ok(mut channel) = self.lock() {
                channel.put_back(pending);
            }
        })
    }
}
