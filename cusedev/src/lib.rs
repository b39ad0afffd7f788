//! The CUSE protocol, and the nodes of `/dev/infiniband` that are served over it.
//!
//! No published crate fits: `fuser` keeps its CUSE types private, and the libfuse bindings are raw and
//! LGPL. CUSE has few messages, so `channel` speaks them directly.

mod access;
mod channel;
pub mod cm;
mod greeting;
mod intake;
mod packed;
mod server;
pub mod tunnel;
mod uverbs;
mod wire;

pub use channel::{Channel, Error, Reply, Waker};
pub use server::{Ioctl, Node, Write, serve};
pub use uverbs::UverbsNode;

/// The shared object that a sandbox preloads.
pub const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libpreload.so"));
