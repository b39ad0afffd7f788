//! The host's own RDMA nodes, and the devices behind them.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use common::NODES;
use sysfsfs::{Device, Sysfs};

pub const INFINIBAND_MAJOR: i64 = 231;
/// The kernel's own nodes of that major lie below this, and ours far above.
pub const KERNEL_MINORS: i64 = 256;

/// A character device's major and minor.
pub type Number = (i64, i64);

pub struct HostRoot {
    /// What holds its `sys` and `dev`.
    root: PathBuf,
}

#[derive(Clone, Debug)]
pub struct HostNode {
    pub name: String,
    pub number: Number,
}

impl HostNode {
    pub fn is_uverbs(&self) -> bool {
        self.name.starts_with("uverbs")
    }

    pub fn path(&self) -> PathBuf {
        Path::new(NODES).join(&self.name)
    }
}

impl HostRoot {
    /// This machine, unless `root` names a copy of another's `sys` and `dev`.
    pub fn at(root: Option<PathBuf>) -> HostRoot {
        HostRoot {
            root: root.unwrap_or_else(|| "/".into()),
        }
    }

    pub fn path(&self, absolute: impl AsRef<Path>) -> PathBuf {
        let absolute = absolute.as_ref();
        self.root
            .join(absolute.strip_prefix("/").unwrap_or(absolute))
    }

    /// Where a path leads on this host, or the path itself if nothing is there.
    pub fn resolve(&self, absolute: &Path) -> PathBuf {
        let below_root = || {
            let (root, path) = (self.root.canonicalize(), self.path(absolute).canonicalize());
            Some(Path::new("/").join(path.ok()?.strip_prefix(root.ok()?).ok()?))
        };
        below_root().unwrap_or_else(|| absolute.to_owned())
    }

    /// A short file, trimmed.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.path(path)).ok()?.trim().to_owned())
    }

    /// Every uverbs, umad, issm and rdma_cm node, in whichever network namespace its device is.
    pub fn nodes(&self) -> Vec<HostNode> {
        let members = ["/sys/class/infiniband_verbs", "/sys/class/infiniband_mad"]
            .into_iter()
            .flat_map(|class| {
                let entries = fs::read_dir(self.path(class))
                    .into_iter()
                    .flatten()
                    .flatten();
                entries.map(move |entry| Path::new(class).join(entry.file_name()))
            });
        let node = |member: PathBuf| {
            let numbers = self.text(member.join("dev"))?;
            let (major, minor) = numbers.split_once(':')?;
            Some(HostNode {
                name: member.file_name()?.to_str()?.to_owned(),
                number: (major.parse().ok()?, minor.parse().ok()?),
            })
        };
        let all = members.chain(["/sys/class/misc/rdma_cm".into()]);
        all.filter_map(node).collect()
    }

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

    /// The devices of these nodes, if a network namespace has them all.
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
