//! Makes detached mounts: those that are attached nowhere. No path leads out of one, not even `..` at its root.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use common::namespace::{NamespaceType, join, on_a_thread};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags};

/// Mounts a new, detached, read-only sysfs of a network namespace. The mount does not keep the namespace alive.
/// This needs `CAP_SYS_ADMIN`, and starts a thread and joins it.
pub fn mount_sysfs(namespace: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // A thread of its own joins the namespace, so that no other code ever runs in a sandbox's namespace.
    on_a_thread(|| {
        join(namespace, NamespaceType::Network)?;
        let context = mount::fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_create(&context)?;
        let read_only = MountAttrFlags::MOUNT_ATTR_RDONLY;
        Ok(mount::fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            read_only,
        )?)
    })?
}

/// Makes a detached, read-only mount of `directory`, without what is mounted in it. This needs `CAP_SYS_ADMIN`.
#[allow(unsafe_code)]
pub(super) fn clone_read_only(directory: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let clone = mount::open_tree(directory, "", flags)?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    // SAFETY: the kernel only reads the path and the structure, whose size is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            clone.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size_of_val(&attributes),
        )
    };
    match result {
        0 => Ok(clone),
        _ => Err(io::Error::last_os_error()),
    }
}
