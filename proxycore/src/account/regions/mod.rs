//! Regions and queue buffers: how many bytes each handle pins, and whether they were pinned for writing.
//!
//! A new handle comes back through the tenant's memory, so it is only a hint. A region is recorded under
//! the handle that the *kernel* shows to have its length and address and that no record has yet. Two
//! registrations that the kernel could not tell apart take turns. Of a dma-buf or of device memory, drivers
//! report what they like, so such a registration takes turns with every other.

mod queues;
mod reregistration;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::revoked::{Named, Revoked};
use super::watches::{Watched, Watches};
use super::{Budget, Charge, Inventory, Owner, Watcher};
use crate::policy::Resource;
use crate::schema::rules::{ACCESS_ON_DEMAND, ACCESS_WRITABLE};
use crate::schema::{Effect, Object, Role, objects};
use crate::{Call, Errno, Failure};

/// An object id and a handle.
pub(super) type Key = (u16, u32);

/// What the kernel can tell a region by: for an MR of the caller's memory its length and I/O address.
type Looks = (u16, Option<(u64, u64)>);

#[derive(Clone, Copy, Default)]
struct Region {
    /// The size of the pages that it spans, if it is in the caller's memory. Of a queue, its own buffer's.
    span: u64,
    access: u64,
    /// What it has been charged.
    pinned: u64,
    pinned_writable: bool,
    /// Under gVisor, the program whose memory it is.
    program: Option<u64>,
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
            program: None,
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
    watches: Watches,
    revoked: Revoked,
}

impl Regions {
    pub fn new(budget: &Arc<Budget>, page_size: u64) -> Regions {
        let state = State {
            records: HashMap::new(),
            pinned: budget.nothing(Resource::PinnedBytes),
            held: HashSet::new(),
            registering: HashSet::new(),
            lost_track: false,
            watches: Watches::default(),
            revoked: Revoked::default(),
        };
        Regions {
            budget: Arc::clone(budget),
            page_size,
            state: Mutex::new(state),
            turn_over: Condvar::new(),
        }
    }

    /// Makes a region.
    pub fn register(
        &self,
        inventory: Inventory<'_>,
        watcher: Watcher<'_>,
        object: Object,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let value = |role| call.value(role).unwrap_or(0);
        let pages = self.region_pages(call);
        let region = Region {
            program: inventory.caller.program,
            ..Region::new(size_of_all(&pages), value(Role::RegionAccess))
        };
        let extent = (object == objects::MR && start_of(call).is_some())
            .then(|| (value(Role::RegionLength), value(Role::RegionIova)));
        let charge = self.budget.charge(Resource::PinnedBytes, region.pinned)?;
        let watches = Watched::start(watcher, &pages)?;
        self.create(inventory, call, (object, extent), region, charge, watches)
    }

