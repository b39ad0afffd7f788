//! Checks `REREG_MR`, which changes the memory or the access rights of a region, and charges any
//! growth against the sandbox's limit on pinned bytes.

use super::{Pinning, Regions, subject, total_size};
use crate::account::{CallEnv, Charge};
use crate::policy::Resource;
use crate::schema::rules::ACCESS_WRITABLE;
use crate::schema::{Role, objects};
use crate::{Call, Errno, Failure};

/// `IB_MR_REREG_TRANS`: the region moves to new memory.
const CHANGES_TRANSLATION: u64 = 1;
/// `IB_MR_REREG_ACCESS`: the region gets new access flags.
const CHANGES_ACCESS: u64 = 1 << 2;

impl Regions {
    /// Makes a re-registration, and updates the region's record and charge. If the outcome is
    /// unknown, the record keeps the larger size and the fewer rights of the two.
    pub fn reregister(&self, env: CallEnv<'_>, call: &mut Call) -> Result<(), Failure> {
        let key = (objects::MR.id, subject(call)?);
        let moves = call.value(Role::RegionChanges).unwrap_or(0) & CHANGES_TRANSLATION != 0;
        let pages = if moves {
            self.region_pages(call)
        } else {
            Vec::new()
        };
        let (program, watches) = (env.kernel.caller.program, env.watch(&pages)?);
        self.with_handle_locked(key, |record| {
            let old = record.unwrap_or_default();
            // A driver may pin the same addresses again, in the calling program. If that is not the
            // one that registered the region, those pages would have no watch to report when they
            // are unmapped.
            if !moves && program.is_some() && old.program != program {
                let reason =
                    "under gVisor only the process that registered a region can change it in place";
                return (record, Err(Failure::invalid(reason)));
            }
            let (new, charge) = match self.plan(old, call) {
                Ok((new, charge)) => (Pinning { program, ..new }, charge),
                Err(failure) => return (record, Err(failure)),
            };
            let result = env.kernel.call(call);
            let outcome = match &result {
                Ok(()) => new,
                Err(failure) if failure.may_have_committed() => Pinning {
                    span: old.span.max(new.span),
                    access: old.access & new.access,
                    pinned: old.pinned.max(new.pinned),
                    pinned_writable: old.pinned_writable && new.pinned_writable,
                    program: old.program.filter(|_| old.program == program),
                },
                Err(_) => return (record, result),
            };
            let mut table = self.table.lock();
            table.pinned.merge(charge);
            table
                .pinned
                .release(old.pinned.saturating_sub(outcome.pinned));
            if moves && result.is_ok() {
                table.watches.remove(key);
            }
            let is_known = result.is_ok() && record.is_some();
            table.watches.add(is_known.then_some(key), watches);
            // With no record, the region was changed before its registration could record it, and
            // it may now be mistaken for another.
            table.has_unrecorded |= record.is_none();
            (record.map(|_| outcome), result)
        })
    }

    /// Returns the record that a region will have after a re-registration, and the charge for its
    /// growth.
    fn plan(&self, old: Pinning, call: &Call) -> Result<(Pinning, Charge), Failure> {
        let changes = call.value(Role::RegionChanges).unwrap_or(0);
        let access = call
            .value(Role::RegionAccess)
            .filter(|_| changes & CHANGES_ACCESS != 0)
            .unwrap_or(old.access);
        let new = if changes & CHANGES_TRANSLATION != 0 {
            Pinning::new(total_size(&self.region_pages(call)), access)
        } else if changes & CHANGES_ACCESS != 0
            && access & ACCESS_WRITABLE != 0
            && !old.pinned_writable
        {
            // Some drivers would keep the pages and only change the rights. The device could then
            // write to read-only memory, such as the pages in the program from which the kernel
            // reads requests that the proxy has already checked.
            let reason = "a region registered without write access cannot be given it in place; register it again";
            return Err(Failure::refused(Errno::EACCES, reason));
        } else {
            // Giving up write access is final. A driver may then pin the address again, read-only,
            // and the program may have mapped read-only memory there meanwhile.
            let new = Pinning::new(old.span, access);
            Pinning {
                // Pages stay pinned even if the region is now called on-demand.
                pinned: old.pinned.max(new.pinned),
                pinned_writable: old.pinned_writable && new.pinned_writable,
                ..new
            }
        };
        let growth = new.pinned.saturating_sub(old.pinned);
        Ok((new, self.budget.charge(Resource::PinnedBytes, growth)?))
    }
}
