//! Makes detached mounts, and changes mounts' attributes. A detached mount is attached nowhere, so no path leads out of
//! one, not even `..` at its root. All of this needs `CAP_SYS_ADMIN`.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, OpenTreeFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen, open_tree,
};

use crate::namespace::in_network;

/// Makes a detached mount of a new file system. An option with an empty value is a flag.
pub fn create(
    fs_type: &str,
    options: &[(&str, &str)],
    attributes: MountAttrFlags,
) -> io::Result<OwnedFd> {
    let context = fsopen(fs_type, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (key, value) in options {
        match value.is_empty() {
            true => fsconfig_set_flag(&context, *key),
            false => fsconfig_set_string(&context, *key, *value),
        }?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(
        &context,
        FsMountFlags::FSMOUNT_CLOEXEC,
        attributes,
    )?)
}

/// Makes a detached, read-only sysfs of a network namespace. The mount does not keep the namespace alive.
pub fn sysfs(network: impl AsFd) -> io::Result<OwnedFd> {
    in_network(network, || {
        create("sysfs", &[], MountAttrFlags::MOUNT_ATTR_RDONLY)
    })
}

/// Makes a detached, read-only mount of `directory`, without what is mounted in it.
pub fn clone_read_only(directory: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let clone = open_tree(directory, "", flags)?;
    change(&clone, libc::MOUNT_ATTR_RDONLY, 0, libc::MS_PRIVATE)?;
    Ok(clone)
}

/// Sets or clears `nodev` on a mount and on those below it. No device node can be opened through a mount that has it.
pub fn set_nodev(mount: impl AsFd, is_on: bool) -> io::Result<()> {
    let flag_if = |wanted| if wanted { libc::MOUNT_ATTR_NODEV } else { 0 };
    change(mount, flag_if(is_on), flag_if(!is_on), 0)
}

/// Calls `mount_setattr` on a mount and on those below it.
#[allow(unsafe_code)]
fn change(mount: impl AsFd, attr_set: u64, attr_clr: u64, propagation: u64) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set,
        attr_clr,
        propagation,
        userns_fd: 0,
    };
    let (mount, flags) = (
        mount.as_fd().as_raw_fd(),
        libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
    );
    // SAFETY: the kernel only reads the path and the structure, whose size is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            mount,
            c"".as_ptr(),
            flags,
            &raw const change,
            size_of_val(&change),
        )
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
