//! Maps the name of a grant (a set of RDMA devices that one worker process serves) to its directory and its lock.

use std::path::{Path, PathBuf};

use common::RUN_DIRECTORY;
use common::files::Lock;

use crate::served::Served;

/// Returns the directory that has a subdirectory for each grant.
pub fn all_grants() -> PathBuf {
    Path::new(RUN_DIRECTORY).join("grants")
}

/// Returns the directory of the grant `name`, which need not exist.
pub fn served(name: &str) -> Served {
    Served::at(all_grants().join(name))
}

/// Takes the lock that serialises creating the grant `name`, adding to the processes that keep it alive, and removing
/// it. Waits for as long as another process has the lock.
pub fn lock(name: &str) -> anyhow::Result<Lock> {
    Lock::take(&format!("grant-{name}"))
}
