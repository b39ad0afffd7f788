//! Runs each decoder of a sandbox's untrusted bytes on arbitrary input, and panics if anything is
//! wrong with the outcome.
//!
//! The libFuzzer targets in `fuzz/targets` call these functions, and so do this crate's seeded
//! tests. Each returns how many requests were accepted, by which the tests know that their inputs
//! get past the first check.

mod broker;
mod choices;
mod cm;
mod cuse;
mod mailbox;
mod memory;
mod model;
mod requests;
mod tunnel;
mod verbs;

pub use broker::broker;
pub use cm::rdma_cm;
pub use cuse::cuse;
pub use mailbox::mailbox;
pub use tunnel::tunnel;
pub use verbs::{ioctl, write};
