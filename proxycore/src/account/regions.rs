//! Registered memory: how many bytes each handle pins, and whether they were pinned for writing.
//!
//! A new handle comes back through the tenant's memory, so it is only a hint. A region is recorded under
//! the handle that the *kernel* shows to have its length and address and that no record has yet. Two
//! registrations that the kernel could not tell apart take turns. Of a dma-buf or of device memory, drivers
//! report what they like, so such a registration takes turns with every other.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::{Budget, Charge, Inventory};
use crate::policy::Resource;
use crate::schema::rules::{ACCESS_ON_DEMAND, ACCESS_WRITABLE};
use crate::schema::{Object, Role, objects};
use crate::{Call, Errno, Failure};

const CHANGES_TRANSLATION: u64 = 1;
const CHANGES_ACCESS: u64 = 1 << 2;

/// An object id and a handle.
type Key = (u16, u32);

/// What the kernel can tell a region by: for an MR of the caller's memory its length and I/O address.
type Looks = (u16, Option<(u64, u64)>);

#[derive(Clone, Copy, Default)]
struct Region {
    /// The size of the pages that it spans, if it is in the caller's memory.
    span: u64,
    access: u64,
    /// What it has been charged.
    pinned: u64,
    pinned_writable: bool,
}

impl Region {
    fn new(span: u64, access: u64) -> Region {
        let pinned = if access & ACCESS_ON_DEMAND == 0 {
            span
        } else {
            0
        };
        Region {
            span,
            access,
            pinned,
            pinned_writable: access & ACCESS_WRITABLE != 0,
        }
    }
}

pub(super) struct Regions {
    budget: Arc<Budget>,
    page_size: u64,
    state: Mutex<State>,
    turn_over: Condvar,
}

struct State {
    records: HashMap<Key, Region>,
    /// Everything charged. It exceeds the records' sum by regions whose handle was never found, as when
    /// a tenant guesses a handle and destroys it before its registration has returned.
    pinned: Charge,
    /// Handles that a call is working on.
    held: HashSet<Key>,
    registering: HashSet<Looks>,
    /// A region went unrecorded, and could be passed off as a later one. From now on nothing is recorded,
    /// and bytes come back only at close.
    lost_track: bool,
}

impl Regions {
    pub fn new(budget: &Arc<Budget>, page_size: u64) -> Regions {
        let state = State {
            records: HashMap::new(),
            pinned: budget.nothing(Resource::PinnedBytes),
            held: HashSet::new(),
            registering: HashSet::new(),
            lost_track: false,
        };
        Regions {
            budget: Arc::clone(budget),
            page_size,
            state: Mutex::new(state),
            turn_over: Condvar::new(),
        }
    }

    pub fn register(
        &self,
        inventory: Inventory<'_>,
        object: Object,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let value = |role| call.value(role).unwrap_or(0);
        let region = Region::new(self.span(call), value(Role::RegionAccess));
        let extent = (object == objects::MR && start_of(call).is_some())
            .then(|| (value(Role::RegionLength), value(Role::RegionIova)));
        let looks = (object.id, extent);
        let charge = self.budget.charge(Resource::PinnedBytes, region.pinned)?;

        self.await_turn(looks);
        let result = inventory.file.call(inventory.caller, call);
        if result
            .as_ref()
            .err()
            .is_none_or(Failure::may_have_committed)
        {
            let hint = call
                .value(Role::NewHandle)
                .filter(|_| result.is_ok() && object == objects::MR);
            self.state.lock().pinned.absorb(charge);
            let may_exist = self.record(inventory, object, extent, hint, region);
            if !may_exist && result.is_err() {
                self.state.lock().pinned.release(region.pinned);
            }
        }
        self.state.lock().registering.remove(&looks);
        self.turn_over.notify_all();
        result
    }

    fn await_turn(&self, looks: Looks) {
        let faceless = (looks.0, None);
        let mut state = self.state.lock();
        self.turn_over.wait_while(&mut state, |state| {
            state.registering.contains(&faceless) || !state.registering.insert(looks)
        });
        // It has shut out newcomers, and now outwaits those that came before it.
        self.turn_over.wait_while(&mut state, |state| {
            let is_rival = |other: &Looks| other.0 == looks.0 && *other != looks;
            looks == faceless && state.registering.iter().any(is_rival)
        });
    }

    /// Finds the new region's handle and records it. False if the kernel has no such region.
    fn record(
        &self,
        inventory: Inventory<'_>,
        object: Object,
        extent: Option<(u64, u64)>,
        hint: Option<u64>,
        region: Region,
    ) -> bool {
        let claim = |handle: u32| {
            self.holding((object.id, handle), |record| {
                let shows = |shown| extent.is_none_or(|extent| extent == shown);
                let fits = record.is_none()
                    && (object != objects::MR || inventory.extent(handle).is_some_and(shows));
                let recorded = fits && !self.state.lock().lost_track;
                (if recorded { Some(region) } else { record }, fits)
            })
        };
        if hint.is_some_and(|handle| claim(handle as u32)) {
            return true;
        }
        let Some(mut handles) = inventory.handles(object) else {
            self.state.lock().lost_track = true;
            return true;
        };
        let state = self.state.lock();
        // A held one may belong to a region that is being destroyed, and have been given to ours since.
        handles.retain(|handle| {
            let key = (object.id, *handle);
            state.held.contains(&key) || !state.records.contains_key(&key)
        });
        drop(state);
        handles.into_iter().any(claim)
    }

