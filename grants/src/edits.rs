//! What a container needs in order to use a grant.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::NODES;
use rustix::fs::{Mode, OFlags, fchmod, openat};
use worker::{Manifest, Mounts};

use crate::served::{DEVICES_VARIABLE, Served};

/// Paths in a container. The library is under `/dev`, where a read-only root is no obstacle.
pub const PRELOAD: &str = "/dev/rdmaproxy/librdmaproxy-preload.so";
pub const PRELOAD_LIST: &str = "/etc/ld.so.preload";
const LIBRARY: &str = "/dev/rdmaproxy";

const PRELOAD_LIST_NAME: &str = "ld.so.preload";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edits {
    /// For the device cgroup to allow, for reading and writing. The nodes themselves are in a mount.
    pub devices: Vec<DeviceNode>,
    /// In order.
    pub mounts: Vec<Bind>,
    pub env: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceNode {
    pub container_path: PathBuf,
    pub host_path: PathBuf,
    pub major: u32,
    pub minor: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bind {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    pub read_only: bool,
}

impl Edits {
    /// `covers` is one of the manifest's two lists.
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
            env: vec![(DEVICES_VARIABLE.to_owned(), manifest.devices.join(","))],
        }
    }
}

impl Bind {
    pub fn new(host_path: PathBuf, container_path: impl Into<PathBuf>) -> Bind {
        Bind {
            host_path,
            container_path: container_path.into(),
            read_only: true,
        }
    }

    /// In a user namespace, a bind that is made read-only must repeat the restrictions of its source.
    pub fn options(&self) -> Vec<&'static str> {
        let is_at = |path| self.container_path.starts_with(path);
        let wanted = [
            ("ro", self.read_only),
            ("nodev", !is_at(NODES)),
            ("noexec", !is_at(LIBRARY)),
        ];
        let wanted = wanted.into_iter().filter(|(_, is_wanted)| *is_wanted);
        ["bind", "private", "nosuid"]
            .into_iter()
            .chain(wanted.map(|(option, _)| option))
            .collect()
    }
}

/// Puts a container's `/etc/ld.so.preload` beside the library.
pub(super) fn add_preload_list(mounts: &Mounts) -> anyhow::Result<()> {
    let mode = Mode::from_raw_mode(0o444);
    let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = openat(&mounts.library, PRELOAD_LIST_NAME, flags, mode)?;
    fchmod(&file, mode)?;
    writeln!(File::from(file), "{PRELOAD}").context("cannot write ld.so.preload")
}
