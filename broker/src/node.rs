//! Opens the host's device nodes so that nobody can open them again through `/proc`.
//!
//! The sandbox can see links to such an open file, in the `/proc/PID/fd` of a delegate (our task inside an application)
//! and in an application's `map_files`. Each node is therefore opened through a bind mount of its own, which is then
//! made `nodev`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, open};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::HostNode;

impl HostNode {
    /// Fails unless `file` is this character device.
    pub(crate) fn check(&self, file: impl AsFd) -> io::Result<()> {
        let status = fstat(file)?;
        let is_device = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice;
        match is_device && status.st_rdev == self.number {
            true => Ok(()),
            false => Err(io::Error::other("it is not the device that sysfs names")),
        }
    }
}

/// Opens a node through a private mount.
pub fn open_privately(node: &HostNode) -> io::Result<OwnedFd> {
    with_private_mount(node, |open| open())
}

/// Makes a private mount of a node, and gives `work` a function that opens the node through it. The mount becomes
/// `nodev` when `work` has succeeded.
pub fn with_private_mount<T>(
    node: &HostNode,
    work: impl FnOnce(&dyn Fn() -> io::Result<OwnedFd>) -> io::Result<T>,
) -> io::Result<T> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = open_tree(CWD, &node.path, flags)?;
    node.check(&mount)?;
    let link = format!("/proc/self/fd/{}", mount.as_raw_fd());
    let opened = work(&|| Ok(open(&link, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?))?;
    common::mount::set_nodev(&mount, true)?;
    Ok(opened)
}
