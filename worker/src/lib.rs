//! The worker: what serves one grant, which is some of the host's RDMA devices and a policy. It is three processes:
//!
//! - The *main process* (`serve.rs`) opens everything as root (`setup.rs`), and keeps the other two running.
//! - The *parser* (`parser.rs`) reads and checks the sandbox's requests, with no privilege.
//! - The *broker* (the crate [`broker`]) does for the parser what takes a privilege.
//!
//! A supervisor, the process that later cleans up after it, forks the main process and calls [`run`] with a [`Spec`].
//! That makes the grant's device nodes and its view (a filtered sysfs), and answers on the socket that is its standard
//! input with a [`Manifest`] and three [`Mounts`] that are attached nowhere yet. The worker ends when the last mount
//! of its view is gone, so it lives as long as the sandboxes that use it, whatever becomes of the process that started
//! it.

mod addresses;
mod admission;
mod children;
mod cm;
mod components;
pub mod conditions;
pub mod gpus;
mod gvisor;
mod harden;
mod host_nodes;
mod hotplug;
mod manifest;
mod mounts;
mod parser;
mod reporter;
mod serve;
mod setup;
mod spec;
pub mod status;
mod status_server;
mod uverbs;

pub use addresses::NetlinkClient;
pub use harden::memory_bound;
pub use manifest::{MANIFEST_FILE, Manifest, NodeNumber, PRELOAD_FILE};
pub use mounts::Mounts;
pub use passthrough::WindowGuard;
pub use serve::run;
pub use spec::{GvisorSupport, SeccompSource, Spec};
