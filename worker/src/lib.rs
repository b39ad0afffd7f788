//! The process that serves one grant: its nodes and its view.
//!
//! It is forked with a [`Spec`], and answers on the socket that is its standard input with a [`Manifest`] and
//! three mounts that are attached nowhere yet. It ends when the last mount of its view is gone, so its life
//! is that of the sandboxes that use it, whatever becomes of the process that started it.

mod addresses;
mod admission;
mod backing;
mod cm;
pub mod conditions;
mod gvisor;
mod harden;
mod hotplug;
mod mounts;
mod reporter;
mod serve;
mod spec;
pub mod status;

pub use addresses::Links;
pub use addresses::{Addresses, UsableGid};
pub use backing::{Backend, Backing, host_backing};
pub use harden::memory_bound;
pub use mounts::Mounts;
pub use serve::{Serving, run};
pub use spec::{Gvisor, Manifest, NodeNumber, SeccompSource, Spec};

/// The file name of the preload library, in a worker's `library` mount.
pub const PRELOAD_FILE: &str = "librdmaproxy-preload.so";
/// The file name of the [`Manifest`], in the same mount.
pub const MANIFEST_FILE: &str = "manifest.json";
