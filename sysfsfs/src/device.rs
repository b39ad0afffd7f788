use std::fmt;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use crate::names::{file_name, natural_key, parent};
use crate::pci::PciFunction;
use crate::tree::{Identity, Kind, Metadata, Tree};

/// A device's node under `/dev/infiniband`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uverbs {
    pub name: String,
    pub major: u32,
    pub minor: u32,
}

/// The logical state of a port (`enum ib_port_state`).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PortState {
    Down,
    Init,
    Armed,
    Active,
    ActiveDefer,
}

/// One incarnation of an RDMA device. It never stands for a later device of the same name or
/// number. Values are read when asked for, and are `None` or empty once it is removed.
#[derive(Clone)]
pub struct Device(Arc<Incarnation>);

struct Incarnation {
    tree: Tree,
    name: String,
    directory: PathBuf,
    identity: Identity,
    verbs: Option<VerbsDirectory>,
}

pub(crate) struct VerbsDirectory {
    path: PathBuf,
    identity: Identity,
    /// A capture may lack the numbers.
    node: Option<Uverbs>,
}

impl VerbsDirectory {
    /// Each with the name of its device.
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

/// The device that a `uverbsN` or `umadN` directory belongs to. Where a capture lacks the
/// `ibdev` file, that is the function's only device.
pub(crate) fn owner_name(tree: &Tree, directory: &Path) -> Option<String> {
    tree.text(directory.join("ibdev")).or_else(|| {
        let siblings = tree.names(parent(parent(directory)).join("infiniband"));
        let [only] = siblings
            .try_into()
            .ok()
            .filter(|_| directory.starts_with("devices"))?;
        Some(only)
    })
}

impl Device {
    pub(crate) fn new(
        tree: &Tree,
        name: String,
        directory: PathBuf,
        metadata: &Metadata,
        verbs: Option<VerbsDirectory>,
    ) -> Option<Self> {
        let identity = metadata.identity;
        identity.settle();
        let unchanged =
            metadata.kind == Kind::Directory && tree.identity(&directory) == Some(identity);
        unchanged.then(|| {
            Self(Arc::new(Incarnation {
                tree: tree.clone(),
                name,
                directory,
                identity,
                verbs,
            }))
        })
    }

    /// The name that the device had when it was found.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn uverbs(&self) -> Option<&Uverbs> {
        self.0.verbs.as_ref()?.node.as_ref()
    }

    /// False for good once the device is removed, or moved to another network namespace
    /// (the kernel then makes its uverbs node anew). A renamed device stays present.
    pub fn is_present(&self) -> bool {
        self.directory().is_some()
    }

    /// The device's directory now, relative to `/sys`.
    pub fn directory(&self) -> Option<PathBuf> {
        let Incarnation {
            tree,
            directory,
            identity,
            verbs,
            ..
        } = &*self.0;
        let is_ours = |path: &PathBuf| tree.identity(path) == Some(*identity);
        let renamed = || Some(directory.with_file_name(owner_name(tree, &verbs.as_ref()?.path)?));
        let current = Some(directory.clone())
            .filter(is_ours)
            .or_else(|| renamed().filter(is_ours));
        current.filter(|_| self.keeps_its_node(tree))
    }

    pub(crate) fn keeps_its_node(&self, tree: &Tree) -> bool {
        self.0
            .verbs
            .as_ref()
            .is_none_or(|verbs| tree.identity(&verbs.path) == Some(verbs.identity))
    }

    pub(crate) fn identity(&self) -> Identity {
        self.0.identity
    }

    /// A file below the device's directory, such as `fw_ver` or `ports/1/rate`, trimmed.
    pub fn attribute(&self, path: impl AsRef<Path>) -> Option<String> {
        let value = self.0.tree.text(self.directory()?.join(path));
        value.filter(|_| self.is_present())
    }

    /// As printed: `0002:c903:00f9:bfa0` is `0x0002_c903_00f9_bfa0`.
    pub fn node_guid(&self) -> Option<u64> {
        u64::from_str_radix(&self.attribute("node_guid")?.replace(':', ""), 16).ok()
    }

    pub fn ports(&self) -> Vec<u32> {
        self.names("ports")
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect()
    }

    pub fn port_state(&self, port: u32) -> Option<PortState> {
        match self
            .attribute(format!("ports/{port}/state"))?
            .split_once(':')?
            .0
        {
            "1" => Some(PortState::Down),
            "2" => Some(PortState::Init),
            "3" => Some(PortState::Armed),
            "4" => Some(PortState::Active),
            "5" => Some(PortState::ActiveDefer),
            _ => None,
        }
    }

    /// `InfiniBand`, `Ethernet` or `Unknown`.
    pub fn link_layer(&self, port: u32) -> Option<String> {
        self.attribute(format!("ports/{port}/link_layer"))
    }

