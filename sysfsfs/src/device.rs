//! An RDMA device as sysfs describes it: its uverbs node, ports, netdevs and PCI function.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::{Itertools, chain};
use serde::Serialize;

use crate::names::{natural_key, parent};
use crate::pci::PciFunction;
use crate::tree::{FileIdentity, FileKind, Metadata, Tree};

/// A device's character device under `/dev/infiniband`, through which programs make verbs calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uverbs {
    /// The file name, such as `uverbs0`.
    pub name: String,
    /// The major device number on the host.
    pub major: u32,
    /// The minor device number on the host.
    pub minor: u32,
}

/// The logical state of a port (`enum ib_port_state`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PortState {
    /// The link is down.
    Down,
    /// The link is up, and the subnet manager has not configured the port yet.
    Init,
    /// The port is configured, and does not send data yet.
    Armed,
    /// The port carries data.
    Active,
    /// The port was active, and is recovering from a link error.
    ActiveDefer,
}

/// A handle to one RDMA device. It is bound to the device's sysfs directory, so it follows a rename and never
/// refers to a later device with the same name or number.
///
/// Each method reads the tree anew, and returns `None` or an empty list once the device is removed.
#[derive(Clone)]
pub struct Device {
    found: Arc<DeviceInstance>,
    stable_name: Option<Arc<str>>,
}

/// What was recorded about a device when it was found.
struct DeviceInstance {
    tree: Tree,
    name: String,
    /// The device's directory at that time, with links resolved.
    directory: PathBuf,
    /// The identity of that directory, which a rename keeps.
    identity: FileIdentity,
    /// The device's `uverbsN` directory, if it has one.
    verbs: Option<VerbsDirectory>,
}

/// A `uverbsN` directory, as linked from `class/infiniband_verbs`.
pub(crate) struct VerbsDirectory {
    path: PathBuf,
    identity: FileIdentity,
    /// The node that the directory's `dev` file describes. A capture, a saved copy of sysfs, may lack that file.
    node: Option<Uverbs>,
}

impl VerbsDirectory {
    /// Lists every `uverbsN` directory of the tree, each with the name of its device.
    pub fn all(tree: &Tree) -> impl Iterator<Item = (String, Self)> {
        let class = Path::new("class/infiniband_verbs");
        tree.names(class).into_iter().filter_map(move |name| {
            let (path, metadata) = tree.resolve(class.join(&name))?;
            let node = tree.text(path.join("dev")).and_then(|numbers| {
                let (major, minor) = numbers.split_once(':')?;
                Some(Uverbs {
                    name,
                    major: major.parse().ok()?,
                    minor: minor.parse().ok()?,
                })
            });
            Some((
                owner_name(tree, &path)?,
                Self {
                    path,
                    identity: metadata.identity,
                    node,
                },
            ))
        })
    }
}

/// Returns the name of the device that a `uverbsN` or `umadN` directory belongs to, from its `ibdev` file. If
/// a capture lacks that file, it is the name of the parent function's only device.
pub(crate) fn owner_name(tree: &Tree, directory: &Path) -> Option<String> {
    tree.text(directory.join("ibdev")).or_else(|| {
        let siblings = tree.names(parent(parent(directory)).join("infiniband"));
        let only = siblings.into_iter().exactly_one().ok();
        only.filter(|_| directory.starts_with("devices"))
    })
}

impl Device {
    /// Makes the handle for `directory`. Returns `None` unless that is still the directory that `metadata`
    /// describes. It may sleep for a clock tick, if the directory is newer than that.
    pub(crate) fn new(
        tree: &Tree,
        name: String,
        directory: PathBuf,
        metadata: &Metadata,
        verbs: Option<VerbsDirectory>,
    ) -> Option<Self> {
        let identity = metadata.identity;
        identity.wait_until_unique();
        let unchanged =
            metadata.kind == FileKind::Directory && tree.identity(&directory) == Some(identity);
        unchanged.then(|| Self {
            found: Arc::new(DeviceInstance {
                tree: tree.clone(),
                name,
                directory,
                identity,
                verbs,
            }),
            stable_name: None,
        })
    }

    /// The name that the device had when it was found.
    pub fn name(&self) -> &str {
        &self.found.name
    }

