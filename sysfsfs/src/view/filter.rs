//! Decides, from the tree as it is now, what a reader may see.

use std::path::Path;

use super::rules::{Gate, gates};
use super::{Reader, View};
use crate::Device;
use crate::device::owner_name;
use crate::names::parent;
use crate::tree::{Kind, Tree};

impl View {
    /// Call this after reading from `path`. A grant never comes back, so what passes then was
    /// not read from a device that took a granted one's name.
    pub(super) fn shows(&self, reader: &Reader, path: &Path) -> bool {
        self.passes_all(reader, &gates(path))
    }

    pub(super) fn passes_all(&self, reader: &Reader, gates: &[(Gate, &Path)]) -> bool {
        gates
            .iter()
            .all(|(gate, guarded)| self.passes(reader, gate, guarded))
    }

    /// As `shows`, for where a link leads: a netdev there may be another namespace's.
    pub(super) fn shows_target(&self, reader: &Reader, target: &Path) -> bool {
        gates(target).iter().all(|(gate, guarded)| {
            let is_foreign = || {
                *gate == Gate::Netdev
                    && self
                        .network_of(reader)
                        .is_some_and(|own| !own.exists(guarded))
            };
            self.passes(reader, gate, guarded) && !is_foreign()
        })
    }

    /// The tree that holds what is behind these gates, for this reader.
    pub(super) fn tree_for<'a>(&'a self, reader: &'a Reader, gates: &[(Gate, &Path)]) -> &'a Tree {
        let in_netdev = gates.iter().any(|(gate, _)| *gate == Gate::Netdev);
        in_netdev
            .then(|| self.network_of(reader))
            .flatten()
            .unwrap_or(&self.tree)
    }

    /// The granted device whose directory is, or is linked from, `path`.
    pub(super) fn granted_at(&self, path: &Path) -> Option<&Device> {
        let (_, metadata) = self.tree.resolve(path)?;
        self.granted
            .get(&metadata.identity)
            .filter(|device| device.keeps_its_node(&self.tree))
    }

    fn network_of<'a>(&self, reader: &'a Reader) -> Option<&'a Tree> {
        reader
            .network
            .get_or_init(|| self.networks.as_ref()?.of(reader.pid))
            .as_ref()
    }

    fn passes(&self, reader: &Reader, gate: &Gate, path: &Path) -> bool {
        match gate {
            Gate::Never => false,
            Gate::Counters => !self.options.hide_counters,
            Gate::RdmaDevice => self.granted_at(path).is_some(),
            Gate::RdmaNode => self.is_granted_node(path),
            Gate::RdmaGroup => self
                .tree
                .names(path)
                .iter()
                .any(|name| self.shows(reader, &path.join(name))),
            Gate::RdmaAuxiliary => self.holds_a_grant(parent(path)) || self.holds_a_grant(path),
            Gate::Netdev => self.network_of(reader).is_some() || self.shows_netdev_to_anyone(path),
        }
    }

    fn is_granted_node(&self, path: &Path) -> bool {
        let Some((directory, metadata)) = self.tree.resolve(path) else {
            return false;
        };
        let is_granted = |name| {
            self.granted_at(&Path::new("class/infiniband").join(name))
                .is_some()
        };
        // A class's own files, such as abi_version, belong to no device.
        metadata.kind == Kind::File || owner_name(&self.tree, &directory).is_some_and(is_granted)
    }

    fn holds_a_grant(&self, function: &Path) -> bool {
        let group = function.join("infiniband");
        self.tree
            .names(&group)
            .iter()
            .any(|name| self.granted_at(&group.join(name)).is_some())
    }

    /// For a reader with no known namespace. On a host it gets the granted functions' netdevs.
    /// A capture has no tenants to protect, and loses only those of other RDMA functions.
    fn shows_netdev_to_anyone(&self, netdev: &Path) -> bool {
        let directory = self
            .tree
            .resolve(netdev)
            .map_or_else(|| netdev.to_owned(), |(path, _)| path);
        let function = parent(parent(&directory));
        let is_physical =
            function.starts_with("devices") && function != Path::new("devices/virtual");
        if is_physical && self.tree.exists(function.join("infiniband")) {
            self.holds_a_grant(function)
        } else {
            !self.tree.is_live()
        }
    }
}