    /// Makes an object that pins memory, and records it under the handle that the kernel shows.
    fn create(
        &self,
        inventory: Inventory<'_>,
        call: &mut Call,
        (object, extent): (Object, Option<(u64, u64)>),
        region: Region,
        charge: Charge,
        watches: Vec<Watched>,
    ) -> Result<(), Failure> {
        let looks = (object.id, extent);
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
            let mut watches = Some(watches);
            let may_exist =
                self.record(inventory, object, extent, hint, region, |state, handle| {
                    let key = (object.id, handle);
                    state
                        .watches
                        .add(Some(key), watches.take().unwrap_or_default());
                    if object == objects::MR {
                        let name = state.revoked.name(handle);
                        if name != handle {
                            call.set(Role::NewHandle, name.into());
                        }
                    }
                });
            let mut state = self.state.lock();
            if may_exist || result.is_ok() {
                state.watches.add(None, watches.unwrap_or_default());
            } else {
                state.pinned.release(region.pinned);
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

    /// Finds the new region's handle and records it, which `on_record` is told. False if the kernel has no
    /// such region.
    fn record(
        &self,
        inventory: Inventory<'_>,
        object: Object,
        extent: Option<(u64, u64)>,
        hint: Option<u64>,
        region: Region,
        mut on_record: impl FnMut(&mut State, u32),
    ) -> bool {
        let mut claim = |handle: u32| {
            self.holding((object.id, handle), |record| {
                let shows = |shown| extent.is_none_or(|extent| extent == shown);
                let fits = record.is_none()
                    && (object != objects::MR || inventory.extent(handle).is_some_and(shows));
                let mut state = self.state.lock();
                let recorded = fits && !state.lost_track;
                if recorded {
                    on_record(&mut state, handle);
                }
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
        let key = (object.id, subject(call)?);
        self.holding(key, |record| {
            match inventory.file.call(inventory.caller, call) {
                Ok(()) => {
                    let mut state = self.state.lock();
                    state.pinned.release(record.unwrap_or_default().pinned);
                    state.watches.remove(key);
                    if object == objects::MR {
                        state.revoked.forget(key.1);
                    }
                    (None, Ok(()))
                }
                failed => (record, failed),
            }
        })
    }

    /// Deregisters the region that owns lost pages, unless it has gone. `take_charge` gives what it counts
    /// as. Returns how many bytes were unpinned, or `None` if only closing the file will unpin them.
    pub fn revoke(
        &self,
        inventory: Inventory<'_>,
        owner: &Owner,
        take_charge: impl FnOnce() -> Charge,
    ) -> Option<u64> {
        let key = *owner.get()?;
        self.holding(key, |record| {
            if !self.state.lock().watches.is_held_by(key, owner) {
                return (record, Some(0));
            }
            if key.0 != objects::MR.id || inventory.deregister(key.1).is_err() {
                return (record, None);
            }
            let (pinned, charge) = (record.unwrap_or_default().pinned, take_charge());
            let mut state = self.state.lock();
            state.pinned.release(pinned);
            state.watches.remove(key);
            state.revoked.revoke(key.1, charge);
            (None, Some(pinned))
        })
    }

    /// Replaces the program's handle for a region with the kernel's. False if the call needs no kernel:
    /// it deregisters a region that was revoked.
    pub fn translate(&self, call: &mut Call) -> Result<bool, Failure> {
        let effect = call.routing().effect;
        let destroys = effect == Effect::Destroys(objects::MR);
        let is_about_region =
            destroys || effect == Effect::Reregisters || call.method.object == objects::MR;
        if !is_about_region || call.find(Role::Subject).is_none() {
            return Ok(true);
        }
        let (name, revoked) = (subject(call)?, &mut self.state.lock().revoked);
        match revoked.look_up(name) {
            Named::Region(handle) => call.set(Role::Subject, handle.into()),
            Named::Revoked if destroys => {
                revoked.release(name);
                return Ok(false);
            }
            Named::Revoked => {
                let reason = "the region was revoked when its memory was unmapped; deregister it, and register anew";
                return Err(Failure::invalid(reason));
            }
        }
        Ok(true)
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

    /// The pages of the caller's memory that a registration names, if any.
    fn region_pages(&self, call: &Call) -> Vec<Range<u64>> {
        let length = call.value(Role::RegionLength).unwrap_or(0);
        self.pages(start_of(call).map(|start| (start, length)))
    }

    /// Rounds buffers to whole pages. The kernel refuses a range that wraps, so that pins nothing.
    fn pages(&self, buffers: impl IntoIterator<Item = (u64, u64)>) -> Vec<Range<u64>> {
        let rounded = |(start, length): (u64, u64)| {
            let end = start.checked_add(length)?;
            Some(start - start % self.page_size..end.checked_next_multiple_of(self.page_size)?)
        };
        let all = buffers.into_iter().filter_map(rounded);
        all.filter(|pages| !pages.is_empty()).collect()
    }
}

fn size_of_all(pages: &[Range<u64>]) -> u64 {
    let sizes = pages.iter().map(|pages| pages.end - pages.start);
    sizes.fold(0, u64::saturating_add)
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
