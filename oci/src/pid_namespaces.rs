//! Records the pid namespaces of the containers that have RDMA devices, in `/run/rdmaproxy/pid-namespaces`.
//!
//! Another container may join one, as for `kubectl debug --target`. It could then take the host's device from a program
//! there, so the wrapper must confine it too. Each record is an empty file that names a container's first process. The
//! container's mounts would be no proof, since it can hide them with `chroot`.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use common::{RUN_DIRECTORY, files};
use grants::holders::Process;
use ocispec::config::Config;

/// Records the namespace of a container with devices, by its first process. Also removes the records of containers that
/// have ended.
pub fn record(container: Process) -> anyhow::Result<()> {
    sweep()?;
    files::replace(&directory().join(container.to_string()), b"", 0o644)
}

/// Removes the records of containers that have ended.
pub fn sweep() -> anyhow::Result<()> {
    let mut ended = recorded()?.filter(|container| !container.is_running());
    ended.try_for_each(|container| files::remove(&directory().join(container.to_string())))
}

/// Whether the spec joins the pid namespace of a container with devices. The host's own does not count.
pub fn joins_one(config: &Config) -> anyhow::Result<bool> {
    let path = config.namespace("pid")?.and_then(|entry| entry.path);
    let joined = path.and_then(identity);
    if joined.is_none() || joined == identity("/proc/self/ns/pid") {
        return Ok(false);
    }
    Ok(recorded()?.any(|container| {
        identity(format!("/proc/{}/ns/pid", container.pid)) == joined && container.is_running()
    }))
}

fn recorded() -> anyhow::Result<impl Iterator<Item = Process>> {
    let names = files::names_in(&directory())?.into_iter();
    Ok(names.filter_map(|name| Process::parse(&name)))
}

/// Returns the device and inode number of a namespace's file.
fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    let file = path.as_ref().metadata().ok()?;
    Some((file.dev(), file.ino()))
}

fn directory() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("pid-namespaces")
}
