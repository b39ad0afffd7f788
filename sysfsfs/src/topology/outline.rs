//! Arranges the topology as a tree of labels, which both the text report and the Graphviz graph draw: NUMA
//! nodes, then host bridges, PCIe switches, and the NICs and GPUs as leaves.

use common::log::OneLine;
use itertools::{Itertools, chain};

use super::{Nic, NicPort, Placement, Topology};
use crate::{PciLink, PortState};

/// What a branch stands for, which sets its colour in the graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BranchKind {
    /// A NUMA node, or another root such as "Not on PCI".
    NumaNode,
    /// A PCI host bridge.
    HostBridge,
    /// A PCIe switch.
    Switch,
    /// An RDMA device.
    Nic,
    /// A GPU.
    Gpu,
}

/// One node of the tree, with its subtree.
pub(super) struct Branch {
    /// What the node stands for.
    pub kind: BranchKind,
    /// The node's name, such as `mlx5_0` or `NUMA node 1`.
    pub title: String,
    /// Short phrases to print after the title.
    pub details: Vec<String>,
    /// The nodes directly below.
    pub children: Vec<Branch>,
}

impl Branch {
    /// Makes a branch with no children. Control characters are escaped, since the text may come from an untrusted
    /// copy of sysfs.
    fn new(kind: BranchKind, title: &str, details: impl IntoIterator<Item = String>) -> Self {
        let details = details.into_iter().filter(|detail| !detail.is_empty());
        let details = details.map(|detail| OneLine(&detail).to_string()).collect();
        Self {
            kind,
            title: OneLine(title).to_string(),
            details,
            children: Vec::new(),
        }
    }

    /// Adds this branch to `siblings` unless one has the same title. Returns the children of the one that is
    /// there.
    fn find_or_insert(self, siblings: &mut Vec<Self>) -> &mut Vec<Self> {
        let position = siblings
            .iter()
            .position(|sibling| sibling.title == self.title);
        let position = position.unwrap_or_else(|| {
            siblings.push(self);
            siblings.len() - 1
        });
        &mut siblings[position].children
    }
}

impl Topology {
    /// Builds the tree, and returns its roots. Devices are in the order of their PCI addresses.
    pub(super) fn outline(&self) -> Vec<Branch> {
        let cpus = |list: &String| {
            if list.is_empty() {
                "no CPUs".into()
            } else {
                format!("CPUs {list}")
            }
        };
        let nodes = self.numa_nodes.iter();
        let mut roots: Vec<_> = nodes
            .map(|node| numa_branch(Some(node.id), node.cpus.as_ref().map(cpus)))
            .collect();

        let nics = self
            .nics
            .iter()
            .map(|nic| (nic.pci.as_ref(), nic_branch(nic)));
        let gpus = self.gpus.iter().map(|gpu| {
            let branch = Branch::new(BranchKind::Gpu, &gpu.name, pci_details(&gpu.pci));
            (Some(&gpu.pci), branch)
        });
        let leaves = nics
            .chain(gpus)
            .sorted_by_key(|(pci, _)| (pci.is_none(), pci.map(|pci| pci.address)));
        for (pci, leaf) in leaves {
            let mut siblings = &mut roots;
            for branch in ancestors_of(pci) {
                siblings = branch.find_or_insert(siblings);
            }
            siblings.push(leaf);
        }
        roots
    }
}

/// Returns the branches above a device, from its NUMA node down to its nearest switch.
fn ancestors_of(pci: Option<&Placement>) -> Vec<Branch> {
    let Some(pci) = pci else {
        return vec![Branch::new(BranchKind::NumaNode, "Not on PCI", None)];
    };
    let mut branches = vec![numa_branch(pci.numa_node, None)];
    if let Some(name) = &pci.host_bridge {
        branches.push(Branch::new(BranchKind::HostBridge, name, None));
    }
    for switch in &pci.switches {
        let title = format!("switch {}", switch.address);
        let link = switch.link.map(link_text);
        branches.push(Branch::new(BranchKind::Switch, &title, link));
    }
    branches
}

fn numa_branch(id: Option<u32>, cpus: Option<String>) -> Branch {
    let title = id.map_or_else(
        || "NUMA node unknown".into(),
        |id| format!("NUMA node {id}"),
    );
    Branch::new(BranchKind::NumaNode, &title, cpus)
}

fn nic_branch(nic: &Nic) -> Branch {
    let is_numbered = nic.ports.len() > 1;
    let ports = nic.ports.iter().map(|port| port_text(port, is_numbered));
    let pci = nic.pci.iter().flat_map(pci_details);
    let details = chain!(pci, ports, [nic.netdevs.join(",")]);
    Branch::new(BranchKind::Nic, &nic.name, details)
}

/// Describes a function in two phrases: its address and ids, and its link.
fn pci_details(pci: &Placement) -> [String; 2] {
    let ids = pci
        .vendor
        .zip(pci.device)
        .map(|(vendor, device)| format!("[{vendor:04x}:{device:04x}]"));
    let virtual_function = pci.physical_function.map(|_| "VF".into());
    [
        words([Some(pci.address.to_string()), virtual_function, ids]),
        words([pci.link.map(link_text)]),
    ]
}

/// Describes a port, as in `Ethernet 400 Gb/s active`. Other states are in capitals, to stand out.
fn port_text(port: &NicPort, is_numbered: bool) -> String {
    let state = port.state.map(|state| match state {
        PortState::Active | PortState::ActiveDefer => "active".into(),
        other => format!("{other:?}").to_uppercase(),
    });
    let rate = port
        .rate
        .as_ref()
        .and_then(|rate| Some(format!("{} Gb/s", rate.split_once(" Gb/sec")?.0)));
    let number = is_numbered.then(|| format!("port {}", port.number));
    words([number, port.link_layer.clone(), rate, state])
}

fn link_text(link: PciLink) -> String {
    format!("{} GT/s x{}", link.gigatransfers, link.width)
}

/// Joins the words that are present with spaces.
fn words(words: impl IntoIterator<Item = Option<String>>) -> String {
    words.into_iter().flatten().join(" ")
}
