//! The ids, multicast memberships and pending events of one open `rdma_cm` file.
//!
//! An id is rdma_cm's counterpart of a socket. The tenant, the sandbox's untrusted code, knows it
//! by a number of ours (`tenant_id`), not by the kernel's (`kernel_id`). So it cannot name a
//! connection request that has not been checked yet. It also lets us replace the kernel's id, which
//! is the only way to undo a bind to a foreign device, one outside the grant (the devices that the
//! sandbox was given).

mod commands;
mod events;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use super::event::CmEvent;
use super::operations::{DESTROY_ID, LEAVE_MCAST, QUERY_ROUTE};
use super::{CmCommand, CmHostFile, ConnectionManager, NODE};
use crate::policy::Resource;
use crate::schema::Field;
use crate::{Caller, Charge, Errno, Failure};

/// The port's offset and size in `struct rdma_ucm_query_route_resp`. It is 0 for an id with no
/// device.
const ROUTE_PORT: Field = Field::new("port_num", 196, 1);
/// The kernel's index for the device, in the same struct.
const ROUTE_DEVICE: Field = Field::new("ibdev_index", 200, 4);
/// Where the id's own GID lies in the same struct.
const ROUTE_SOURCE: std::ops::Range<usize> = 24..40;

/// The state of one open `rdma_cm` file, which librdmacm calls an event channel.
pub(super) struct EventChannel {
    manager: Arc<ConnectionManager>,
    /// The open file of the host's real `rdma_cm`, to which commands go.
    pub file: Arc<dyn CmHostFile>,
    /// The thread that opened the file, on whose behalf the proxy's own commands are made.
    opener: Caller,
    /// The ids, by the tenant's number.
    pub ids: HashMap<u32, CmId>,
    /// The multicast memberships, by the kernel's number, which the tenant uses too.
    groups: HashMap<u32, Membership>,
    /// The events that have been taken from the kernel and checked, but not yet read by the tenant.
    pending: VecDeque<PendingEvent>,
    /// Whether a missing address has been looked into. That is slow, and libraries try every
    /// address that they find, so it is done once for each file.
    has_explained: bool,
}

/// One rdma_cm id of the tenant.
pub(super) struct CmId {
    /// The kernel's number. An id that was taken off a foreign device has none until it is next
    /// used.
    pub kernel_id: Option<u32>,
    /// The tenant's own value for the id, which comes back in events.
    uid: u64,
    /// How many of its events the tenant has read. librdmacm waits for that many to be acknowledged
    /// before it frees the id.
    pub delivered: u32,
    /// How many of its commands ended in an event that the tenant has not read.
    unread: u32,
    /// The thread that last used it.
    caller: Caller,
    /// The `CREATE_ID` that makes the kernel's id again. An id from a connection request has none.
    creation: Option<Box<CmCommand>>,
    /// The options to set again on a new kernel id, by level and name.
    options: BTreeMap<(u64, u64), CmCommand>,
    /// The numbers of its multicast memberships.
    groups: BTreeSet<u32>,
    _charge: Charge,
}

/// An id's membership of a multicast group.
struct Membership {
    /// The tenant's number for the id that joined.
    id: u32,
    /// The tenant's own value for the membership, which comes back in its events.
    uid: u64,
    delivered: u32,
    _charge: Charge,
}

/// An event that the tenant may read, with the kernel's numbers replaced by the tenant's.
pub(super) struct PendingEvent {
    pub event: CmEvent,
    /// The id that the event counts against. For a connection request that is the listener.
    id: u32,
    /// The membership, for a multicast event.
    group: Option<u32>,
    /// The new id, for a connection request.
    request: Option<u32>,
}

/// The device that an id is bound to.
enum Binding {
    /// It has no device yet.
    Unbound,
    /// A device of the grant. `source` is the id's own GID.
    Granted { source: Vec<u8> },
    /// A device outside the grant.
    Foreign,
}

/// The refusal for an id on a device outside the grant.
fn foreign_device() -> Failure {
    let reason =
        "the address leads to a device outside the grant; use an address of a granted device";
    Failure::refused(Errno::ENODEV, reason)
}

