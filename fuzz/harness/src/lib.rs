//! Drives each decoder from a string of bytes, and panics if anything is wrong with the outcome.
//!
//! libFuzzer calls these, and so do the property tests in `proxycore/tests/decoders.rs`. Each returns how many
//! requests got through, by which those tests know that their inputs reach past the first check.

mod choices;
mod cm;
mod cuse;
mod memory;
mod model;
mod requests;
mod tunnel;
mod verbs;

pub use cm::rdma_cm;
pub use cuse::cuse;
pub use tunnel::tunnel;
pub use verbs::{ioctl, write};
