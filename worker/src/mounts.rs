//! The three file systems that a worker, the host process that serves a sandbox, gives it.
//!
//! They are made with `fsmount`, as mounts that are attached nowhere. So a crash before the worker's starter
//! attaches them leaves nothing in any mount table.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use anyhow::Context;
use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, XattrFlags, chmodat, getxattr, makedev, mknodat, openat,
    setxattr,
};
use rustix::mount::MountAttrFlags;

use crate::manifest::NodeNumber;

/// The SELinux context of the files that a container gets from us. It has no categories, since the containers that share
/// a grant have different ones. Only those that have the mounts can reach the files.
const SELINUX_CONTEXT: &str = "system_u:object_r:container_file_t:s0";

/// Descriptors of a worker's detached mounts, for `move_mount`.
pub struct Mounts {
    /// The view: a read-only FUSE file system that is sysfs with only the granted devices.
    pub view: OwnedFd,
    /// A tmpfs with the worker's device nodes, which becomes the sandbox's `/dev/infiniband`. The files that the
    /// preload (our library in the sandbox) reads are here too, since this mount has the same path in every sandbox,
    /// which `library` has not.
    pub nodes: OwnedFd,
    /// A tmpfs with the preload library and the manifest.
    pub library: OwnedFd,
}

impl Mounts {
    /// Makes the mounts, with `instance` as their source and the two tmpfs empty. Also returns the `/dev/fuse`
    /// descriptor on which the view is to be served.
    pub(crate) fn new(instance: &str) -> anyhow::Result<(Mounts, OwnedFd)> {
        let fuse = File::options().read(true).write(true).open("/dev/fuse");
        let fuse = fuse.context("cannot open /dev/fuse (run `modprobe fuse`, as root)")?;
        let number = fuse.as_raw_fd().to_string();
        let fuse_options = [
            ("subtype", "rdmaproxy"),
            ("fd", &number),
            // `S_IFDIR` in octal: the root is a directory.
            ("rootmode", "40000"),
            ("user_id", "0"),
            ("group_id", "0"),
            ("allow_other", ""),
            ("default_permissions", ""),
            ("ro", ""),
        ];
        let no_devices = MountAttrFlags::MOUNT_ATTR_NODEV;
        let no_programs = MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let tmpfs_options = [("mode", "755"), ("size", "1m"), ("nr_inodes", "1k")];
        let labelled = [&tmpfs_options[..], &[("context", SELINUX_CONTEXT)]].concat();
        // The kernel refuses the context unless SELinux is on, with a policy for containers. Such a policy lets them
        // read any FUSE mount, so the view needs none.
        let tmpfs = |attributes| {
            mount("tmpfs", instance, &labelled, attributes)
                .or_else(|_| mount("tmpfs", instance, &tmpfs_options, attributes))
        };
        let mounts = Mounts {
            view: mount(
                "fuse",
                instance,
                &fuse_options,
                no_devices | no_programs | MountAttrFlags::MOUNT_ATTR_RDONLY,
            )?,
            nodes: tmpfs(no_programs)?,
            library: tmpfs(no_devices)?,
        };
        Ok((mounts, fuse.into()))
    }

    /// Gives a file that is to be bound into a container the SELinux context of these mounts. Does nothing on a host that
    /// labels no files, or lacks that context.
    pub fn label_alike(file: &Path) {
        const ATTRIBUTE: &str = "security.selinux";
        if getxattr(file, ATTRIBUTE, &mut [0u8; 0]).is_ok() {
            let _ = setxattr(
                file,
                ATTRIBUTE,
                SELINUX_CONTEXT.as_bytes(),
                XattrFlags::empty(),
            );
        }
    }

    /// Creates a character device in the `nodes` mount. Any user may open it, as udev arranges on a host.
    pub(crate) fn add_node(&self, node: &NodeNumber) -> anyhow::Result<()> {
        let (name, mode) = (node.name.as_str(), Mode::from_raw_mode(0o666));
        mknodat(
            &self.nodes,
            name,
            FileType::CharacterDevice,
            mode,
            makedev(node.major, node.minor),
        )
        .and_then(|()| chmodat(&self.nodes, name, mode, AtFlags::empty()))
        .with_context(|| format!("cannot create the node {name}"))
    }
}

/// Creates a file in one of the tmpfs mounts, with mode 0444 whatever the umask, and returns it open.
pub fn create_file(directory: &OwnedFd, name: &str, contents: &[u8]) -> anyhow::Result<File> {
    let mode = Mode::from_raw_mode(0o444);
    let flags = OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC;
    let mut file = File::from(openat(directory, name, flags, mode)?);
    rustix::fs::fchmod(&file, mode)?;
    file.write_all(contents)
        .with_context(|| format!("cannot write {name}"))?;
    Ok(file)
}

/// Makes a detached `nosuid` mount of a new file system.
fn mount(
    fs_type: &str,
    source: &str,
    options: &[(&str, &str)],
    attributes: MountAttrFlags,
) -> anyhow::Result<OwnedFd> {
    let options = [&[("source", source)], options].concat();
    common::mount::create(
        fs_type,
        &options,
        attributes | MountAttrFlags::MOUNT_ATTR_NOSUID,
    )
    .with_context(|| {
        format!("cannot mount a {fs_type} file system (it takes CAP_SYS_ADMIN; run it as root)")
    })
}