/// Destroys one of the kernel's ids. The kernel may wait for the peer.
pub(super) fn destroy_kernel_id(file: &dyn CmHostFile, caller: Caller, kernel_id: u32) {
    // This fails only for an id of another file, which is destroyed when that file is closed.
    let mut command = CmCommand::blank(&DESTROY_ID).with_id(kernel_id);
    let _ = file.call(caller, &mut command);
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

    /// Counts one id or membership against the policy's limit on `cm_ids`, until the result is
    /// dropped.
    fn charge(&self) -> Result<Charge, Failure> {
        self.manager.grant.budget.charge(Resource::CmIds, 1)
    }

    /// Charges and stores a new id. Returns the tenant's number for it, and the entry.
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
        // Our number is the kernel's uid for the id, and the kernel drops the events of an id whose
        // uid is 0.
        while tenant_id == 0 || self.ids.contains_key(&tenant_id) {
            tenant_id = self.manager.next_id();
        }
        Ok((tenant_id, self.ids.entry(tenant_id).or_insert(id)))
    }

    /// Looks an id up by the tenant's number.
    pub fn id(&mut self, tenant_id: u32) -> Result<&mut CmId, Failure> {
        Ok(self.ids.get_mut(&tenant_id).ok_or(Errno::ENOENT)?)
    }

    /// Runs `CREATE_ID`, and puts the tenant's number in the response.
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

    /// Returns the kernel's number for an id. If it has none, a kernel id is made, and the saved
    /// options are set on it.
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

    /// Asks the kernel which device an id is bound to.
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

    /// Takes an id off a foreign device by destroying the kernel's id. To the tenant it is then as
    /// if it had never been bound.
    fn unbind(&mut self, tenant_id: u32) {
        if let Some(id) = self.ids.get_mut(&tenant_id)
            && let Some(kernel_id) = id.kernel_id.take()
        {
            destroy_kernel_id(&*self.file, self.opener, kernel_id);
        }
    }

    /// Adds the cause, if we know it, to the kernel's error for a bind or a resolution.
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

    /// Runs `LEAVE_MCAST`, and returns how many of the membership's events were delivered.
    pub fn leave(&mut self, caller: Caller, kernel_id: u32) -> Result<u32, Failure> {
        let tenant_id = self.groups.get(&kernel_id).ok_or(Errno::ENOENT)?.id;
        let mut command = CmCommand::blank(&LEAVE_MCAST).with_id(kernel_id);
        self.file.call(caller, &mut command)?;
        self.id(tenant_id)?.groups.remove(&kernel_id);
        self.pending
            .retain(|pending| pending.group != Some(kernel_id));
        let group = self.groups.remove(&kernel_id);
        Ok(group.map_or(0, |group| group.delivered))
    }

    /// Removes an id, and any connection request to it that the tenant has not seen. Returns them,
    /// with the id last, so that the kernel's ids can then be destroyed.
    pub fn remove(&mut self, tenant_id: u32) -> Result<Vec<CmId>, Failure> {
        let id = self.ids.remove(&tenant_id).ok_or(Errno::ENOENT)?;
        for group in &id.groups {
            self.groups.remove(group);
        }
        let events = self.take_pending(tenant_id).into_iter();
        let requests = events.filter_map(|pending| self.ids.remove(&pending.request?));
        Ok(requests.chain([id]).collect())
    }

    /// Removes and returns the pending events of an id.
    fn take_pending(&mut self, id: u32) -> Vec<PendingEvent> {
        let (taken, kept): (Vec<_>, _) =
            self.pending.drain(..).partition(|pending| pending.id == id);
        self.pending = kept.into();
        taken
    }

    /// Runs `MIGRATE_ID`: moves an id here from another file, with its memberships and its events.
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
            self.file.call(
                caller,
                &mut CmCommand::migration(kernel_id, from.file.descriptor()),
            )?;
        }
        let id = from.ids.remove(&tenant_id).ok_or(Errno::ENOENT)?;
        for group in &id.groups {
            self.groups.extend(from.groups.remove_entry(group));
        }
        self.ids.insert(tenant_id, id);
        self.pending.extend(from.take_pending(tenant_id));
        Ok(())
    }
}
