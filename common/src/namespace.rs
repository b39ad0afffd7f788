//! Runs code inside another Linux namespace.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Context;
use nix::sched::{CloneFlags, setns, unshare};

/// Moves the calling thread permanently into the namespace that `namespace` refers to, which may be of any type.
pub fn join(namespace: impl AsFd) -> io::Result<()> {
    Ok(setns(namespace, CloneFlags::empty())?)
}

/// Runs `work` on a new thread that has joined the namespace at `path`, which may be a mount namespace.
pub fn enter<T: Send>(
    path: &Path,
    work: impl FnOnce() -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    let enter = || {
        // A thread that shares its root directory with others cannot change its mount namespace.
        unshare(CloneFlags::CLONE_FS)?;
        join(std::fs::File::open(path)?)
    };
    on_a_thread(|| {
        enter().with_context(|| format!("cannot enter {}", path.display()))?;
        work()
    })?
}

/// Runs `work` on a new thread and waits for it, so that `work` can change namespaces without affecting its
/// caller. Fails if no thread can be made.
pub fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        Ok((thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
