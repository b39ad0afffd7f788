//! OCI bundles and runtimes.
//!
//! The [`wrapper`] makes a [`plan`] from a bundle's [`config`], starts a worker, writes a [`rewrite`] of the
//! config into a [`shadow`] bundle, and becomes the real [`runtime`]. The runtime calls the [`hooks`].

pub mod command_line;
mod creator;
pub mod hooks;
mod limits;
pub mod netdevs;
mod plan;
mod preload;
mod rewrite;
pub mod runsc;
mod runtime;
pub mod settings;
pub mod shadow;
pub mod wrapper;

pub use runtime::{Kind, Runtime};
