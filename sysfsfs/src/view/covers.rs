//! Lists the covers: the directories of the view (the filtered sysfs) that are bind-mounted over a sandbox's
//! own sysfs. The rest of the sandbox's `/sys`, such as CPUs and cgroups, stays as it is.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::rules::{PEER_MEMORY_CLIENTS, PEER_MEMORY_MODULES};
use super::{Reader, View};
use crate::names::{file_name, is_rdma_class};
use crate::pci::is_host_bridge;

/// NVIDIA's driver. While it is loaded, a peer-memory module may be loaded at any time. Those do not work behind
/// the proxy, and are hidden so that libraries use dma-buf.
const GPU_MODULE: &str = "nvidia";

impl View {
    /// Returns the directories to bind from the view over a Linux sysfs (`exec`, runc, crun), relative to
    /// `/sys` and in mount order.
    ///
    /// Each exists in every sysfs of this host. `class` and `devices/virtual` are covered whole because the
    /// RDMA directories in them come and go with modules and devices.
    pub fn covers(&self) -> Vec<PathBuf> {
        let mut covers = self.hardware_roots();
        let fixed = ["class", "dev/char", "devices/virtual", "bus/auxiliary"];
        covers.extend(fixed.map(PathBuf::from));
        covers.insert(PEER_MEMORY_CLIENTS.into());
        let is_loaded = |module: &&str| self.tree.exists(Path::new("module").join(module));
        if PEER_MEMORY_MODULES.iter().any(is_loaded) || is_loaded(&GPU_MODULE) {
            covers.insert("module".into());
        }
        if !self.tree.is_live() {
            // The sandbox's own links lead to this machine's functions, not those of the saved copy that is being
            // served.
            covers.insert("bus/pci".into());
        }
        self.existing(covers)
    }

    /// Returns the directories to bind over gVisor's sysfs, in the form of [`Self::covers`]. That sysfs has no
    /// PCI, NUMA, netdevs or RDMA, so these add to it; runsc creates the missing mount points.
    pub fn covers_for_runsc(&self) -> Vec<PathBuf> {
        let mut covers = self.hardware_roots();
        let fixed = [
            "bus/pci",
            "bus/auxiliary",
            "class/net",
            "class/pci_bus",
            "devices/system/node",
            "devices/virtual/net",
            "kernel/pci_switch_link",
        ];
        covers.extend(fixed.map(PathBuf::from));
        for directory in ["class", "devices/virtual"] {
            let classes = self.tree.paths(directory);
            covers.extend(classes.filter(|path| is_rdma_class(file_name(path))));
        }
        self.existing(covers)
    }

    /// Returns the children of `devices` that hold a PCI bus or an RDMA device. In VMs and on ARM these are
    /// ACPI and platform directories as well as host bridges.
    fn hardware_roots(&self) -> BTreeSet<PathBuf> {
        let is_bridge = |path: &PathBuf| is_host_bridge(file_name(path));
        let mut roots: BTreeSet<_> = self.tree.paths("devices").filter(is_bridge).collect();
        for class in ["class/pci_bus", "class/infiniband"] {
            let members = self
                .tree
                .paths(class)
                .filter_map(|link| self.tree.resolve(link));
            roots.extend(members.map(|(directory, _)| directory.iter().take(2).collect()));
        }
        roots.retain(|root| root.starts_with("devices") && root != Path::new("devices/virtual"));
        roots
    }

    /// Returns those of `covers` that exist in the view, in order.
    fn existing(&self, covers: BTreeSet<PathBuf>) -> Vec<PathBuf> {
        // Thread 0 is an unknown reader.
        let anyone = Reader::new(0);
        covers
            .into_iter()
            .filter(|path| self.lookup(&anyone, path).is_ok())
            .collect()
    }
}
