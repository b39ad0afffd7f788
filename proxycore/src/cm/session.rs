//! One open of the node: each command goes from the tenant through the checks to the host, and back.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::channel::{Channel, destroy};
use super::{Command, Host, Kind, NODE, Scope};
use crate::policy::Resource;
use crate::{Caller, CallerAccess, Charge, Errno, Failure, Grant, Subject, Traced};

/// A grant's connection manager.
pub struct Manager {
    pub(super) grant: Arc<Grant>,
    host: Box<dyn Host>,
    pub(super) scope: Box<dyn Scope>,
    names: AtomicU32,
}

impl Manager {
    pub fn new(grant: &Arc<Grant>, host: Box<dyn Host>, scope: Box<dyn Scope>) -> Arc<Manager> {
        Arc::new(Manager {
            grant: Arc::clone(grant),
            host,
            scope,
            names: AtomicU32::new(1),
        })
    }

    pub(super) fn next_name(&self) -> u32 {
        self.names.fetch_add(1, Ordering::Relaxed)
    }

    /// Logs and traces how a request ended.
    pub fn finish(
        &self,
        caller: Caller,
        subject: Subject<'_>,
        failure: Option<&Failure>,
        started: Instant,
    ) {
        match failure {
            // The same request will be back in a moment.
            Some(Failure::Needs(_)) => return,
            Some(failure) => self.grant.report(caller, NODE, subject.name(), failure),
            None => {}
        }
        if self.grant.reporter.traces() {
            self.grant.reporter.trace(&Traced {
                caller,
                device: NODE,
                subject,
                failure,
                took: started.elapsed(),
            });
        }
    }
}

pub struct Session {
    /// Held from a command's check to its end, and never while the tenant's memory is touched.
    channel: Mutex<Option<(Channel, Charge)>>,
}

impl Session {
    pub fn open(manager: &Arc<Manager>, caller: Caller) -> Result<Session, Failure> {
        let charge = manager.grant.budget.charge(Resource::OpenFiles, 1)?;
        let channel = Channel::new(manager, manager.host.open()?, caller);
        Ok(Session {
            channel: Mutex::new(Some((channel, charge))),
        })
    }

    /// Destroys every id now, whoever still holds the session.
    pub fn close(&self) {
        let closed = self.channel.lock().take();
        drop(closed);
    }

    fn lock(&self) -> Result<MappedMutexGuard<'_, Channel>, Failure> {
        MutexGuard::try_map(self.channel.lock(), |open| Some(&mut open.as_mut()?.0))
            .map_err(|_| Errno::EBADF.into())
    }

    /// Has `on_event` called whenever [`Session::has_event`] may have become true by the kernel's doing.
    pub fn watch(&self, on_event: Arc<dyn Fn() + Send + Sync>) -> Result<(), Failure> {
        self.lock()?.file.watch(on_event)
    }

    pub fn has_event(&self) -> bool {
        self.lock().is_ok_and(|mut channel| channel.has_event())
    }

    pub fn has_id(&self, id: u32) -> bool {
        self.lock()
            .is_ok_and(|channel| channel.ids.contains_key(&id))
    }

    /// `GET_EVENT` gives EAGAIN instead of waiting. `MIGRATE_ID` from another file takes [`Session::adopt`].
    pub fn perform(&self, access: &dyn CallerAccess, command: &mut Command) -> Result<(), Failure> {
        let (caller, id) = (access.caller(), command.id());
        match command.kind() {
            Kind::GetEvent => return self.deliver(access, command),
            Kind::Create => self.lock()?.create(caller, command)?,
            Kind::Destroy => command.set_word(self.destroy(caller, id)?),
            Kind::Leave => command.set_word(self.lock()?.leave(caller, id)?),
            Kind::Migrate => command.set_word(self.lock()?.id(id)?.delivered),
            _ => self.lock()?.act(caller, command)?,
        }
        // Like the kernel, keep nothing whose number the tenant could not be told.
        command.copy_back(access).inspect_err(|_| {
            let _ = match command.kind() {
                Kind::Create => self.destroy(caller, command.word()),
                Kind::Join => self
                    .lock()
                    .and_then(|mut open| open.leave(caller, command.word())),
                _ => Ok(0),
            };
        })
    }

    /// `MIGRATE_ID`
    pub fn adopt(
        &self,
        access: &dyn CallerAccess,
        from: &Session,
        command: &mut Command,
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
        command.set_word(old.id(command.id())?.delivered);
        new.adopt(access.caller(), &mut old, command)?;
        drop((new, old));
        command.copy_back(access)
    }

    /// Returns how many of its events were delivered. The file's other ids go on while this waits for a peer.
    fn destroy(&self, caller: Caller, id: u32) -> Result<u32, Failure> {
        let mut channel = self.lock()?;
        let (file, removed) = (Arc::clone(&channel.file), channel.remove(id)?);
        drop(channel);
        for number in removed.iter().filter_map(|id| id.number) {
            destroy(&*file, caller, number);
        }
        Ok(removed.last().map_or(0, |id| id.delivered))
    }

    fn deliver(&self, access: &dyn CallerAccess, command: &mut Command) -> Result<(), Failure> {
        let held = self.lock()?.take_event().ok_or(Errno::EAGAIN)?;
        let room = command.response.len();
        command.response.copy_from_slice(&held.event.0[..room]);
        command.copy_back(access).inspect_err(|_| {
            if let Ok(mut channel) = self.lock() {
                channel.put_back(held);
            }
        })
    }
}