    /// The name that a view gives the device in place of the host's, if it has one.
    pub fn stable_name(&self) -> Option<&str> {
        self.stable_name.as_deref()
    }

    /// The name by which a sandbox knows the device: its stable name, or else [`Self::name`].
    pub fn sandbox_name(&self) -> &str {
        self.stable_name().unwrap_or(self.name())
    }

    /// Returns the same device with this stable name, or with none.
    #[must_use]
    pub fn with_stable_name(mut self, name: Option<&str>) -> Self {
        self.stable_name = name.map(Arc::from);
        self
    }

    /// The device's uverbs node. There is none without `ib_uverbs`, or for a management-only device.
    pub fn uverbs(&self) -> Option<&Uverbs> {
        self.found.verbs.as_ref()?.node.as_ref()
    }

    /// Whether the device still exists, under any name. This becomes false for good once the device is
    /// removed, or moved to another network namespace (the kernel then recreates its uverbs node).
    pub fn is_present(&self) -> bool {
        self.directory().is_some()
    }

    /// The device's current directory, relative to `/sys`, or `None` if the device is gone.
    pub fn directory(&self) -> Option<PathBuf> {
        let (found, tree) = (&self.found, &self.found.tree);
        let is_ours = |path: &PathBuf| tree.identity(path) == Some(found.identity);
        let renamed = || {
            let name = owner_name(tree, &found.verbs.as_ref()?.path)?;
            Some(found.directory.with_file_name(name))
        };
        Some(found.directory.clone())
            .filter(is_ours)
            .or_else(|| renamed().filter(is_ours))
            .filter(|_| self.has_same_uverbs(tree))
    }

    /// Whether the `uverbsN` directory in `tree` is still the one that was found with the device. True for a
    /// device that had none.
    pub(crate) fn has_same_uverbs(&self, tree: &Tree) -> bool {
        self.found
            .verbs
            .as_ref()
            .is_none_or(|verbs| tree.identity(&verbs.path) == Some(verbs.identity))
    }

    /// The identity of the device's directory.
    pub(crate) fn identity(&self) -> FileIdentity {
        self.found.identity
    }

    /// Reads a file below the device's directory, such as `fw_ver` or `ports/1/rate`, and trims it.
    pub fn attribute(&self, path: impl AsRef<Path>) -> Option<String> {
        let value = self.found.tree.text(self.directory()?.join(path));
        // Check again after the read, which may have reached a new device of the same name.
        value.filter(|_| self.is_present())
    }

    /// The port numbers, in ascending order.
    pub fn ports(&self) -> Vec<u32> {
        let ports = self
            .directory()
            .map(|device| self.found.tree.names(device.join("ports")));
        let names = ports.iter().flatten();
        names.filter_map(|name| name.parse().ok()).collect()
    }

    /// A port's logical state.
    pub fn port_state(&self, port: u32) -> Option<PortState> {
        let state = self.attribute(format!("ports/{port}/state"))?;
        match state.split_once(':')?.0 {
            "1" => Some(PortState::Down),
            "2" => Some(PortState::Init),
            "3" => Some(PortState::Armed),
            "4" => Some(PortState::Active),
            "5" => Some(PortState::ActiveDefer),
            _ => None,
        }
    }

    /// A port's link layer: `InfiniBand`, `Ethernet` or `Unknown`.
    pub fn link_layer(&self, port: u32) -> Option<String> {
        self.attribute(format!("ports/{port}/link_layer"))
    }

    /// The number of slots in a port's GID table, or 0 if the table cannot be read.
    pub fn gid_table_len(&self, port: u32) -> u32 {
        let list = |device: PathBuf| {
            self.found
                .tree
                .list(&device.join(format!("ports/{port}/gids")))
        };
        let slots = self.directory().and_then(|device| list(device).ok());
        slots.map_or(0, |slots| slots.len().try_into().unwrap_or(u32::MAX))
    }

    /// Reads a slot of a port's GID table. Returns `::` for an empty slot, and `None` past the end.
    pub fn gid(&self, port: u32, index: u32) -> Option<Ipv6Addr> {
        let text = self.attribute(format!("ports/{port}/gids/{index}"))?;
        text.parse().ok()
    }

