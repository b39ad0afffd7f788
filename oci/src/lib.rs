//! Gives RDMA devices to OCI containers, by wrapping the runtime and through its hooks.
//!
//! A container engine runs the [`wrapper`] in place of the real [`Runtime`]. For a new container, the wrapper makes a
//! plan from the spec (`plan`), starts a worker (the host process that checks and serves the container's RDMA calls),
//! writes a changed spec (`rewrite`) into a bundle of its own (the [`shadow`] bundle), and executes the runtime on that
//! bundle. The runtime then calls the [`hooks`]. [`runsc`] has what only gVisor needs.

mod annotations;
pub mod command_line;
pub mod hooks;
mod limits;
mod names;
mod netdevs;
mod pid_namespaces;
mod plan;
mod preload;
mod record;
mod requested;
mod rewrite;
mod rootfs;
pub mod runsc;
mod runtime;
mod runtime_record;
pub mod settings;
pub mod shadow;
pub mod wrapper;

pub use runtime::{NVIDIA_ORDER, Runtime, RuntimeKind, SEARCH_PATH, is_nvidia_runtime};
