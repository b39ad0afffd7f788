//! Charges the buffers of queues against the sandbox's limit on pinned bytes. This concerns queues
//! that live in the calling program's memory, as those of mlx5 do.

use abi::cast::low_u32;

use super::{Pinning, Regions, subject, total_size};
use crate::account::{CallEnv, may_have_taken_effect};
use crate::policy::Resource;
use crate::schema::{ObjectType, Role, objects};
use crate::{Call, Failure};

impl Regions {
    /// Makes a call that creates a queue, or any other object that is not a region, and charges the
    /// buffers that it pins.
    pub fn create_queue(
        &self,
        env: CallEnv<'_>,
        object: ObjectType,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let pages = self.pages(call.queue_buffers());
        let (driver, limits) = (env.kernel.driver, self.budget.limits());
        // A new queue's handle is found as the only one of its type without a record. So on a
        // driver that pins queues, every queue gets a record, even one that pins nothing.
        let is_recorded = [objects::CQ, objects::QP, objects::SRQ, objects::WQ].contains(&object)
            && driver.data.iter().any(|data| data.buffers.is_some());
        if pages.is_empty() && !is_recorded {
            return env.kernel.call(call);
        }
        // The span is what a resize will replace: the first buffer of the driver's request. Buffers
        // named by attributes come in any order, so with those the span is left at 0.
        let has_buffer_attr = call.find(Role::Length).is_some();
        let queue = Pinning {
            span: total_size(&pages[..pages.len().min((!has_buffer_attr).into())]),
            pinned: total_size(&pages),
            ..Pinning::default()
        };
        let reservation = self.reserve(env, queue.pinned, &pages)?;
        // Verifying the handle means making the queues of a type one at a time. The sandbox can
        // forge the handle, but gains nothing by that unless pinned bytes are limited, or gVisor's
        // pages are watched for being unmapped.
        let must_verify =
            env.kernel.caller.program.is_some() || limits.explicit(Resource::PinnedBytes).is_some();
        if is_recorded && must_verify {
            return self.create(env.kernel, call, (object, None), queue, reservation);
        }
        let result = env.kernel.call(call);
        if may_have_taken_effect(&result) {
            let mut table = self.table.lock();
            table.pinned.merge(reservation.charge);
            table.watches.add(None, reservation.watches);
            drop(table);
            let hint = call.value(Role::NewHandle).filter(|_| result.is_ok());
            if let Some(handle) = hint.filter(|_| !must_verify) {
                self.with_handle_locked((object.id, low_u32(handle)), |record| {
                    (record.or(Some(queue)), ())
                });
            }
        }
        result
    }

    /// Makes a call that gives a queue a new buffer. Both buffers are charged during the call,
    /// since the kernel unpins the old one only if it succeeds.
    pub fn resize(
        &self,
        env: CallEnv<'_>,
        object: ObjectType,
        call: &mut Call,
    ) -> Result<(), Failure> {
        let key = (object.id, subject(call)?);
        let pages = self.pages(call.queue_buffers());
        let span = total_size(&pages);
        let reservation = self.reserve(env, span, &pages)?;
        self.with_handle_locked(key, |record| {
            let result = env.kernel.call(call);
            if !may_have_taken_effect(&result) {
                return (record, result);
            }
            let mut table = self.table.lock();
            table.pinned.merge(reservation.charge);
            // With no record or no sure result, the old ring may still be pinned. Both then stay
            // charged, and the new watches last until the file is closed.
            let Some(old) = record.filter(|_| result.is_ok()) else {
                table.watches.add(None, reservation.watches);
                return (record, result);
            };
            table.pinned.release(old.span);
            // The ring's watch is the first, so it must go before `add` puts the new one in front.
            if old.span != 0 {
                table.watches.remove_first(key);
            }
            table.watches.add(Some(key), reservation.watches);
            let pinned = old.pinned - old.span + span;
            let new = Pinning {
                span,
                pinned,
                ..old
            };
            (Some(new), result)
        })
    }
}
