//! Tracks the memory that each region or queue pins: how many bytes, and whether for writing.
//!
//! The bytes are charged against the sandbox's limit, and must be returned when the object is
//! destroyed, so they are recorded under its handle. But a new handle comes back through memory
//! that the tenant, the sandbox's untrusted code, can write, so it is only a hint. A region is
//! recorded under the handle that has no record yet and for which the *kernel* reports the region's
//! length and I/O address.
//!
//! Two creations that this could not tell apart run one after the other. For a dma-buf or device
//! memory, drivers report any length and address they like, and a queue has neither. So such a
//! creation runs alone among those of its type, and the kernel need only confirm the handle's type.

mod queues;
mod reregistration;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use abi::cast::low_u32;
use parking_lot::{Condvar, Mutex};

use super::revoked::RevokedHandles;
use super::watches::{BufferWatch, WatchTable};
use super::{Budget, CallEnv, Charge, ObjectKey, WatchOwner, may_have_taken_effect};
use crate::kernel_file::KernelFile;
use crate::policy::Resource;
use crate::schema::rules::{ACCESS_ON_DEMAND, ACCESS_WRITABLE};
use crate::schema::{Effect, ObjectType, Role, objects};
use crate::{Call, Errno, Failure};

/// What tells a new object from others that are being made: its type's id and, for an MR of the
/// caller's memory, its length and I/O address. `None` there is a wildcard, which could be any
/// object of the type.
type Identity = (u16, Option<(u64, u64)>);

/// What is taken before a call pins memory. Dropping it undoes both parts.
struct Reservation {
    /// The charge against `pinned_bytes`.
    charge: Charge,
    /// The watches that report if the program loses the pages. Only gVisor's programs need them.
    watches: Vec<BufferWatch>,
}

/// The record of what one region or queue pins.
#[derive(Clone, Copy, Default)]
struct Pinning {
    /// The size of the pages that the object spans in the caller's memory. For a queue, this covers
    /// only the ring, which a resize replaces.
    span: u64,
    /// The region's `IB_UVERBS_ACCESS_*` flags.
    access: u64,
    /// The bytes that the object has been charged.
    pinned: u64,
    /// Whether the pages were pinned for writing.
    pinned_writable: bool,
    /// Under gVisor, the program whose memory it is.
    program: Option<u64>,
}

impl Pinning {
    /// The record of a new region. One that is paged on demand pins nothing.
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

/// The pinned memory of one open file.
pub(super) struct Regions {
    budget: Arc<Budget>,
    page_size: u64,
    table: Mutex<RegionTable>,
    /// Notified when a handle is unlocked or a creation ends.
    released: Condvar,
}

/// The state of [`Regions`] that its mutex guards.
struct RegionTable {
    records: HashMap<ObjectKey, Pinning>,
    /// All the bytes charged. It exceeds the sum of the records by the objects whose handle was
    /// never found, as when the tenant guesses a handle and destroys it before its registration has
    /// returned.
    pinned: Charge,
    /// The handles that a call is working on.
    locked: HashSet<ObjectKey>,
    /// The identities of the objects whose creation is in flight.
    creating: HashSet<Identity>,
    /// Whether an object went unrecorded, and so could be passed off as a later one. From then on
    /// no new object is recorded, and its bytes are returned only when the file is closed.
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

    /// Makes a call that registers a region, and charges the pages that it pins.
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

    /// Charges `bytes`, and then starts the watches on `pages`.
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

    /// Makes a call that creates an object, and records `region` under the handle that the kernel
    /// confirms. If the object may exist but has no known handle, the reservation is kept until the
    /// file is closed.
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
            let hint = call.value(Role::NewHandle).filter(|_| result.is_ok());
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

    /// Waits until no creation that could be mistaken for this one is in flight, and enters it in
    /// `creating`. The wait has no limit: it lasts as long as those calls do.
    fn begin_creation(&self, identity: Identity) {
        let wildcard = (identity.0, None);
        let mut table = self.table.lock();
        self.released.wait_while(&mut table, |table| {
            table.creating.contains(&wildcard) || !table.creating.insert(identity)
        });
        // A wildcard now keeps new creations of its type waiting. It must still wait for those that
        // began before it.
        self.released.wait_while(&mut table, |table| {
            let is_other_of_type = |other: &Identity| other.0 == identity.0 && *other != identity;
            identity == wildcard && table.creating.iter().any(is_other_of_type)
        });
    }

