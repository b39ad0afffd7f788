//! What one open file holds. Dropping the ledger gives it all back, as closing the file does.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::regions::Regions;
use super::{Budget, CallEnv, Charge, WatchOwner, may_have_taken_effect};
use crate::kernel_file::KernelFile;
use crate::schema::objects::MR;
use crate::schema::{Effect, ObjectType, Role};
use crate::{Call, Failure};

pub(crate) struct FileAccount {
    budget: Arc<Budget>,
    /// By object id. Counting needs no handles, only results, which the tenant cannot forge.
    counts: Mutex<BTreeMap<u16, ObjectCount>>,
    regions: Regions,
}

struct ObjectCount {
    objects: Charge,
    calls_in_flight: usize,
    /// A failed call may have made an object, and was charged for it.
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

    /// Makes the call, if the limits allow it, and books its effect.
    pub fn call(&self, env: CallEnv<'_>, call: &mut Call) -> Result<(), Failure> {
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

    /// Deregisters the region that owns lost pages. Returns how many bytes that unpinned, or `None` if only
    /// closing the file will unpin them.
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
        // The lock keeps new calls out while the kernel counts.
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
