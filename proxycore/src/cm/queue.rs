//! Events, on their way from the kernel to the tenant.
//!
//! A file must not poll as readable for an event that the tenant will never get, so the next one is taken
//! from the kernel and judged beforehand. The rest stay there, where a listener's backlog bounds them.

use super::Command;
use super::channel::{Channel, Place, destroy, foreign};
use super::event::{
    ADDR_ERROR, ADDR_RESOLVED, CONNECT_REQUEST, Event, ID, KIND, MULTICAST_ERROR, MULTICAST_JOIN,
    STATUS, UID,
};
use super::operations::GET_EVENT;
use crate::{Errno, Failure};

/// An event in the tenant's terms.
pub(super) struct Held {
    pub event: Event,
    /// The id that it counts against.
    pub id: u32,
    pub group: Option<u32>,
    /// The new id of a connection request.
    pub request: Option<u32>,
}

impl Channel {
    pub fn has_event(&mut self) -> bool {
        while self.held.is_empty() {
            let mut next = Command::blank(&GET_EVENT);
            if self.file.call(self.opener, &mut next).is_err() {
                return false;
            }
            let judged = self.judge(Event(next.response));
            self.held.extend(judged);
        }
        true
    }

    /// Counts the next event as delivered.
    pub fn take_event(&mut self) -> Option<Held> {
        self.has_event();
        let held = self.held.pop_front()?;
        self.count(&held, 1);
        Some(held)
    }

    /// The tenant's buffer was bad.
    pub fn put_back(&mut self, held: Held) {
        if self.ids.contains_key(&held.id) {
            self.count(&held, -1);
            self.held.push_front(held);
        }
    }

    pub fn take_held(&mut self, id: u32) -> Vec<Held> {
        let (taken, kept): (Vec<_>, _) = self.held.drain(..).partition(|held| held.id == id);
        self.held = kept.into();
        taken
    }

    fn count(&mut self, held: &Held, change: i32) {
        if let Some(id) = self.ids.get_mut(&held.id).filter(|_| held.group.is_none()) {
            id.unread = id.unread.saturating_add_signed(-change);
        }
        let of_id = self.ids.get_mut(&held.id).map(|id| &mut id.delivered);
        let group = held.group.and_then(|number| self.groups.get_mut(&number));
        for delivered in of_id
            .into_iter()
            .chain(group.map(|group| &mut group.delivered))
        {
            *delivered = delivered.wrapping_add_signed(change);
        }
    }

    /// `None` if the tenant is not to see it.
    fn judge(&mut self, mut event: Event) -> Option<Held> {
        // The kernel's uid for an id, and for its memberships, is the tenant's number for the id.
        let (id, number) = (event.get(UID) as u32, event.get(ID) as u32);
        let mut uid = self.ids.get(&id).map(|id| id.uid);
        let (mut group, mut request) = (None, None);
        match event.get(KIND) {
            CONNECT_REQUEST => request = Some(self.admit_request(id, number)?),
            MULTICAST_JOIN | MULTICAST_ERROR => {
                uid = Some(self.groups.get(&number)?.uid);
                group = Some(number);
            }
            ADDR_RESOLVED | ADDR_ERROR => self.judge_resolution(id, number, &mut event),
            _ => {}
        }
        // As the kernel does, tell nothing about an id that the tenant has given no uid.
        event.set(
            UID,
            uid.filter(|uid| *uid != 0 || group.or(request).is_some())?,
        );
        event.set(ID, group.or(request).unwrap_or(id).into());
        Some(Held {
            event,
            id,
            group,
            request,
        })
    }

    /// A wildcard listener listens on every device of the host. Destroying a request rejects it.
    fn admit_request(&mut self, listener: u32, number: u32) -> Option<u32> {
        let caller = self.ids.get(&listener).map(|id| id.caller);
        let admitted = match (caller, self.place(number)) {
            (Some(caller), Ok(Place::Granted { .. })) => {
                self.add(caller, Some(number)).map(|(name, _)| name)
            }
            (Some(_), Ok(_)) => Err(Failure::refused(
                Errno::ENODEV,
                "a peer called through a device outside the grant, and was rejected",
            )),
            _ => Err(Errno::ENOENT.into()),
        };
        if let Err(failure) = &admitted {
            self.report(caller.unwrap_or(self.opener), "CONNECT_REQUEST", failure);
            destroy(&*self.file, self.opener, number);
        }
        admitted.ok()
    }

    /// One that ended on a foreign device fails as if no device had the route.
    fn judge_resolution(&mut self, id: u32, number: u32, event: &mut Event) {
        let Some(caller) = self.ids.get(&id).map(|id| id.caller) else {
            return;
        };
        if matches!(self.place(number), Ok(Place::Foreign)) {
            self.evict(id);
            event.0.fill(0);
            event.set(KIND, ADDR_ERROR);
            event.set(STATUS, -libc::ENODEV as u64);
            self.report(caller, "RESOLVE_ADDR", &foreign());
        } else if event.get(KIND) == ADDR_ERROR {
            let failure = self.explain(caller, Errno((event.get(STATUS) as i32).wrapping_neg()));
            self.report(caller, "RESOLVE_ADDR", &failure);
        }
    }
}
