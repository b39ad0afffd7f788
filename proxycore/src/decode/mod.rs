//! From the tenant's bytes to a checked [`Call`], and its outputs back again.

mod check;
mod ioctl;
mod transfer;
mod write;

pub use ioctl::ioctl;
pub(crate) use transfer::{copy_back, output_address};
pub use write::write;

use crate::Failure;

/// A request that did not become a call.
#[derive(Debug)]
pub struct Rejected {
    /// The schema's name for it, as far as it was recognised.
    pub operation: &'static str,
    pub failure: Failure,
}

impl Rejected {
    fn of(operation: &'static str) -> impl Fn(Failure) -> Rejected {
        move |failure| Rejected { operation, failure }
    }
}
