//! OCI bundles and runtimes.
//!
//! The [`wrapper`] makes a [`plan`] from a bundle's [`config`], starts a worker, writes a [`rewrite`] of the
//! config into a [`shadow`] bundle, and becomes the real [`runtime`]. The runtime calls the [`hooks`].

pub mod admission;
pub mod command_line;
pub mod config;
mod creator;
mod device_rules;
mod helper;
pub mod hooks;
pub mod host;
mod limits;
pub mod netdevs;
mod plan;
mod preload;
mod rewrite;
pub mod runsc;
mod runtime;
pub mod seccomp;
pub mod settings;
pub mod shadow;
mod view_mounts;
pub mod wrapper;

use std::path::Path;

use anyhow::Context;
use nix::sched::{CloneFlags, setns, unshare};

pub use runtime::{Kind, Runtime};

/// Runs `work` on a thread that has entered a namespace, and ends with it.
fn in_namespace<T: Send>(
    namespace: &Path,
    work: impl FnOnce() -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    let enter = || -> anyhow::Result<()> {
        // A thread that shares its root directory cannot change its mount namespace.
        unshare(CloneFlags::CLONE_FS)?;
        Ok(setns(std::fs::File::open(namespace)?, CloneFlags::empty())?)
    };
    on_a_thread(|| {
        enter().with_context(|| format!("cannot enter {}", namespace.display()))?;
        work()
    })
}

/// Runs `work` on a thread of its own, whose namespaces it may change.
fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
