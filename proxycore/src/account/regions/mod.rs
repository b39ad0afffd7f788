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

use abi::cast::low_u32;
use parking_lot::{Condvar, Mutex};

use super::revoked::{Resolved, RevokedHandles};
use super::watches::{BufferWatch, WatchTable};
use super::{Budget, CallEnv, Charge, ObjectKey, WatchOwner, may_have_taken_effect};
use crate::kernel_file::KernelFile;
use crate::policy::Resource;
use crate::schema::rules::{ACCESS_ON_DEMAND, ACCESS_WRITABLE};
use crate::schema::{Effect, ObjectType, Role, objects};
use crate::{Call, Errno, Failure};

type Identity = (u16, Option<(u64, u64)>);

struct Reservation {
    charge: Charge,
    watches: Vec<BufferWatch>,
}

#[derive(Clone, Copy, Default)]
struct Pinning {
    /// The size of the pages that it spans, if it is in the caller's memory. Of a queue, its own buffer's.
    span: u64,
    access: u64,
    /// What it has been charged.
    pinned: u64,
    pinned_writable: bool,
    /// Under gVisor, the program whose memory it is.
    program: Option<u64>,
}

impl Pinning {
    fn new(span: u64, access: u64) -> Pinning {
        let pinned = if access & ACCESS_ON_DEMAND == 0 {
            span
        } else {
            0
        };
        Pinning {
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
    table: Mutex<RegionTable>,
    released: Condvar,
}

struct RegionTable {
    records: HashMap<ObjectKey, Pinning>,
    /// Everything charged. It exceeds the records' sum by regions whose handle was never found, as when
    /// a tenant guesses a handle and destroys it before its registration has returned.
    pinned: Charge,
    /// Handles that a call is working on.
    locked: HashSet<ObjectKey>,
    creating: HashSet<Identity>,
    /// A region went unrecorded, and could be passed off as a later one. From now on nothing is recorded,
    /// and bytes come back only at close.
    has_unrecorded: bool,
    watches: WatchTable,
    revoked: RevokedHandles,
}

impl Regions {
    pub fn new(budget: &Arc<Budget>, page_size: u64) -> Regions {
        let table = RegionTable {
            records: HashMap::new(),
            pinned: budget.empty_charge(Resource::PinnedBytes),
            locked: HashSet::new(),
            creating: HashSet::new(),
            has_unrecorded: false,
            watches: WatchTable::default(),
            revoked: RevokedHandles::default(),
        };
        Regions {
            budget: Arc::clone(budget),
            page_size,
            table: Mutex::new(table),
            released: Condvar::new(),
        }
    }

    pub fn register(
        &self,
        env: CallEnv<'_>,
        object: ObjectType,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let value = |role| call.value(role).unwrap_or(0);
        let pages = self.region_pages(call);
        let region = Pinning {
            program: env.kernel.caller.program,
            ..Pinning::new(total_size(&pages), value(Role::RegionAccess))
        };
        let extent = (object == objects::MR && call.region_address().is_some())
            .then(|| (value(Role::RegionLength), value(Role::RegionIova)));
        let reservation = self.reserve(env, region.pinned, &pages)?;
        self.create(env.kernel, call, (object, extent), region, reservation)
    }

    fn reserve(
        &self,
        env: CallEnv<'_>,
        bytes: u64,
        pages: &[Range<u64>],
    ) -> Result<Reservation, Failure> {
        Ok(Reservation {
            charge: self.budget.charge(Resource::PinnedBytes, bytes)?,
            watches: env.watch(pages)?,
        })
    }

    /// Makes an object that pins memory, and records it under the handle that the kernel shows.
    fn create(
        &self,
        kernel: KernelFile<'_>,
        call: &mut Call,
        (object, extent): (ObjectType, Option<(u64, u64)>),
        region: Pinning,
        Reservation { charge, watches }: Reservation,
    ) -> Result<(), Failure> {
        let identity = (object.id, extent);
        self.begin_creation(identity);
        let result = kernel.call(call);
        if may_have_taken_effect(&result) {
            let hint = call
                .value(Role::NewHandle)
                .filter(|_| result.is_ok() && object == objects::MR);
            self.table.lock().pinned.merge(charge);
            let mut watches = Some(watches);
            let may_exist = self.record(kernel, object, extent, hint, region, |table, handle| {
                let key = (object.id, handle);
                table
                    .watches
                    .add(Some(key), watches.take().unwrap_or_default());
                if object == objects::MR {
                    let name = table.revoked.assign_name(handle);
                    if name != handle {
                        call.set(Role::NewHandle, name.into());
                    }
                }
            });
            let mut table = self.table.lock();
            if may_exist || result.is_ok() {
                table.watches.add(None, watches.unwrap_or_default());
            } else {
                table.pinned.release(region.pinned);
            }
        }
        self.table.lock().creating.remove(&identity);
        self.released.notify_all();
        result
    }

    fn begin_creation(&self, identity: Identity) {
        let wildcard = (identity.0, None);
        let mut table = self.table.lock();
        self.released.wait_while(&mut table, |table| {
            table.creating.contains(&wildcard) || !table.creating.insert(identity)
        });
        // It has shut out newcomers, and now outwaits those that came before it.
        self.released.wait_while(&mut table, |table| {
            let is_other_of_type = |other: &Identity| other.0 == identity.0 && *other != identity;
            identity == wildcard && table.creating.iter().any(is_other_of_type)
        });
    }

    /// Finds the new region's handle and records it, which `on_record` is told. False if the kernel has no
    /// such region.
    fn record(
        &self,
        kernel: KernelFile<'_>,
        object: ObjectType,
        extent: Option<(u64, u64)>,
        hint: Option<u64>,
        region: Pinning,
        mut on_record: impl FnMut(&mut RegionTable, u32),
    ) -> bool {
        let mut claim = |handle: u32| {
            self.with_handle_locked((object.id, handle), |record| {
                let shows = |shown| extent.is_none_or(|extent| extent == shown);
                let fits = record.is_none()
                    && (object != objects::MR || kernel.extent(handle).is_some_and(shows));
                let mut table = self.table.lock();
                let recorded = fits && !table.has_unrecorded;
                if recorded {
                    on_record(&mut table, handle);
                }
                (if recorded { Some(region) } else { record }, fits)
            })
        };
        if hint.is_some_and(|handle| claim(low_u32(handle))) {
            return true;
        }
        let Some(mut handles) = kernel.handles(object) else {
            self.table.lock().has_unrecorded = true;
            return true;
        };
        let table = self.table.lock();
        // A held one may belong to a region that is being destroyed, and have been given to ours since.
        handles.retain(|handle| {
            let key = (object.id, *handle);
            table.locked.contains(&key) || !table.records.contains_key(&key)
        });
        drop(table);
        handles.into_iter().any(claim)
    }

    pub fn destroy(
        &self,
        kernel: KernelFile<'_>,
        object: ObjectType,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let key = (object.id, subject(call)?);
        self.with_handle_locked(key, |record| match kernel.call(call) {
            Ok(()) => {
                let mut table = self.table.lock();
                table.pinned.release(record.unwrap_or_default().pinned);
                table.watches.remove(key);
                if object == objects::MR {
                    table.revoked.forget(key.1);
                }
                (None, Ok(()))
            }
            failed => (record, failed),
        })
    }

    /// Deregisters the region that owns lost pages, unless it has gone. `take_charge` gives what it counts
    /// as. Returns how many bytes were unpinned, or `None` if only closing the file will unpin them.
    pub fn revoke(
        &self,
        kernel: KernelFile<'_>,
        owner: &WatchOwner,
        take_charge: impl FnOnce() -> Charge,
    ) -> Option<u64> {
        let key = *owner.get()?;
        self.with_handle_locked(key, |record| {
            if !self.table.lock().watches.is_owned_by(key, owner) {
                return (record, Some(0));
            }
            if key.0 != objects::MR.id || kernel.deregister(key.1).is_err() {
                return (record, None);
            }
            let (pinned, charge) = (record.unwrap_or_default().pinned, take_charge());
            let mut table = self.table.lock();
            table.pinned.release(pinned);
            table.watches.remove(key);
            table.revoked.revoke(key.1, charge);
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
        let (name, revoked) = (subject(call)?, &mut self.table.lock().revoked);
        match revoked.look_up(name) {
            Resolved::Live(handle) => call.set(Role::Subject, handle.into()),
            Resolved::Revoked if destroys => {
                revoked.release(name);
                return Ok(false);
            }
            Resolved::Revoked => {
                let reason = "the region was revoked when its memory was unmapped; deregister it, and register anew";
                return Err(Failure::invalid(reason));
            }
        }
        Ok(true)
    }

    /// Runs `work` with the handle to itself. It gets the handle's record, and returns the new one.
    fn with_handle_locked<T>(
        &self,
        key: ObjectKey,
        work: impl FnOnce(Option<Pinning>) -> (Option<Pinning>, T),
    ) -> T {
        let mut table = self.table.lock();
        self.released
            .wait_while(&mut table, |table| !table.locked.insert(key));
        let record = table.records.get(&key).copied();
        drop(table);

        let (record, result) = work(record);

        let mut table = self.table.lock();
        match record {
            Some(record) => table.records.insert(key, record),
            None => table.records.remove(&key),
        };
        table.locked.remove(&key);
        self.released.notify_all();
        result
    }

    /// The pages of the caller's memory that a registration names, if any.
    fn region_pages(&self, call: &Call) -> Vec<Range<u64>> {
        let length = call.value(Role::RegionLength).unwrap_or(0);
        self.pages(call.region_address().map(|start| (start, length)))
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

fn total_size(pages: &[Range<u64>]) -> u64 {
    let sizes = pages.iter().map(|pages| pages.end - pages.start);
    sizes.fold(0, u64::saturating_add)
}

fn subject(call: &Call) -> Result<u32, Failure> {
    // A method carries 64 bits, and the kernel knows no handle above 32.
    u32::try_from(call.value(Role::Subject).unwrap_or(0)).map_err(|_| Errno::ENOENT.into())
}