    /// The number of slots in a port's GID table.
    pub fn gid_table_len(&self, port: u32) -> u32 {
        let Some(directory) = self.directory() else {
            return 0;
        };
        let slots = self
            .0
            .tree
            .list(&directory.join(format!("ports/{port}/gids")));
        slots.map_or(0, |slots| slots.len() as u32)
    }

    /// A slot of a port's GID table: `::` if it is empty, and `None` past the end of the table.
    pub fn gid(&self, port: u32, index: u32) -> Option<Ipv6Addr> {
        let text = self.attribute(format!("ports/{port}/gids/{index}"))?;
        text.parse().ok()
    }

    /// The netdevs of the device's function or subfunction that are in this tree's network namespace.
    pub fn own_netdevs(&self) -> Vec<String> {
        self.parent_directory()
            .map(|path| self.0.tree.names(path.join("net")))
            .unwrap_or_default()
    }

    /// The netdevs of the device's function, and those that its ports run on (a bond, or the
    /// netdev under a soft device).
    pub fn netdevs(&self) -> Vec<String> {
        let mut netdevs = self.own_netdevs();
        netdevs.extend(self.underlying_netdevs());
        netdevs.sort_by_cached_key(|name| natural_key(name));
        netdevs.dedup();
        netdevs
    }

    /// The function that the device, or its subfunction, belongs to. Soft devices have none.
    pub fn pci(&self) -> Option<PciFunction> {
        PciFunction::enclosing(&self.0.tree, &self.parent_directory()?)
    }

    /// Whether the device's parent is a part of a PCI function, such as an mlx5 scalable function.
    pub fn is_subfunction(&self) -> bool {
        let both = self.pci().zip(self.parent_directory());
        both.is_some_and(|(function, parent)| function.directory() != parent)
    }

    /// Whether it is a software device on a netdev, such as rxe or siw.
    pub fn is_soft(&self) -> bool {
        self.parent_directory().is_none() || self.attribute("parent").is_some()
    }

    /// Whether it serves only fabric management, as the `smi` device of a multi-plane card does.
    /// The kernel makes a uverbs node for the card's other device, and never for this one.
    pub fn is_management_only(&self) -> bool {
        let has_a_node = |parent: PathBuf| {
            let nodes = self.0.tree.names(parent.join("infiniband_verbs"));
            let is_anothers = |node: &String| {
                let directory = parent.join("infiniband_verbs").join(node);
                owner_name(&self.0.tree, &directory).is_some_and(|owner| owner != self.name())
            };
            nodes.iter().any(is_anothers)
        };
        self.0.verbs.is_none() && self.parent_directory().is_some_and(has_a_node)
    }

    /// The function that carries the traffic: [`Self::pci`], or that of a soft device's netdev.
    pub fn carrier(&self) -> Option<PciFunction> {
        let tree = &self.0.tree;
        let of_netdev = |name| {
            PciFunction::enclosing(tree, &tree.resolve(Path::new("class/net").join(name))?.0)
        };
        self.pci()
            .or_else(|| self.underlying_netdevs().into_iter().find_map(of_netdev))
    }

    /// The node of [`Self::carrier`]; `None` where the kernel says -1.
    pub fn numa_node(&self) -> Option<u32> {
        self.carrier()?.numa_node()
    }

    /// The driver of the parent device, such as `mlx5_core`. Soft devices have none.
    pub fn driver(&self) -> Option<String> {
        let link = self
            .0
            .tree
            .read_link(&self.parent_directory()?.join("driver"))
            .ok()?;
        Some(file_name(&link).to_owned())
    }

    fn underlying_netdevs(&self) -> Vec<String> {
        let of_port = |port| self.attribute(format!("ports/{port}/gid_attrs/ndevs/0"));
        let names = self
            .attribute("parent")
            .into_iter()
            .chain(self.ports().into_iter().filter_map(of_port));
        names
            .filter(|name| !name.is_empty() && !name.contains('/'))
            .collect()
    }

    fn parent_directory(&self) -> Option<PathBuf> {
        let directory = self.directory()?;
        if let Some((linked, _)) = self.0.tree.resolve(directory.join("device")) {
            return Some(linked);
        }
        let above = parent(parent(&directory));
        (above.starts_with("devices") && above != Path::new("devices/virtual"))
            .then(|| above.to_owned())
    }

    fn names(&self, path: &str) -> Vec<String> {
        self.directory()
            .map(|directory| self.0.tree.names(directory.join(path)))
            .unwrap_or_default()
    }
}

/// Equal devices are the same incarnation, whatever they were named when found.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        let node = |device: &Self| device.0.verbs.as_ref().map(|verbs| verbs.identity);
        self.identity() == other.identity() && node(self) == node(other)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
