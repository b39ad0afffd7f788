//! Decodes a sandbox's untrusted verbs requests into checked [`Call`](crate::Call)s.
//!
//! A request comes by one of two routes, [`ioctl()`] or [`write()`], and both apply the same
//! checks.

mod check;
mod ioctl;
mod transfer;
mod write;

pub use ioctl::ioctl;
pub(crate) use transfer::{copy_back, output_address};
pub use write::write;

use crate::Failure;

/// A request that failed before it became a call.
#[derive(Debug)]
pub struct Rejected {
    /// The allow-list's name for the operation, or the name of the route if it was not recognised.
    pub operation: &'static str,
    /// Why it failed.
    pub failure: Failure,
}

impl Rejected {
    /// Returns a function that labels a failure with `operation`.
    pub(crate) fn of(operation: &'static str) -> impl Fn(Failure) -> Rejected {
        move |failure| Rejected { operation, failure }
    }
}
