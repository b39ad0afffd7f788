//! The process that serves one grant: its nodes and its view.
//!
//! It reads a [`Spec`] from the socket that is its standard input, and answers with a [`Manifest`] and
//! three mounts that are attached nowhere yet. It ends when the last mount of its view is gone, so its life
//! is that of the sandboxes that use it, whatever becomes of the process that started it.

mod addresses;
mod admission;
mod backing;
mod cm;
mod gvisor;
pub mod handshake;
mod harden;
mod hotplug;
mod journal;
mod mounts;
mod serve;
mod spec;
pub mod status;

pub(crate) use addresses::Links;
pub use addresses::{Addresses, UsableGid};
pub(crate) use backing::BACKEND;
pub use backing::{Backend, Backing, host_backing};
pub(crate) use harden::memory_bound;
pub use mounts::Mounts;
pub use serve::{Serving, run};
pub use spec::{Filter, Gvisor, Manifest, NodeNumber, Spec};
