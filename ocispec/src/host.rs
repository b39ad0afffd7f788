//! Reads what the checks of a spec need to know about the host: its own RDMA device nodes, the devices behind them,
//! and where its paths lead. A copy of another machine's `sys` and `dev` can stand in for the host.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::{NODES, files};
use sysfsfs::{Device, Sysfs};

/// The major number of the kernel's nodes for verbs (uverbs) and for fabric management (umad, issm). The nodes that the
/// proxy serves in their place have it too.
pub const INFINIBAND_MAJOR: i64 = 231;
/// The kernel's own nodes with [`INFINIBAND_MAJOR`] have minor numbers below this. The proxy's nodes have minors from
/// 65536 up, so the minor tells the two apart.
pub const KERNEL_MINOR_LIMIT: i64 = 256;

/// A character device's major and minor number, in the type that an OCI spec uses.
pub type DeviceNumber = (i64, i64);

/// The host's file system, or a directory that stands in for it.
pub struct HostRoot {
    /// The directory that holds the host's `sys` and `dev`.
    root: PathBuf,
}

/// One of the host's own RDMA device nodes.
#[derive(Clone, Debug)]
pub struct HostNode {
    /// The file name in `/dev/infiniband`, such as `uverbs0` or `rdma_cm`.
    pub name: String,
    /// The node's major and minor number.
    pub number: DeviceNumber,
}

impl HostNode {
    /// Whether this is a node for verbs, as opposed to rdma_cm or a management node.
    pub fn is_uverbs(&self) -> bool {
        self.name.starts_with("uverbs")
    }

    /// The node's path, in `/dev/infiniband`.
    pub fn path(&self) -> PathBuf {
        Path::new(NODES).join(&self.name)
    }
}

impl HostRoot {
    /// The host at `root`, which holds a copy of a machine's `sys` and `dev`. `None` is this machine.
    pub fn at(root: Option<PathBuf>) -> HostRoot {
        HostRoot {
            root: root.unwrap_or_else(|| "/".into()),
        }
    }

    /// The path at which this process finds the host's path `absolute`.
    pub fn path(&self, absolute: impl AsRef<Path>) -> PathBuf {
        let absolute = absolute.as_ref();
        self.root
            .join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    /// Resolves the symbolic links in a path of the host. Returns the path as it is if nothing is there.
    pub(crate) fn resolve(&self, absolute: &Path) -> PathBuf {
        let below_root = || {
            let (root, path) = (self.root.canonicalize(), self.path(absolute).canonicalize());
            Some(Path::new("/").join(path.ok()?.strip_prefix(root.ok()?).ok()?))
        };
        below_root().unwrap_or_else(|| absolute.to_owned())
    }

    /// Reads a small file of the host, without the white space around its text. `None` if it cannot be read.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.path(path)).ok()?.trim().to_owned())
    }

    /// Reads the number of the device whose directory in the host's sysfs is `directory`.
    pub fn device_number(&self, directory: &Path) -> Option<DeviceNumber> {
        let numbers = self.text(directory.join("dev"))?;
        let (major, minor) = numbers.split_once(':')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    }

    /// Lists every uverbs, umad, issm and rdma_cm node, in whichever network namespace its device is. One whose number
    /// cannot be read from sysfs is left out.
    pub fn nodes(&self) -> Vec<HostNode> {
        let members_of = |class: &'static str| {
            let names = files::names_in(&self.path(class)).unwrap_or_default();
            names
                .into_iter()
                .map(move |name| Path::new(class).join(name))
        };
        let classes = ["/sys/class/infiniband_verbs", "/sys/class/infiniband_mad"];
        let members = classes.into_iter().flat_map(members_of);
        let node = |member: PathBuf| {
            Some(HostNode {
                name: member.file_name()?.to_str()?.to_owned(),
                number: self.device_number(&member)?,
            })
        };
        let all = members.chain(["/sys/class/misc/rdma_cm".into()]);
        all.filter_map(node).collect()
    }

    /// Opens the host's sysfs, as the network namespace at `network` sees it, or else as this process does. A copy of
    /// a machine has no namespaces, so `network` is then ignored.
    pub fn sysfs(&self, network: Option<&Path>) -> anyhow::Result<Sysfs> {
        Ok(match network {
            _ if self.root != Path::new("/") => Sysfs::at(&self.root)?,
            Some(path) => {
                let namespace =
                    File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
                Sysfs::of_network(namespace.as_fd())?
            }
            None => Sysfs::host()?,
        })
    }

    /// The devices behind the uverbs nodes `nodes`, as [`Self::sysfs`] shows them for `network`. Returns `None` if the
    /// device of any node does not show there.
    pub fn devices_of(
        &self,
        nodes: &[HostNode],
        network: Option<&Path>,
    ) -> anyhow::Result<Option<Vec<Device>>> {
        let mut devices = self.sysfs(network)?.devices()?;
        devices.retain(|device| {
            let name = device.uverbs().map(|uverbs| &uverbs.name);
            nodes.iter().any(|node| Some(&node.name) == name)
        });
        Ok((devices.len() == nodes.len()).then_some(devices))
    }
}