    /// Finds the new object's handle, trying `hint` first, records `region` under it, and calls
    /// `on_record`. Returns false only if the kernel is known to have no such object. If the kernel
    /// cannot list its handles, nothing is recorded, now or later: see `has_unrecorded`.
    fn record(
        &self,
        kernel: KernelFile<'_>,
        object: ObjectType,
        extent: Option<(u64, u64)>,
        hint: Option<u64>,
        region: Pinning,
        mut on_record: impl FnMut(&mut RegionTable, u32),
    ) -> bool {
        // Returns whether the object with this handle fits the new one, and if so records it.
        // `is_listed` says that the kernel has already shown it to be of the right type.
        let mut claim = |handle: u32, is_listed: bool| {
            self.with_handle_locked((object.id, handle), |record| {
                let shows = |shown| extent.is_none_or(|extent| extent == shown);
                let fits = record.is_none()
                    && match object == objects::MR {
                        true => kernel.extent(handle).is_some_and(shows),
                        false => is_listed || kernel.confirms(object, handle),
                    };
                let mut table = self.table.lock();
                let recorded = fits && !table.has_unrecorded;
                if recorded {
                    on_record(&mut table, handle);
                }
                (if recorded { Some(region) } else { record }, fits)
            })
        };
        if hint.is_some_and(|handle| claim(low_u32(handle), false)) {
            return true;
        }
        let Some(mut handles) = kernel.handles(object) else {
            self.table.lock().has_unrecorded = true;
            return true;
        };
        let table = self.table.lock();
        // Keep the handles with no record, and the locked ones too: a locked handle's object may
        // just have been destroyed, and the handle given to ours.
        handles.retain(|handle| {
            let key = (object.id, *handle);
            table.locked.contains(&key) || !table.records.contains_key(&key)
        });
        drop(table);
        handles.into_iter().any(|handle| claim(handle, true))
    }

    /// Makes a call that destroys an object. If it succeeds, the object's bytes are returned and
    /// its watches end.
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

    /// Deregisters the region that pins lost pages, unless it has already gone. `take_charge`
    /// supplies the region's charge against `mrs`, which stays until the program deregisters it
    /// too. Returns how many bytes were unpinned, or `None` if only closing the file will unpin
    /// them.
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
            // Only a region can be destroyed behind the program's back: a queue is still in use.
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

    /// Replaces the program's handle for a region, which may be an alias (see [`RevokedHandles`]),
    /// with the kernel's. Returns false if the call is already done: it deregisters a revoked
    /// region, which the kernel no longer has.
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
            Some(handle) => call.set(Role::Subject, handle.into()),
            None if destroys => {
                revoked.release(name);
                return Ok(false);
            }
            None => {
                let reason = "the region was revoked when its memory was unmapped; deregister it, and register anew";
                return Err(Failure::invalid(reason));
            }
        }
        Ok(true)
    }

    /// Runs `work` while no other call can work on the handle, after waiting without limit for any
    /// that does. `work` takes the handle's record, and returns the new record with its own result.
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

    /// Rounds buffers, each an address and a length, to whole pages. One that wraps round the
    /// address space is left out, since the kernel refuses it and pins nothing.
    fn pages(&self, buffers: impl IntoIterator<Item = (u64, u64)>) -> Vec<Range<u64>> {
        let rounded = |(start, length): (u64, u64)| {
            let end = start.checked_add(length)?;
            Some(start - start % self.page_size..end.checked_next_multiple_of(self.page_size)?)
        };
        let all = buffers.into_iter().filter_map(rounded);
        all.filter(|pages| !pages.is_empty()).collect()
    }
}

/// The sum of the ranges' lengths.
fn total_size(pages: &[Range<u64>]) -> u64 {
    let sizes = pages.iter().map(|pages| pages.end - pages.start);
    sizes.fold(0, u64::saturating_add)
}

/// The handle of the object that the call acts on.
fn subject(call: &Call) -> Result<u32, Failure> {
    // A method's handle has 64 bits, but the kernel gives out none that needs more than 32.
    u32::try_from(call.value(Role::Subject).unwrap_or(0)).map_err(|_| Errno::ENOENT.into())
}
