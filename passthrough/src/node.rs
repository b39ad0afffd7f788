//! Opens the host's device nodes so that nobody can open them again through `/proc`.
//!
//! The sandbox can see links to such an open file, in the `/proc/PID/fd` of a delegate (our task inside an application)
//! and in an application's `map_files`. Each node is therefore opened through a bind mount of its own, which is then
//! made `nodev`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, open};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::sys::calls::forbid_devices;

/// Opens `path`, which must be the character device `number`, through a private mount.
pub fn open_privately(path: &Path, number: u64) -> io::Result<OwnedFd> {
    with_private_mount(path, number, |open| open())
}

/// Makes a private mount of `path`, which must be the character device `number`, and gives `work` a function
/// that opens the node through it. The mount becomes `nodev` when `work` has succeeded.
pub fn with_private_mount<T>(
    path: &Path,
    number: u64,
    work: impl FnOnce(&dyn Fn() -> io::Result<OwnedFd>) -> io::Result<T>,
) -> io::Result<T> {
    let mount = open_tree(
        CWD,
        path,
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    let status = fstat(&mount)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::CharacterDevice
        || status.st_rdev != number
    {
        return Err(io::Error::other("it is not the device that sysfs names"));
    }
    let link = format!("/proc/self/fd/{}", mount.as_raw_fd());
    let opened = work(&|| Ok(open(&link, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?))?;
    forbid_devices(mount.as_fd())?;
    Ok(opened)
}
