//! Runs code inside another Linux namespace.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Context;
use nix::sched::{CloneFlags, setns, unshare};
use rustix::fs::fstat;

/// The type of a namespace. [`join`] checks it, so that a wrong path cannot leave a thread where it was.
#[derive(Clone, Copy)]
pub enum NamespaceType {
    /// A cgroup namespace.
    Cgroup,
    /// A mount namespace.
    Mount,
    /// A network namespace.
    Network,
}

/// Moves the calling thread into the namespace that `namespace` refers to. Fails with EINVAL if that is of another type.
pub fn join(namespace: impl AsFd, expected: NamespaceType) -> io::Result<()> {
    let flag = match expected {
        NamespaceType::Cgroup => CloneFlags::CLONE_NEWCGROUP,
        NamespaceType::Network => CloneFlags::CLONE_NEWNET,
        NamespaceType::Mount => {
            // A thread that shares its root directory with others cannot change its mount namespace.
            unshare(CloneFlags::CLONE_FS)?;
            CloneFlags::CLONE_NEWNS
        }
    };
    Ok(setns(namespace, flag)?)
}

/// Runs `work` on this thread, inside the network namespace `network`, and then returns to the thread's own.
pub fn in_network<T>(network: impl AsFd, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let own = std::fs::File::open("/proc/thread-self/ns/net")?;
    if fstat(&own)?.st_ino == fstat(&network)?.st_ino {
        return work();
    }
    join(network, NamespaceType::Network)?;
    let result = work();
    join(own, NamespaceType::Network).expect("a thread can return to its network namespace");
    result
}

/// Runs `work` on a new thread that has joined the namespace at `path`.
pub fn enter<T: Send>(
    path: &Path,
    expected: NamespaceType,
    work: impl FnOnce() -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    on_a_thread(|| {
        let joined = std::fs::File::open(path).and_then(|namespace| join(namespace, expected));
        joined.with_context(|| format!("cannot enter {}", path.display()))?;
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
