//! Regions and queue buffers: how many bytes each handle pins, and whether they were pinned for writing.
//!
//! A new handle comes back through the tenant's memory, so it is only a hint. A region is recorded under
//! the handle that the *kernel* shows to have its length and address and that no record has yet. Two
//! registrations that the kernel could not tell apart take turns. Of a dma-buf or of device memory, drivers
//! report what they like, so such a registration takes turns with every other.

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

const CHANGES_TRANSLATION: u64 = 1;
const CHANGES_ACCESS: u64 = 1 << 2;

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

    /// Makes a queue, or any other object that is no region.
    pub fn create_queue(
        &self,
        inventory: Inventory<'_>,
        watcher: Watcher<'_>,
        object: Object,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let pages = self.queue_pages(call);
        // A new queue is known by being the only one without a record, so all of its kind must have one.
        let is_recorded = [objects::CQ, objects::QP, objects::SRQ, objects::WQ].contains(&object)
            && inventory
                .driver
                .data
                .iter()
                .any(|data| data.buffers.is_some());
        if pages.is_empty() && !is_recorded {
            return inventory.file.call(inventory.caller, call);
        }
        // A resize replaces the first buffer of the driver's request. Attributes name theirs in any order.
        let has_buffer_attr = call.find(Role::Length).is_some();
        let queue = Region {
            span: size_of_all(&pages[..pages.len().min((!has_buffer_attr).into())]),
            pinned: size_of_all(&pages),
            ..Region::default()
        };
        let charge = self.budget.charge(Resource::PinnedBytes, queue.pinned)?;
        let watches = Watched::start(watcher, &pages)?;
        // Finding the handle takes a list of all. Where a false one could gain nothing, the hint will do.
        let must_be_sure = inventory.caller.program.is_some()
            || self.budget.limits().set(Resource::PinnedBytes).is_some();
        if is_recorded && must_be_sure {
            return self.create(inventory, call, (object, None), queue, charge, watches);
        }
        let result = inventory.file.call(inventory.caller, call);
        if result
            .as_ref()
            .err()
            .is_none_or(Failure::may_have_committed)
        {
            let mut state = self.state.lock();
            state.pinned.absorb(charge);
            state.watches.add(None, watches);
            drop(state);
            let hint = call.value(Role::NewHandle).filter(|_| result.is_ok());
            if let Some(handle) = hint.filter(|_| !must_be_sure) {
                self.holding((object.id, handle as u32), |record| {
                    (record.or(Some(queue)), ())
                });
            }
        }
        result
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
        let effect = call.conduct().effect;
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

    /// Gives a queue a new buffer. The kernel unpins the old one only if it succeeds.
    pub fn resize(
        &self,
        inventory: Inventory<'_>,
        watcher: Watcher<'_>,
        object: Object,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let (key, pages) = ((object.id, subject(call)?), self.queue_pages(call));
        let span = size_of_all(&pages);
        let charge = self.budget.charge(Resource::PinnedBytes, span)?;
        let watches = Watched::start(watcher, &pages)?;
        self.holding(key, |record| {
            let result = inventory.file.call(inventory.caller, call);
            if result
                .as_ref()
                .is_err_and(|failure| !failure.may_have_committed())
            {
                return (record, result);
            }
            let mut state = self.state.lock();
            state.pinned.absorb(charge);
            let Some(old) = record.filter(|_| result.is_ok()) else {
                state.watches.add(None, watches);
                return (record, result);
            };
            state.pinned.release(old.span);
            if old.span != 0 {
                state.watches.remove_first(key);
            }
            state.watches.add(Some(key), watches);
            let pinned = old.pinned - old.span + span;
            (
                Some(Region {
                    span,
                    pinned,
                    ..old
                }),
                result,
            )
        })
    }

    pub fn reregister(
        &self,
        inventory: Inventory<'_>,
        watcher: Watcher<'_>,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let key = (objects::MR.id, subject(call)?);
        let moves = call.value(Role::RegionChanges).unwrap_or(0) & CHANGES_TRANSLATION != 0;
        let pages = if moves {
            self.region_pages(call)
        } else {
            Vec::new()
        };
        let (program, watches) = (inventory.caller.program, Watched::start(watcher, &pages)?);
        self.holding(key, |record| {
            let old = record.unwrap_or_default();
            // A driver may pin the same addresses again, in the caller, where nobody would watch them.
            if !moves && program.is_some() && old.program != program {
                let reason =
                    "under gVisor only the process that registered a region can change it in place";
                return (record, Err(Failure::invalid(reason)));
            }
            let (new, charge) = match self.plan(old, call) {
                Ok((new, charge)) => (Region { program, ..new }, charge),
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
                    program: old.program.filter(|_| old.program == program),
                },
                Err(_) => return (record, result),
            };
            let mut state = self.state.lock();
            state.pinned.absorb(charge);
            state
                .pinned
                .release(old.pinned.saturating_sub(outcome.pinned));
            if moves && result.is_ok() {
                state.watches.remove(key);
            }
            let is_known = result.is_ok() && record.is_some();
            state.watches.add(is_known.then_some(key), watches);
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
            Region::new(size_of_all(&self.region_pages(call)), access)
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

    /// The pages of the caller's memory that a registration names, if any.
    fn region_pages(&self, call: &Call) -> Vec<Range<u64>> {
        let length = call.value(Role::RegionLength).unwrap_or(0);
        self.pages(start_of(call).map(|start| (start, length)))
    }

    fn queue_pages(&self, call: &Call) -> Vec<Range<u64>> {
        self.pages(call.queue_buffers())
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
