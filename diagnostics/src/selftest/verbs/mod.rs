//! Safe wrappers for the parts of libibverbs that the self-test uses.
//!
//! Each wrapper owns one verbs object and borrows those that it was made from. So objects are destroyed in the
//! order that the library requires, and every pointer that a wrapper passes to it is live. Registered memory
//! is atomic, because the device writes to it.

#![allow(unsafe_code)]

mod context;
mod cq;
pub mod ffi;
mod library;
mod owned;
mod pd;
mod qp;

pub use context::DeviceContext;
pub use cq::Cq;
pub use library::Library;
pub use pd::{MemoryRegion, Pd};
pub use qp::{Qp, Target};
