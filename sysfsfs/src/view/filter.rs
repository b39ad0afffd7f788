//! Decides whether a reader of the view (the filtered sysfs) may see a path, by evaluating the path's
//! [`VisibilityRule`]s against the tree as it is now.

use std::path::Path;

use super::rules::{VisibilityRule, rules_on};
use super::{Reader, View};
use crate::Device;
use crate::device::owner_name;
use crate::names::{file_name, parent};
use crate::tree::{FileKind, Tree};

impl View {
    /// Whether `reader` may see `path`.
    ///
    /// Call this after reading from `path`, not before. A granted device (one that the sandbox was given) that is
    /// removed never comes back, so if the check passes then, the data did not come from another device that took
    /// its name.
    pub(super) fn shows(&self, reader: &Reader, path: &Path) -> bool {
        self.passes_all(reader, &rules_on(path))
    }

    /// Whether every rule holds, given the result of [`rules_on`] for a path. Like [`Self::shows`], it must be
    /// called after the read.
    pub(super) fn passes_all(&self, reader: &Reader, rules: &[(VisibilityRule, &Path)]) -> bool {
        rules
            .iter()
            .all(|(rule, guarded)| self.passes(reader, rule, guarded))
    }

    /// Whether `reader` may see the target of a link. Beyond [`Self::shows`], a netdev there must exist in the
    /// reader's network namespace.
    pub(super) fn shows_target(&self, reader: &Reader, target: &Path) -> bool {
        rules_on(target).iter().all(|(rule, guarded)| {
            let lacks_it = |own: &Tree| !own.exists(guarded);
            let is_foreign = || {
                *rule == VisibilityRule::Netdev && self.netns_tree_of(reader).is_some_and(lacks_it)
            };
            self.passes(reader, rule, guarded) && !is_foreign()
        })
    }

    /// Returns the tree from which to read a path with these rules: the sysfs of the reader's network
    /// namespace for a netdev, and otherwise the view's own.
    pub(super) fn tree_for<'a>(
        &'a self,
        reader: &'a Reader,
        rules: &[(VisibilityRule, &Path)],
    ) -> &'a Tree {
        let in_netdev = rules
            .iter()
            .any(|(rule, _)| *rule == VisibilityRule::Netdev);
        in_netdev
            .then(|| self.netns_tree_of(reader))
            .flatten()
            .unwrap_or(&self.tree)
    }

    /// Returns the granted device whose directory is, or is linked from, `path`.
    pub(super) fn granted_at(&self, path: &Path) -> Option<&Device> {
        let (_, metadata) = self.tree.resolve(path)?;
        self.granted
            .get(&metadata.identity)
            .filter(|device| device.has_same_uverbs(&self.tree))
    }

    /// Returns the sysfs of the reader's network namespace, if that is known. It is looked up once per
    /// request.
    fn netns_tree_of<'a>(&self, reader: &'a Reader) -> Option<&'a Tree> {
        reader
            .network
            .get_or_init(|| self.netns_trees.as_ref()?.of(reader.pid))
            .as_ref()
    }

    /// Whether one rule holds for the directory `path` that it guards.
    fn passes(&self, reader: &Reader, rule: &VisibilityRule, path: &Path) -> bool {
        match rule {
            VisibilityRule::Never => false,
            VisibilityRule::Counters => !self.options.hide_counters,
            VisibilityRule::RdmaDevice => self.granted_at(path).is_some(),
            // An SRP port's directory is named after its device, as in `srp-mlx5_1-1`.
            VisibilityRule::RdmaNode
                if !self.renamed.is_empty() && file_name(path).starts_with("srp-") =>
            {
                false
            }
            VisibilityRule::RdmaNode => self.is_granted_node(path),
            VisibilityRule::RdmaGroup => self.tree.paths(path).any(|it| self.shows(reader, &it)),
            VisibilityRule::RdmaAuxiliary => {
                self.has_granted_device(parent(path)) || self.has_granted_device(path)
            }
            VisibilityRule::Netdev => {
                self.netns_tree_of(reader).is_some() || self.shows_netdev_to_anyone(path)
            }
        }
    }

    /// Whether `path`, a member of a class such as `infiniband_verbs`, belongs to a granted device or to none.
    fn is_granted_node(&self, path: &Path) -> bool {
        let Some((directory, metadata)) = self.tree.resolve(path) else {
            return false;
        };
        let is_granted = |name| {
            self.granted_at(&Path::new("class/infiniband").join(name))
                .is_some()
        };
        // A class's own files, such as abi_version, belong to no device.
        metadata.kind == FileKind::File
            || owner_name(&self.tree, &directory).is_some_and(is_granted)
    }

    /// Whether a granted device is directly below the function or subfunction at `function`.
    fn has_granted_device(&self, function: &Path) -> bool {
        let mut devices = self.tree.paths(function.join("infiniband"));
        devices.any(|device| self.granted_at(&device).is_some())
    }

    /// Whether a reader whose network namespace is unknown may see `netdev`. On a host it sees only the netdevs of
    /// granted functions. A saved copy of sysfs has no other sandboxes to protect, and hides only those of other
    /// RDMA functions.
    fn shows_netdev_to_anyone(&self, netdev: &Path) -> bool {
        let directory = self
            .tree
            .resolve(netdev)
            .map_or_else(|| netdev.to_owned(), |(path, _)| path);
        let function = parent(parent(&directory));
        let is_physical =
            function.starts_with("devices") && function != Path::new("devices/virtual");
        if is_physical && self.tree.exists(function.join("infiniband")) {
            self.has_granted_device(function)
        } else {
            !self.tree.is_live()
        }
    }
}
