//! What one open file holds. Dropping the ledger gives it all back, as closing the file does.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::regions::Regions;
use super::{Budget, Charge, Inventory, Owner, Watcher};
use crate::schema::objects::MR;
use crate::schema::{Effect, Object, Role};
use crate::{Call, Failure};

pub(crate) struct Ledger {
    budget: Arc<Budget>,
    /// By object id. Counting needs no handles, only results, which the tenant cannot forge.
    tallies: Mutex<BTreeMap<u16, Tally>>,
    regions: Regions,
}

struct Tally {
    objects: Charge,
    calls_under_way: usize,
    /// A failed call may have made an object, and was charged for it.
    in_doubt: bool,
}

impl Ledger {
    pub fn new(budget: &Arc<Budget>, page_size: u64) -> Ledger {
        Ledger {
            budget: Arc::clone(budget),
            tallies: Mutex::default(),
            regions: Regions::new(budget, page_size),
        }
    }

    /// Makes the call, if the limits allow it, and books its effect.
    pub fn call(
        &self,
        inventory: Inventory<'_>,
        watcher: Watcher<'_>,
        call: &mut Call,
    ) -> Result<(), Failure> {
        if !self.regions.translate(call)? {
            return Ok(());
        }
        match call.routing().effect {
            Effect::None => inventory.file.call(inventory.caller, call),
            Effect::Reregisters => self.regions.reregister(inventory, watcher, call),
            Effect::Resizes(object) => self.regions.resize(inventory, watcher, object, call),
            Effect::Creates(object) => {
                let charge = self.budget.charge(object.resource, 1)?;
                self.begin(object);
                let result = match call.find(Role::RegionLength) {
                    Some(_) => self.regions.register(inventory, watcher, object, call),
                    None => self.regions.create_queue(inventory, watcher, object, call),
                };
                let doubt = result.as_ref().is_err_and(Failure::may_have_committed);
                self.end(inventory, object, doubt, |objects| {
                    if result.is_ok() || doubt {
                        objects.absorb(charge);
                    }
                });
                result
            }
            Effect::Destroys(object) => {
                self.begin(object);
                let result = self.regions.destroy(inventory, object, call);
                self.end(inventory, object, false, |objects| {
                    objects.release(result.is_ok().into())
                });
                result
            }
        }
    }

    /// Deregisters the region that owns lost pages. Returns how many bytes that unpinned, or `None` if only
    /// closing the file will unpin them.
    pub fn revoke(&self, inventory: Inventory<'_>, owner: &Owner) -> Option<u64> {
        self.begin(MR);
        let take_charge = || match self.tallies.lock().get_mut(&MR.id) {
            Some(tally) => tally.objects.split(1),
            None => self.budget.nothing(MR.resource),
        };
        let unpinned = self.regions.revoke(inventory, owner, take_charge);
        self.end(inventory, MR, false, |_| {});
        unpinned
    }

    fn begin(&self, object: Object) {
        let empty = || Tally {
            objects: self.budget.nothing(object.resource),
            calls_under_way: 0,
            in_doubt: false,
        };
        self.tallies
            .lock()
            .entry(object.id)
            .or_insert_with(empty)
            .calls_under_way += 1;
    }

    fn end(
        &self,
        inventory: Inventory<'_>,
        object: Object,
        doubt: bool,
        book: impl FnOnce(&mut Charge),
    ) {
        let mut tallies = self.tallies.lock();
        let Some(tally) = tallies.get_mut(&object.id) else {
            return;
        };
        book(&mut tally.objects);
        tally.calls_under_way -= 1;
        tally.in_doubt |= doubt;
        // The lock keeps new calls out while the kernel counts.
        if tally.in_doubt && tally.calls_under_way == 0 {
            if let Some(handles) = inventory.handles(object) {
                tally
                    .objects
                    .release(tally.objects.amount().saturating_sub(handles.len() as u64));
            }
            tally.in_doubt = false;
        }
    }
}
