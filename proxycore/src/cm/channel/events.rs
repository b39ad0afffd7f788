//! Filters rdma_cm events on their way from the kernel to the tenant, the sandbox's untrusted code.
//!
//! Events from foreign devices, those that the sandbox was not granted, are dropped or turned into
//! errors. A file must not poll as readable for an event that the tenant will never get, so the
//! next event is taken from the kernel and checked in advance. The rest stay in the kernel, where a
//! listener's backlog bounds them.

use super::{Binding, EventChannel, PendingEvent, destroy_kernel_id, foreign_device};
use crate::cm::CmCommand;
use crate::cm::event::{
    ADDR_ERROR, ADDR_RESOLVED, CONNECT_REQUEST, CmEvent, ID, KIND, MULTICAST_ERROR, MULTICAST_JOIN,
    STATUS, UID,
};
use crate::cm::operations::GET_EVENT;
use crate::{Errno, Failure};

impl EventChannel {
    /// Whether the tenant has an event to read. If none is pending, this takes events from the
    /// kernel until one passes the filter. Any error from the kernel counts as no event.
    pub fn has_event(&mut self) -> bool {
        while self.pending.is_empty() {
            let mut next = CmCommand::blank(&GET_EVENT);
            if self.file.call(self.opener, &mut next).is_err() {
                return false;
            }
            let visible = self.filter_event(CmEvent(next.response));
            self.pending.extend(visible);
        }
        true
    }

    /// Removes the next event, and counts it as delivered.
    pub fn take_event(&mut self) -> Option<PendingEvent> {
        self.has_event();
        let pending = self.pending.pop_front()?;
        self.count(&pending, 1);
        Some(pending)
    }

    /// Undoes [`EventChannel::take_event`] for an event that could not be copied to the tenant. The
    /// event is dropped if its id has gone meanwhile.
    pub fn put_back(&mut self, pending: PendingEvent) {
        if self.ids.contains_key(&pending.id) {
            self.count(&pending, -1);
            self.pending.push_front(pending);
        }
    }

    /// Adds `change` to the count of delivered events of the event's id, and of its membership.
    fn count(&mut self, pending: &PendingEvent, change: i32) {
        if let Some(id) = self.ids.get_mut(&pending.id) {
            id.delivered = id.delivered.wrapping_add_signed(change);
            if pending.group.is_none() {
                id.unread = id.unread.saturating_add_signed(-change);
            }
        }
        if let Some(group) = pending.group.and_then(|group| self.groups.get_mut(&group)) {
            group.delivered = group.delivered.wrapping_add_signed(change);
        }
    }

    /// Translates an event of the kernel's into the tenant's numbers. Returns `None` if the tenant
    /// is not to see it.
    fn filter_event(&mut self, mut event: CmEvent) -> Option<PendingEvent> {
        // A uid is a value that the kernel returns in each event. The one that we gave it, for an
        // id and for its memberships, is the tenant's number for the id.
        let (id, kernel_id) = (UID.read_u32(&event.0), ID.read_u32(&event.0));
        let mut uid = self.ids.get(&id).map(|id| id.uid);
        let (mut group, mut request) = (None, None);
        match event.get(KIND) {
            CONNECT_REQUEST => request = Some(self.admit_request(id, kernel_id)?),
            MULTICAST_JOIN | MULTICAST_ERROR => {
                uid = Some(self.groups.get(&kernel_id)?.uid);
                group = Some(kernel_id);
            }
            ADDR_RESOLVED | ADDR_ERROR => self.check_resolution(id, kernel_id, &mut event),
            _ => {}
        }
        // Like the kernel, report nothing about an id that the tenant has given no uid. Multicast
        // events and connection requests are reported regardless.
        let uid = uid.filter(|uid| *uid != 0 || group.or(request).is_some())?;
        event.set(UID, uid);
        event.set(ID, group.or(request).unwrap_or(id).into());
        Some(PendingEvent {
            event,
            id,
            group,
            request,
        })
    }

    /// Gives a connection request an id of the tenant's, if it came through a granted device and
    /// the limit allows. Otherwise it is destroyed, which rejects it. The check is needed because a
    /// wildcard listener listens on every device of the host.
    fn admit_request(&mut self, listener: u32, kernel_id: u32) -> Option<u32> {
        let caller = self.ids.get(&listener).map(|id| id.caller);
        let admitted = match (caller, self.binding(kernel_id)) {
            (Some(caller), Ok(Binding::Granted { .. })) => self
                .add(caller, Some(kernel_id))
                .map(|(tenant_id, _)| tenant_id),
            (Some(_), Ok(_)) => Err(Failure::refused(
                Errno::ENODEV,
                "a peer called through a device outside the grant, and was rejected",
            )),
            _ => Err(Errno::ENOENT.into()),
        };
        if let Err(failure) = &admitted {
            self.report(caller.unwrap_or(self.opener), "CONNECT_REQUEST", failure);
            destroy_kernel_id(&*self.file, self.opener, kernel_id);
        }
        admitted.ok()
    }

    /// Turns an address resolution that ended on a foreign device into an error, as if no device
    /// had the route. For one that really failed, it logs the cause if that is known.
    fn check_resolution(&mut self, id: u32, kernel_id: u32, event: &mut CmEvent) {
        let Some(caller) = self.ids.get(&id).map(|id| id.caller) else {
            return;
        };
        if matches!(self.binding(kernel_id), Ok(Binding::Foreign)) {
            self.unbind(id);
            event.0.fill(0);
            event.set(KIND, ADDR_ERROR);
            event.set(STATUS, (-libc::ENODEV).cast_unsigned().into());
            self.report(caller, "RESOLVE_ADDR", &foreign_device());
        } else if event.get(KIND) == ADDR_ERROR {
            let failure = self.explain(caller, Errno(STATUS.read_i32(&event.0).wrapping_neg()));
            self.report(caller, "RESOLVE_ADDR", &failure);
        }
    }
}