    pub fn destroy(
        &self,
        inventory: Inventory<'_>,
        object: Object,
        call: &mut Call,
    ) -> Result<(), Failure> {
        self.holding((object.id, subject(call)?), |record| {
            match inventory.file.call(inventory.caller, call) {
                Ok(()) => {
                    self.state
                        .lock()
                        .pinned
                        .release(record.unwrap_or_default().pinned);
                    (None, Ok(()))
                }
                failed => (record, failed),
            }
        })
    }

    pub fn reregister(&self, inventory: Inventory<'_>, call: &mut Call) -> Result<(), Failure> {
        self.holding((objects::MR.id, subject(call)?), |record| {
            let old = record.unwrap_or_default();
            let (new, charge) = match self.plan(old, call) {
                Ok(plan) => plan,
                Err(failure) => return (record, Err(failure)),
            };
            let result = inventory.file.call(inventory.caller, call);
            let outcome = match &result {
                Ok(()) => new,
                Err(failure) if failure.may_have_committed() => Region {
                    span: old.span.max(new.span),
                    access: old.access & new.access,
                    pinned: old.pinned.max(new.pinned),
                    pinned_writable: old.pinned_writable && new.pinned_writable,
                },
                Err(_) => return (record, result),
            };
            let mut state = self.state.lock();
            state.pinned.absorb(charge);
            state
                .pinned
                .release(old.pinned.saturating_sub(outcome.pinned));
            // It was changed before its registration could record it, and now looks like another.
            state.lost_track |= record.is_none();
            (record.map(|_| outcome), result)
        })
    }

    /// What a region will be after a re-registration, and the charge for its growth.
    fn plan(&self, old: Region, call: &Call) -> Result<(Region, Charge), Failure> {
        let changes = call.value(Role::RegionChanges).unwrap_or(0);
        let access = call
            .value(Role::RegionAccess)
            .filter(|_| changes & CHANGES_ACCESS != 0)
            .unwrap_or(old.access);
        let new = if changes & CHANGES_TRANSLATION != 0 {
            Region::new(self.span(call), access)
        } else if changes & CHANGES_ACCESS != 0
            && access & ACCESS_WRITABLE != 0
            && !old.pinned_writable
        {
            // Some drivers would keep the pages and only change the rights: a way to write to the window.
            let reason = "a region registered without write access cannot be given it in place; register it again";
            return Err(Failure::refused(Errno::EACCES, reason));
        } else {
            // Giving up write access is final: a driver may pin the address again, whatever is mapped there.
            let new = Region::new(old.span, access);
            Region {
                // Pages stay pinned even if the region is now called on-demand.
                pinned: old.pinned.max(new.pinned),
                pinned_writable: old.pinned_writable && new.pinned_writable,
                ..new
            }
        };
        Ok((
            new,
            self.budget
                .charge(Resource::PinnedBytes, new.pinned.saturating_sub(old.pinned))?,
        ))
    }

    /// Runs `work` with the handle to itself. It gets the handle's record, and returns the new one.
    fn holding<T>(&self, key: Key, work: impl FnOnce(Option<Region>) -> (Option<Region>, T)) -> T {
        let mut state = self.state.lock();
        self.turn_over
            .wait_while(&mut state, |state| !state.held.insert(key));
        let record = state.records.get(&key).copied();
        drop(state);

        let (record, result) = work(record);

        let mut state = self.state.lock();
        match record {
            Some(record) => state.records.insert(key, record),
            None => state.records.remove(&key),
        };
        state.held.remove(&key);
        self.turn_over.notify_all();
        result
    }

    /// The size of the pages that the call names, as the kernel will count them.
    fn span(&self, call: &Call) -> u64 {
        let Some(start) = start_of(call) else {
            return 0;
        };
        let length = call.value(Role::RegionLength).unwrap_or(0);
        // The kernel refuses a range that wraps, so it pins nothing.
        let end = start
            .checked_add(length)
            .and_then(|end| end.checked_next_multiple_of(self.page_size));
        end.map_or(0, |end| end - (start - start % self.page_size))
    }
}

/// The address in the caller's memory. Beside a descriptor it is an offset into that.
fn start_of(call: &Call) -> Option<u64> {
    call.value(Role::RegionStart)
        .filter(|_| call.find(Role::Descriptor).is_none())
}

fn subject(call: &Call) -> Result<u32, Failure> {
    // A method carries 64 bits, and the kernel knows no handle above 32.
    u32::try_from(call.value(Role::Subject).unwrap_or(0)).map_err(|_| Errno::ENOENT.into())
}
