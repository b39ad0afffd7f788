//! Queues whose buffers are the caller's memory, as mlx5's are.

use std::ops::Range;

use super::{Region, Regions, size_of_all, subject};
use crate::account::watches::Watched;
use crate::account::{Inventory, Watcher};
use crate::policy::Resource;
use crate::schema::{Object, Role, objects};
use crate::{Call, Failure};

impl Regions {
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

    fn queue_pages(&self, call: &Call) -> Vec<Range<u64>> {
        self.pages(call.queue_buffers())
    }
}
