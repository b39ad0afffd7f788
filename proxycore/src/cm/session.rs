//! One open of the node: each command goes from the tenant through the checks to the host, and back.

use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::channel::{EventChannel, destroy_kernel_id};
use super::{CmCommand, CmKind, ConnectionManager};
use crate::policy::Resource;
use crate::{Caller, CallerAccess, Charge, Errno, Failure, OnReady};

pub struct CmSession {
    /// Held from a command's check to its end, and never while the tenant's memory is touched.
    channel: Mutex<Option<(EventChannel, Charge)>>,
}

impl CmSession {
    pub fn open(manager: &Arc<ConnectionManager>, caller: Caller) -> Result<CmSession, Failure> {
        let charge = manager.grant.budget.charge(Resource::OpenFiles, 1)?;
        let channel = EventChannel::new(manager, manager.host.open()?, caller);
        Ok(CmSession {
            channel: Mutex::new(Some((channel, charge))),
        })
    }

    /// Destroys every id now, whoever still holds the session.
    pub fn close(&self) {
        let closed = self.channel.lock().take();
        drop(closed);
    }

    fn lock(&self) -> Result<MappedMutexGuard<'_, EventChannel>, Failure> {
        MutexGuard::try_map(self.channel.lock(), |open| Some(&mut open.as_mut()?.0))
            .map_err(|_| Errno::EBADF.into())
    }

    /// Has `on_event` called whenever [`CmSession::has_event`] may have become true by the kernel's doing.
    pub fn watch(&self, on_event: OnReady) -> Result<(), Failure> {
        self.lock()?.file.watch(on_event)
    }

    pub fn has_event(&self) -> bool {
        self.lock().is_ok_and(|mut channel| channel.has_event())
    }

    pub fn has_id(&self, id: u32) -> bool {
        self.lock()
            .is_ok_and(|channel| channel.ids.contains_key(&id))
    }

    /// `GET_EVENT` gives EAGAIN instead of waiting. `MIGRATE_ID` from another file takes [`CmSession::adopt`].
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
        // Like the kernel, keep nothing whose number the tenant could not be told.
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

    /// `MIGRATE_ID`
    pub fn adopt(
        &self,
        access: &dyn CallerAccess,
        from: &CmSession,
        command: &mut CmCommand,
    ) -> Result<(), Failure> {
        // Locked in one order, since another thread may be migrating the other way.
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

    /// Returns how many of its events were delivered. The file's other ids go on while this waits for a peer.
    fn destroy(&self, caller: Caller, id: u32) -> Result<u32, Failure> {
        let mut channel = self.lock()?;
        let (file, removed) = (Arc::clone(&channel.file), channel.remove(id)?);
        drop(channel);
        for kernel_id in removed.iter().filter_map(|id| id.kernel_id) {
            destroy_kernel_id(&*file, caller, kernel_id);
        }
        Ok(removed.last().map_or(0, |id| id.delivered))
    }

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
