//! Opens paths in a container's file system from outside it. The image is untrusted, so its symbolic links must
//! not lead to the host's files.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};
use rustix::io::Errno;

/// Opens `path` with `O_PATH`, resolving it and its symbolic links as if `root` were `/`. An empty `path` opens
/// `root` itself.
pub fn open_in(root: &Path, path: &Path) -> Result<OwnedFd, Errno> {
    const ATTEMPTS: usize = 64;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let root = open(root, flags, Mode::empty())?;
    if path.as_os_str().is_empty() {
        return Ok(root);
    }
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    // `openat2` fails with EAGAIN on a `..` if anything on the host is mounted or renamed meanwhile.
    std::iter::repeat_with(|| openat2(&root, path, flags, Mode::empty(), resolve))
        .take(ATTEMPTS)
        .find(|opened| !matches!(opened, Err(Errno::AGAIN)))
        .unwrap_or(Err(Errno::AGAIN))
}

/// Returns a path under `/proc` that leads to an open file, for the calls that take no descriptor.
pub fn proc_path(file: &OwnedFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into()
}