    /// The netdevs of the device's function or subfunction that are in this tree's network namespace.
    pub fn own_netdevs(&self) -> Vec<String> {
        self.parent_directory()
            .map(|path| self.found.tree.names(path.join("net")))
            .unwrap_or_default()
    }

    /// The netdevs of the device's function, and those that its ports run on (a bond, or the netdev under a
    /// software device such as rxe).
    pub fn netdevs(&self) -> Vec<String> {
        let mut netdevs = self.own_netdevs();
        netdevs.extend(self.underlying_netdevs());
        netdevs.sort_by_cached_key(|name| natural_key(name));
        netdevs.dedup();
        netdevs
    }

    /// The PCI function that the device, or its subfunction, belongs to. Soft devices have none.
    pub fn pci(&self) -> Option<PciFunction> {
        PciFunction::enclosing(&self.found.tree, &self.parent_directory()?)
    }

    /// Whether the device's parent is a part of a PCI function, such as an mlx5 scalable function.
    pub fn is_subfunction(&self) -> bool {
        let both = self.pci().zip(self.parent_directory());
        both.is_some_and(|(function, parent)| function.directory() != parent)
    }

    /// Whether this is a software device on a netdev, such as rxe or siw.
    pub fn is_soft(&self) -> bool {
        self.parent_directory().is_none() || self.attribute("parent").is_some()
    }

    /// Whether the device serves only fabric management, as the `smi` device of a multi-plane card does. The
    /// kernel makes a uverbs node for the card's other device, and never for this one.
    pub fn is_management_only(&self) -> bool {
        let tree = &self.found.tree;
        let has_anothers_node = |parent: PathBuf| {
            let mut nodes = tree.paths(parent.join("infiniband_verbs"));
            nodes.any(|node| owner_name(tree, &node).is_some_and(|owner| owner != self.name()))
        };
        self.found.verbs.is_none() && self.parent_directory().is_some_and(has_anothers_node)
    }

    /// The PCI function that carries the device's traffic: [`Self::pci`], or that of a soft device's netdev.
    pub fn underlying_pci(&self) -> Option<PciFunction> {
        let tree = &self.found.tree;
        let of_netdev = |name| {
            PciFunction::enclosing(tree, &tree.resolve(Path::new("class/net").join(name))?.0)
        };
        self.pci()
            .or_else(|| self.underlying_netdevs().into_iter().find_map(of_netdev))
    }

    /// The driver of the parent device, such as `mlx5_core`. Soft devices have none.
    pub fn driver(&self) -> Option<String> {
        self.found
            .tree
            .link_name(&self.parent_directory()?.join("driver"))
    }

    /// The netdevs that the device runs on: a soft device's `parent`, and that of each port's GID 0.
    fn underlying_netdevs(&self) -> Vec<String> {
        let of_port = |port| self.attribute(format!("ports/{port}/gid_attrs/ndevs/0"));
        let parent = self.attribute("parent");
        chain(parent, self.ports().into_iter().filter_map(of_port))
            .filter(|name| !name.is_empty() && !name.contains('/'))
            .collect()
    }

    /// The directory of the device's parent in the kernel's device model, usually a PCI function. Returns
    /// `None` for a virtual device.
    fn parent_directory(&self) -> Option<PathBuf> {
        let directory = self.directory()?;
        if let Some((linked, _)) = self.found.tree.resolve(directory.join("device")) {
            return Some(linked);
        }
        // A capture may lack the `device` link. The layout is PARENT/infiniband/NAME.
        let above = parent(parent(&directory));
        (above.starts_with("devices") && above != Path::new("devices/virtual"))
            .then(|| above.to_owned())
    }
}

/// Two handles are equal if they refer to the same device, whatever its name was when each was made.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        let node = |device: &Self| device.found.verbs.as_ref().map(|verbs| verbs.identity);
        self.identity() == other.identity() && node(self) == node(other)
    }
}

impl Eq for Device {}

/// Names the device for a message on the host: as the host does, and as the sandbox does if that differs.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.name(), self.sandbox_name()) {
            (host, own) if host == own => f.write_str(host),
            (host, own) => write!(f, "{host} ({own} in the sandbox)"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
