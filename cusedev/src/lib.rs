//! The CUSE protocol, and the nodes of a sandbox's `/dev/infiniband` that are served over it.
//!
//! CUSE lets a process implement a character device, with FUSE's messages. A [`CuseChannel`] is one such device, a
//! [`CuseNode`] is its behaviour, and [`serve`] connects the two. The nodes are [`UverbsNode`] and [`cm::CmNode`],
//! and under gVisor those of [`tunnel`]. They check no call themselves, and pass each to `proxycore`.
//!
//! No published crate fits: `fuser` keeps its CUSE types private, and the libfuse bindings are raw and LGPL. CUSE has
//! few messages, so this crate speaks them directly.

mod access;
mod attachments;
mod channel;
pub mod cm;
mod mailbox;
mod node;
mod packed;
mod reader;
mod reply;
mod server;
pub mod tunnel;
mod uverbs;
mod wire;

pub use channel::{CreateError, CuseChannel};
pub use mailbox::Mailbox;
pub use node::{CuseNode, Ioctl, Write};
pub use reply::{Reply, Waker};
pub use server::serve;
pub use uverbs::{NO_PRELOAD, UverbsNode};

/// The preload: the shared object that a sandbox's programs load in order to use these nodes.
pub const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libpreload.so"));
