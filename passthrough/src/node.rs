//! Opens the host's device nodes so that nobody can open them again through `/proc`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, fstat, open};
use rustix::mount::{OpenTreeFlags, open_tree};

use crate::sys::calls::forbid_devices;

/// Opens `path`, which must be the character device `number`, through a mount of its own that is then
/// made `nodev`. A delegate's `/proc/PID/fd` and an application's `map_files` lead to that mount.
pub fn open_privately(path: &Path, number: u64) -> io::Result<OwnedFd> {
    privately(path, number, |open| open())
}

/// As [`open_privately`], but `work` opens the node, as often as it likes.
pub(crate) fn privately<T>(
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
