//! Reaches the network namespaces of the sandbox's threads, which the parser can neither open nor enter by itself.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use broker::message::Request;
use rustix::fs::{AtFlags, statat};

use crate::channel::descriptor_of;
use crate::error::to_io;
use crate::processes::Processes;

impl Processes {
    /// Identifies the network namespace of `task`: a thread's id, or `self`. The id is unique while the namespace
    /// exists.
    ///
    /// Reading `ns/net` takes a privilege. But each namespace has files of its own under `net`, which anyone can see.
    pub fn network_id(&self, task: impl std::fmt::Display) -> io::Result<u64> {
        Ok(statat(
            &self.threads.proc,
            format!("{task}/net/dev"),
            AtFlags::empty(),
        )?
        .st_ino)
    }

    /// Opens the network namespace of the thread `tid`.
    pub fn open_network(&self, tid: u32) -> io::Result<File> {
        let opened = self.broker.ask(Request::OpenNetwork { task: tid });
        Ok(opened.and_then(descriptor_of).map_err(to_io)?.into())
    }

    /// Opens an RDMA or a routing netlink socket in a network namespace.
    pub fn open_netlink(&self, network: &File, is_rdma: bool) -> io::Result<OwnedFd> {
        self.open_in(network, Request::OpenNetlink { is_rdma })
    }

    /// Makes a detached, read-only sysfs of a network namespace.
    pub fn mount_sysfs(&self, network: &File) -> io::Result<OwnedFd> {
        self.open_in(network, Request::MountSysfs {})
    }

    fn open_in(&self, network: &File, request: Request) -> io::Result<OwnedFd> {
        let opened = self.broker.ask_with(request, &[], Some(network.as_fd()));
        opened.and_then(descriptor_of).map_err(to_io)
    }
}
