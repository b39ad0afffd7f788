//! Counts the kernel objects of one open uverbs file against the sandbox's limits. A charge is an
//! amount that counts as in use until it is dropped.
//!
//! Objects are counted here, and the memory that they pin in [`Regions`].

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::regions::Regions;
use super::{Budget, CallEnv, Charge, WatchOwner, may_have_taken_effect};
use crate::kernel_file::KernelFile;
use crate::schema::objects::MR;
use crate::schema::{Effect, ObjectType, Role};
use crate::{Call, Failure};

/// What one open file has been charged. Dropping it returns everything, as closing the file frees
/// everything.
pub(crate) struct FileAccount {
    budget: Arc<Budget>,
    /// The count of each type of object, by the type's id. Counting relies only on the results of
    /// calls, which the sandbox cannot forge. It can forge a new handle, which comes back through
    /// its own memory.
    counts: Mutex<BTreeMap<u16, ObjectCount>>,
    regions: Regions,
}

/// The charge for the objects of one type.
struct ObjectCount {
    objects: Charge,
    /// How many calls that make or destroy such an object have not returned yet.
    calls_in_flight: usize,
    /// Whether a failed call was charged because it may have made an object. The kernel is asked
    /// for the true count once no call is in flight.
    needs_recount: bool,
}

impl FileAccount {
    pub fn new(budget: &Arc<Budget>, page_size: u64) -> FileAccount {
        FileAccount {
            budget: Arc::clone(budget),
            counts: Mutex::default(),
            regions: Regions::new(budget, page_size),
        }
    }

    /// Makes the call, if the limits allow it, and records its effect on the charges.
    pub fn call(&self, env: CallEnv<'_>, call: &mut Call) -> Result<(), Failure> {
        // Deregistering a region that the proxy has already revoked succeeds with no call.
        if !self.regions.translate(call)? {
            return Ok(());
        }
        match call.routing().effect {
            Effect::None => env.kernel.call(call),
            Effect::Reregisters => self.regions.reregister(env, call),
            Effect::Resizes(object) => self.regions.resize(env, object, call),
            Effect::Creates(object) => {
                let charge = self.budget.charge(object.resource, 1)?;
                self.begin(object);
                let result = match call.find(Role::RegionLength) {
                    Some(_) => self.regions.register(env, object, call),
                    None => self.regions.create_queue(env, object, call),
                };
                let is_uncertain = result.as_ref().is_err_and(Failure::may_have_committed);
                self.end(env.kernel, object, is_uncertain, |objects| {
                    if may_have_taken_effect(&result) {
                        objects.merge(charge);
                    }
                });
                result
            }
            Effect::Destroys(object) => {
                self.begin(object);
                let result = self.regions.destroy(env.kernel, object, call);
                self.end(env.kernel, object, false, |objects| {
                    objects.release(result.is_ok().into())
                });
                result
            }
        }
    }

    /// Deregisters the region that pins pages which a gVisor program has lost. Returns how many
    /// bytes that unpinned (0 if the region had already gone), or `None` if only closing the file
    /// will unpin them.
    pub fn revoke(&self, kernel: KernelFile<'_>, owner: &WatchOwner) -> Option<u64> {
        self.begin(MR);
        let take_charge = || match self.counts.lock().get_mut(&MR.id) {
            Some(count) => count.objects.split(1),
            None => self.budget.empty_charge(MR.resource),
        };
        let unpinned = self.regions.revoke(kernel, owner, take_charge);
        self.end(kernel, MR, false, |_| {});
        unpinned
    }

    /// Notes that a call which makes or destroys an object of this type is in flight.
    fn begin(&self, object: ObjectType) {
        let empty = || ObjectCount {
            objects: self.budget.empty_charge(object.resource),
            calls_in_flight: 0,
            needs_recount: false,
        };
        self.counts
            .lock()
            .entry(object.id)
            .or_insert_with(empty)
            .calls_in_flight += 1;
    }

    /// Ends a call that `begin` noted. `settle` adjusts the type's charge, and `is_uncertain` asks
    /// for a recount.
    fn end(
        &self,
        kernel: KernelFile<'_>,
        object: ObjectType,
        is_uncertain: bool,
        settle: impl FnOnce(&mut Charge),
    ) {
        let mut counts = self.counts.lock();
        let Some(count) = counts.get_mut(&object.id) else {
            return;
        };
        settle(&mut count.objects);
        count.calls_in_flight -= 1;
        count.needs_recount |= is_uncertain;
        // The lock keeps new calls out while the kernel counts. If it cannot list the handles, the
        // charge stays as it is, which may be too high.
        if count.needs_recount && count.calls_in_flight == 0 {
            if let Some(handles) = kernel.handles(object) {
                count
                    .objects
                    .release(count.objects.amount().saturating_sub(handles.len() as u64));
            }
            count.needs_recount = false;
        }
    }
}
