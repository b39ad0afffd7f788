//! Creates and removes a grant's directory, `/run/rdmaproxy/grants/NAME`. A grant is a set of RDMA devices that one
//! worker process serves. Its directory holds a JSON record that describes it, and the mounts through which containers
//! get those devices. The caller must hold the grant's lock.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;

use anyhow::Context;
use common::files::make_directories;

use crate::cdi;
use crate::paths::{all_grants, served};
use crate::record::GrantRecord;

/// Gives a grant an empty directory that only root can enter, in place of any that it had. The device nodes in it
/// are open to all, for the sake of a container's users, so this directory is what keeps the host's users out.
pub fn create(name: &str) -> anyhow::Result<()> {
    remove(name)?;
    make_directories(&all_grants())?;
    let directory = served(name).directory;
    DirBuilder::new()
        .mode(0o700)
        .create(&directory)
        .with_context(|| format!("cannot create {}", directory.display()))
}

/// Removes a grant's Container Device Interface (CDI) spec, its mounts and its directory. Does nothing if there is no
/// such directory. The grant's log, in `/run/rdmaproxy/logs`, stays, and so does the spec if the record that names it
/// cannot be read.
pub fn remove(name: &str) -> anyhow::Result<()> {
    let served = served(name);
    if !served.directory.exists() {
        return Ok(());
    }
    if let Ok(Some(record)) = GrantRecord::read(name)
        && let Some(spec) = record.cdi_spec
    {
        cdi::withdraw(&spec, name)?;
    }
    // Both steps skip a mount that is already gone. The second also detaches the copies that other mount namespaces
    // hold.
    served.unmount();
    served.remove_mount_points();
    std::fs::remove_dir_all(&served.directory)
        .with_context(|| format!("cannot remove {}", served.directory.display()))
}
