//! The three file systems of a grant, made as mounts that are attached nowhere. Whatever crashes before
//! they are attached leaves nothing behind.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::Context;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, chmodat, makedev, mknodat, openat};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen,
};

use crate::NodeNumber;

pub struct Mounts {
    pub view: OwnedFd,
    pub nodes: OwnedFd,
    /// The preload and the manifest.
    pub library: OwnedFd,
}

impl Mounts {
    /// Also returns the `/dev/fuse` descriptor on which the view is to be served.
    pub(super) fn new(instance: &str) -> anyhow::Result<(Mounts, OwnedFd)> {
        let fuse = File::options().read(true).write(true).open("/dev/fuse");
        let fuse = fuse.context("cannot open /dev/fuse (run `modprobe fuse`, as root)")?;
        let number = fuse.as_raw_fd().to_string();
        let options = [
            ("subtype", "rdmaproxy"),
            ("fd", &number),
            ("rootmode", "40000"),
            ("user_id", "0"),
            ("group_id", "0"),
            ("allow_other", ""),
            ("default_permissions", ""),
            ("ro", ""),
        ];
        let (no_devices, no_programs) = (
            MountAttrFlags::MOUNT_ATTR_NODEV,
            MountAttrFlags::MOUNT_ATTR_NOEXEC,
        );
        let small = [("mode", "755"), ("size", "1m"), ("nr_inodes", "1k")];
        let mounts = Mounts {
            view: mount(
                "fuse",
                instance,
                &options,
                no_devices | no_programs | MountAttrFlags::MOUNT_ATTR_RDONLY,
            )?,
            nodes: mount("tmpfs", instance, &small, no_programs)?,
            library: mount("tmpfs", instance, &small, no_devices)?,
        };
        Ok((mounts, fuse.into()))
    }

    /// Any user of the sandbox may open it, as udev lets any user of a host.
    pub(super) fn add_node(&self, node: &NodeNumber) -> anyhow::Result<()> {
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

    pub(super) fn add_file(&self, name: &str, contents: &[u8]) -> anyhow::Result<File> {
        create_file(&self.library, name, contents)
    }

    /// Unlike the library, the nodes have the same path in every sandbox.
    pub(super) fn add_file_beside_nodes(
        &self,
        name: &str,
        contents: &[u8],
    ) -> anyhow::Result<File> {
        create_file(&self.nodes, name, contents)
    }
}

fn create_file(directory: &OwnedFd, name: &str, contents: &[u8]) -> anyhow::Result<File> {
    let mode = Mode::from_raw_mode(0o444);
    let file = openat(
        directory,
        name,
        OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC,
        mode,
    )?;
    rustix::fs::fchmod(&file, mode)?;
    let mut file = File::from(file);
    file.write_all(contents)
        .with_context(|| format!("cannot write {name}"))?;
    Ok(file)
}

/// An option with an empty value is a flag.
fn mount(
    kind: &str,
    source: &str,
    options: &[(&str, &str)],
    attributes: MountAttrFlags,
) -> anyhow::Result<OwnedFd> {
    let create = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        for (key, value) in [("source", source)].iter().chain(options) {
            if value.is_empty() {
                fsconfig_set_flag(&context, *key)
            } else {
                fsconfig_set_string(&context, *key, *value)
            }?;
        }
        fsconfig_create(&context)?;
        fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            attributes | MountAttrFlags::MOUNT_ATTR_NOSUID,
        )
    };
    create().with_context(|| {
        format!("cannot mount a {kind} file system (it takes CAP_SYS_ADMIN; run it as root)")
    })
}
