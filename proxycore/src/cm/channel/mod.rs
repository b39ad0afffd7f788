//! The ids of one open file.
//!
//! The tenant knows an id by a number of ours. So it cannot name a connection request that has not been
//! judged, and the kernel's id can be replaced, which is the only way to undo a bind.

mod commands;
mod events;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use super::event::CmEvent;
use super::operations::{DESTROY_ID, LEAVE_MCAST, MIGRATE_FD, QUERY_ROUTE};
use super::{CmCommand, CmHostFile, ConnectionManager, NODE};
use crate::policy::Resource;
use crate::schema::Field;
use crate::{Caller, Charge, Errno, Failure};

/// In `struct rdma_ucm_query_route_resp`. An id with no device has port 0.
const ROUTE_PORT: Field = Field::new("port_num", 196, 1);
const ROUTE_DEVICE: Field = Field::new("ibdev_index", 200, 4);
const ROUTE_SOURCE: std::ops::Range<usize> = 24..40;

pub(super) struct EventChannel {
    manager: Arc<ConnectionManager>,
    pub file: Arc<dyn CmHostFile>,
    opener: Caller,
    pub ids: HashMap<u32, CmId>,
    /// By the kernel's number, which the tenant uses too.
    groups: HashMap<u32, Membership>,
    pending: VecDeque<PendingEvent>,
    /// Libraries try every address that they find, and the search for an explanation is slow.
    has_explained: bool,
}

pub(super) struct CmId {
    /// The kernel's number. An id that strayed has none, until it is next used.
    pub kernel_id: Option<u32>,
    uid: u64,
    /// librdmacm waits for this many events to be acknowledged before it frees the id.
    pub delivered: u32,
    /// Its commands that end in an event, less the events delivered.
    unread: u32,
    /// Who last used it.
    caller: Caller,
    /// What makes it anew. A connection request's has none.
    creation: Option<Box<CmCommand>>,
    options: BTreeMap<(u64, u64), CmCommand>,
    groups: BTreeSet<u32>,
    _charge: Charge,
}

/// A membership of a multicast group.
struct Membership {
    id: u32,
    uid: u64,
    delivered: u32,
    _charge: Charge,
}

/// An event in the tenant's terms.
pub(super) struct PendingEvent {
    pub event: CmEvent,
    /// The id that it counts against.
    id: u32,
    group: Option<u32>,
    /// The new id of a connection request.
    request: Option<u32>,
}

enum Binding {
    Unbound,
    Granted { source: Vec<u8> },
    Foreign,
}

fn foreign_device() -> Failure {
    let reason =
        "the address leads to a device outside the grant; use an address of a granted device";
    Failure::refused(Errno::ENODEV, reason)
}

/// Destroys an id of the kernel's. That can wait for the peer.
pub(super) fn destroy_kernel_id(file: &dyn CmHostFile, caller: Caller, kernel_id: u32) {
    // It fails only for an id that is not this file's, which then goes with its own file.
    let _ = file.call(
        caller,
        &mut CmCommand::blank(&DESTROY_ID).with_id(kernel_id),
    );
}

impl EventChannel {
    pub fn new(
        manager: &Arc<ConnectionManager>,
        file: Arc<dyn CmHostFile>,
        opener: Caller,
    ) -> EventChannel {
        EventChannel {
            manager: Arc::clone(manager),
            file,
            opener,
            ids: HashMap::new(),
            groups: HashMap::new(),
            pending: VecDeque::new(),
            has_explained: false,
        }
    }

    fn charge(&self) -> Result<Charge, Failure> {
        self.manager.grant.budget.charge(Resource::CmIds, 1)
    }

    fn add(&mut self, caller: Caller, kernel_id: Option<u32>) -> Result<(u32, &mut CmId), Failure> {
        let id = CmId {
            kernel_id,
            uid: 0,
            delivered: 0,
            unread: 0,
            caller,
            creation: None,
            options: BTreeMap::new(),
            groups: BTreeSet::new(),
            _charge: self.charge()?,
        };
        let mut tenant_id = self.manager.next_id();
        // The kernel drops the events of an id whose uid is 0.
        while tenant_id == 0 || self.ids.contains_key(&tenant_id) {
            tenant_id = self.manager.next_id();
        }
        Ok((tenant_id, self.ids.entry(tenant_id).or_insert(id)))
    }

    pub fn id(&mut self, tenant_id: u32) -> Result<&mut CmId, Failure> {
        Ok(self.ids.get_mut(&tenant_id).ok_or(Errno::ENOENT)?)
    }

    pub fn create(&mut self, caller: Caller, command: &mut CmCommand) -> Result<(), Failure> {
        let (tenant_id, id) = self.add(caller, None)?;
        id.uid = command.uid();
        id.creation = Some(Box::new(command.clone().with_uid(tenant_id.into())));
        if let Err(failure) = self.kernel_id(caller, tenant_id) {
            self.ids.remove(&tenant_id);
            return Err(failure);
        }
        command.set_response_u32(tenant_id);
        Ok(())
    }

