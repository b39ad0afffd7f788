//! Counts the kernel objects and the pinned memory of a grant (the devices and the policy that one
//! sandbox was given) against its limits.
//!
//! What a call would use is charged, or counted as in use, before the call. The charge is then kept
//! or returned according to the kernel's answer. [`Budget`] holds the totals of the grant, and
//! [`FileAccount`] the share of one open file.

mod budget;
mod file;
mod regions;
mod revoked;
mod watches;

pub use budget::{Budget, Charge};
pub(crate) use file::FileAccount;
pub(crate) use watches::{CallEnv, WatchOwner};

use crate::Failure;

/// Names a kernel object of one file: the id of its type, and its handle.
type ObjectKey = (u16, u32);

/// Whether a call succeeded, or failed in a way that may have left its effect in the kernel.
fn may_have_taken_effect(result: &Result<(), Failure>) -> bool {
    result
        .as_ref()
        .err()
        .is_none_or(Failure::may_have_committed)
}
