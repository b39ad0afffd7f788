//! The worker: the process that serves one grant, which is some of the host's RDMA devices and a policy.
//!
//! A supervisor, the process that later cleans up after it, forks the worker and calls [`run`] with a [`Spec`]. The
//! worker makes the grant's device nodes and its view (a filtered sysfs), and answers on the socket that is its
//! standard input with a [`Manifest`] and three [`Mounts`] that are attached nowhere yet. It ends when the last mount
//! of its view is gone, so it lives as long as the sandboxes that use it, whatever becomes of the process that started
//! it.
//!
//! Start reading at `serve.rs`.

mod addresses;
mod admission;
mod backing;
mod cm;
mod components;
pub mod conditions;
pub mod gpus;
mod gvisor;
mod harden;
mod hotplug;
mod manifest;
mod mounts;
mod node;
mod reporter;
mod serve;
mod spec;
pub mod status;
mod status_server;
mod uverbs;

pub use addresses::NetlinkClient;
pub use backing::{Backend, Backing, host_backing};
pub use harden::memory_bound;
pub use manifest::{MANIFEST_FILE, Manifest, NodeNumber, PRELOAD_FILE};
pub use mounts::Mounts;
pub use passthrough::WindowGuard;
pub use serve::run;
pub use spec::{GvisorSupport, SeccompSource, Spec};