    /// The kernel's number for an id, which this makes if there is none.
    fn kernel_id(&mut self, caller: Caller, tenant_id: u32) -> Result<u32, Failure> {
        let id = self.ids.get_mut(&tenant_id).ok_or(Errno::ENOENT)?;
        id.caller = caller;
        if let Some(kernel_id) = id.kernel_id {
            return Ok(kernel_id);
        }
        let mut creation = id.creation.clone().ok_or(Errno::ENXIO)?;
        self.file.call(caller, &mut creation)?;
        let kernel_id = *id.kernel_id.insert(creation.response_u32());
        for option in id.options.values() {
            self.file
                .call(caller, &mut option.clone().with_id(kernel_id))?;
        }
        Ok(kernel_id)
    }

    fn binding(&self, kernel_id: u32) -> Result<Binding, Failure> {
        let mut query = CmCommand::blank(&QUERY_ROUTE).with_id(kernel_id);
        self.file.call(self.opener, &mut query)?;
        let route = &query.response;
        Ok(if ROUTE_PORT.read(route) == 0 {
            Binding::Unbound
        } else if self.manager.scope.has_device(ROUTE_DEVICE.read_u32(route)) {
            let source = route[ROUTE_SOURCE].to_vec();
            Binding::Granted { source }
        } else {
            Binding::Foreign
        })
    }

    /// Takes an id off a foreign device, and leaves it as if it had never been bound.
    fn unbind(&mut self, tenant_id: u32) {
        if let Some(kernel_id) = self
            .ids
            .get_mut(&tenant_id)
            .and_then(|id| id.kernel_id.take())
        {
            destroy_kernel_id(&*self.file, self.opener, kernel_id);
        }
    }

    /// Adds the cause to the kernel's bare answer to a bind or a resolution, if we know it.
    fn explain(&mut self, caller: Caller, errno: Errno) -> Failure {
        let reason = match errno.0 {
            libc::EACCES => {
                Some("the proxy lends no CAP_NET_BIND_SERVICE; use a port from 1024 up".to_owned())
            }
            libc::ENODEV
            | libc::EADDRNOTAVAIL
            | libc::ENETUNREACH
            | libc::EHOSTUNREACH
            | libc::ETIMEDOUT
                if !self.has_explained =>
            {
                self.has_explained = true;
                self.manager.scope.explain_missing_address(caller)
            }
            _ => None,
        };
        reason.map_or(errno.into(), |reason| Failure::explained(errno, reason))
    }

    fn report(&self, caller: Caller, operation: &'static str, failure: &Failure) {
        self.manager.grant.report(caller, NODE, operation, failure);
    }

    /// Returns how many of the group's events were delivered.
    pub fn leave(&mut self, caller: Caller, kernel_id: u32) -> Result<u32, Failure> {
        let tenant_id = self.groups.get(&kernel_id).ok_or(Errno::ENOENT)?.id;
        self.file.call(
            caller,
            &mut CmCommand::blank(&LEAVE_MCAST).with_id(kernel_id),
        )?;
        self.id(tenant_id)?.groups.remove(&kernel_id);
        self.pending
            .retain(|pending| pending.group != Some(kernel_id));
        Ok(self
            .groups
            .remove(&kernel_id)
            .map_or(0, |group| group.delivered))
    }

    /// Forgets an id, and any request to it that the tenant has not seen. Returns them, the id last.
    pub fn remove(&mut self, tenant_id: u32) -> Result<Vec<CmId>, Failure> {
        let id = self.ids.remove(&tenant_id).ok_or(Errno::ENOENT)?;
        for group in &id.groups {
            self.groups.remove(group);
        }
        let requests = self
            .take_pending(tenant_id)
            .into_iter()
            .filter_map(|pending| pending.request);
        let requests = requests.filter_map(|request| self.ids.remove(&request));
        Ok(requests.chain([id]).collect())
    }

    fn take_pending(&mut self, id: u32) -> Vec<PendingEvent> {
        let (taken, kept): (Vec<_>, _) =
            self.pending.drain(..).partition(|pending| pending.id == id);
        self.pending = kept.into();
        taken
    }

    /// Moves an id here, with its memberships and its events.
    pub fn adopt(
        &mut self,
        caller: Caller,
        from: &mut EventChannel,
        command: &CmCommand,
    ) -> Result<(), Failure> {
        let tenant_id = command.id();
        if self.ids.contains_key(&tenant_id) {
            return Err(Errno::EBUSY.into());
        }
        if let Some(kernel_id) = from.id(tenant_id)?.kernel_id {
            let old = from.file.descriptor().cast_unsigned().into();
            let mut sent = command.clone().with_id(kernel_id).with(MIGRATE_FD, old);
            self.file.call(caller, &mut sent)?;
        }
        let id = from.ids.remove(&tenant_id).ok_or(Errno::ENOENT)?;
        let groups = id
            .groups
            .iter()
            .filter_map(|group| from.groups.remove_entry(group));
        self.groups.extend(groups);
        self.ids.insert(tenant_id, id);
        self.pending.extend(from.take_pending(tenant_id));
        Ok(())
    }
}
