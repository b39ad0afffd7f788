//! The changes that give a container a grant (a set of RDMA devices that a worker process serves): bind mounts, device
//! rules and environment variables. They are in a neutral form, from which OCI specs, Container Device Interface (CDI)
//! specs and answers to the kubelet are made.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::NODES;
use rustix::fs::{Mode, OFlags, fchmod, openat};
use worker::{Manifest, Mounts};

use crate::served::{DEVICES_VARIABLE, Served};

/// The path in a container of the preload, the library that verbs programs need in order to use the proxy's nodes.
pub const PRELOAD: &str = "/dev/rdmaproxy/librdmaproxy-preload.so";
/// The path in a container of the file that makes the dynamic loader load the preload into every program.
pub const PRELOAD_LIST: &str = "/etc/ld.so.preload";
/// The mount point in a container of the preload's directory. It is under `/dev`, so that a read-only root is no
/// obstacle.
const LIBRARY: &str = "/dev/rdmaproxy";

/// The name, in the worker's library mount, of the file that is bound at [`PRELOAD_LIST`].
const PRELOAD_LIST_NAME: &str = "ld.so.preload";

/// All that a container needs in order to use one grant.
pub struct Edits {
    /// The nodes that the device cgroup must allow for reading and writing. The files themselves come with a mount.
    pub devices: Vec<DeviceNode>,
    /// The bind mounts, in the order in which to make them.
    pub mounts: Vec<Bind>,
    /// The environment variables, as names and values.
    pub env: Vec<(String, String)>,
}

/// One of the character devices that the worker serves.
pub struct DeviceNode {
    /// Its path in the container, under `/dev/infiniband`.
    pub container_path: PathBuf,
    /// Its path on the host, in the grant's directory.
    pub host_path: PathBuf,
    /// Its major device number.
    pub major: u32,
    /// Its minor device number, which is not that of the host's real node.
    pub minor: u32,
}

/// A bind mount from the host into a container.
pub struct Bind {
    /// The source of the mount.
    pub host_path: PathBuf,
    /// The mount point.
    pub container_path: PathBuf,
    /// Whether the mount is read-only.
    pub read_only: bool,
}

impl Edits {
    /// Returns the edits for the worker that is mounted in `served`. `covers` names the directories of its filtered
    /// sysfs to bind over `/sys`: `manifest.covers` for a container on the host's kernel, or `manifest.runsc_covers`
    /// under gVisor.
    pub fn new(served: &Served, manifest: &Manifest, covers: &[PathBuf]) -> Edits {
        let devices = manifest.nodes.iter().map(|node| DeviceNode {
            container_path: Path::new(NODES).join(&node.name),
            host_path: served.nodes().join(&node.name),
            major: node.major,
            minor: node.minor,
        });
        let view = covers
            .iter()
            .map(|cover| Bind::new(served.view().join(cover), Path::new("/sys").join(cover)));
        let rest = [
            Bind::new(served.nodes(), NODES),
            Bind::new(served.library(), LIBRARY),
            Bind::new(served.library().join(PRELOAD_LIST_NAME), PRELOAD_LIST),
        ];
        Edits {
            devices: devices.collect(),
            mounts: view.chain(rest).collect(),
            env: vec![(
                DEVICES_VARIABLE.to_owned(),
                manifest.sandbox_names().join(","),
            )],
        }
    }
}

impl Bind {
    /// Returns a read-only bind mount.
    pub fn new(host_path: PathBuf, container_path: impl Into<PathBuf>) -> Bind {
        Bind {
            host_path,
            container_path: container_path.into(),
            read_only: true,
        }
    }

    /// Returns the mount options, for an OCI or CDI spec. They repeat the restrictions of the source, because in a user
    /// namespace the kernel refuses a read-only remount that would drop one.
    pub fn options(&self) -> Vec<&'static str> {
        let is_at = |path| self.container_path.starts_with(path);
        let mut options = vec!["bind", "private", "nosuid"];
        options.extend(self.read_only.then_some("ro"));
        options.extend((!is_at(NODES)).then_some("nodev"));
        options.extend((!is_at(LIBRARY)).then_some("noexec"));
        options
    }
}

/// Writes the file that becomes a container's `/etc/ld.so.preload` into the worker's library mount.
pub(super) fn add_preload_list(mounts: &Mounts) -> anyhow::Result<()> {
    let mode = Mode::from_raw_mode(0o444);
    let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = openat(&mounts.library, PRELOAD_LIST_NAME, flags, mode)?;
    fchmod(&file, mode)?;
    writeln!(File::from(file), "{PRELOAD}").context("cannot write ld.so.preload")
}
