//! Tells the view, the sandbox's filtered sysfs, which GIDs and netdevs each of its readers has.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use passthrough::Processes;
use sysfsfs::{Device, ReaderNetwork};

use super::lookup::Addresses;

/// The view's access to its readers' network namespaces.
pub struct ViewNetwork {
    /// Decides whose each GID is.
    pub addresses: Arc<Addresses>,
    /// Reaches the readers' namespaces.
    pub processes: Arc<Processes>,
    /// Whether a reader sees only its own GIDs.
    pub filters_gids: bool,
}

impl ReaderNetwork for ViewNetwork {
    fn sees_gid(&self, pid: u32, device: &Device, port: u32, index: u32) -> bool {
        !self.filters_gids || self.addresses.is_own_slot(pid, device, port, index)
    }

    fn network_id(&self, pid: u32) -> Option<u64> {
        self.processes.network_id(pid).ok()
    }

    fn mount_sysfs(&self, pid: u32) -> io::Result<OwnedFd> {
        self.processes
            .mount_sysfs(&self.addresses.open_network(pid)?)
    }
}
