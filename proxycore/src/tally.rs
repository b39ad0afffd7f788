//! The interface through which an open file's charges are also counted outside the budget.

use std::sync::atomic::AtomicU64;

use crate::policy::Resource;

/// A record of what one open file has been charged, which may outlive this process.
pub trait Tally: Send + Sync {
    /// The amount of a resource.
    fn counter(&self, resource: Resource) -> &AtomicU64;
}
