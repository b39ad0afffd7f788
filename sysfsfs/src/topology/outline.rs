//! The tree that the text and the picture both draw.

use super::{Nic, Placement, Port, Topology};
use crate::error::printable;
use crate::{PciLink, PortState};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    NumaNode,
    HostBridge,
    Switch,
    Nic,
    Gpu,
}

pub(super) struct Branch {
    pub part: Part,
    pub title: String,
    pub details: Vec<String>,
    pub children: Vec<Branch>,
}

impl Branch {
    /// Names come from the tree, which may be a stranger's capture.
    fn new(part: Part, title: &str, details: impl IntoIterator<Item = String>) -> Self {
        let details = details.into_iter().filter(|detail| !detail.is_empty());
        let details = details.map(|detail| printable(&detail)).collect();
        Self {
            part,
            title: printable(title),
            details,
            children: Vec::new(),
        }
    }

    /// The children of the branch with this one's title, which is added if new.
    fn enter(self, siblings: &mut Vec<Self>) -> &mut Vec<Self> {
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

        let gpus = self.gpus.iter().map(|gpu| {
            (
                Some(&gpu.pci),
                Branch::new(Part::Gpu, &gpu.name, pci_details(&gpu.pci)),
            )
        });
        let mut leaves: Vec<_> = self
            .nics
            .iter()
            .map(|nic| (nic.pci.as_ref(), nic_branch(nic)))
            .chain(gpus)
            .collect();
        leaves.sort_by_key(|(pci, _)| (pci.is_none(), pci.map(|pci| pci.address)));
        for (pci, leaf) in leaves {
            let mut siblings = &mut roots;
            for branch in pci.map_or_else(
                || vec![Branch::new(Part::NumaNode, "Not on PCI", None)],
                way_to,
            ) {
                siblings = branch.enter(siblings);
            }
            siblings.push(leaf);
        }
        roots
    }
}

fn way_to(pci: &Placement) -> Vec<Branch> {
    let bridge = pci
        .host_bridge
        .iter()
        .map(|name| Branch::new(Part::HostBridge, name, None));
    let switches = pci.switches.iter().map(|switch| {
        Branch::new(
            Part::Switch,
            &format!("switch {}", switch.address),
            switch.link.map(link_text),
        )
    });
    [numa_branch(pci.numa_node, None)]
        .into_iter()
        .chain(bridge)
        .chain(switches)
        .collect()
}

fn numa_branch(id: Option<u32>, cpus: Option<String>) -> Branch {
    let title = id.map_or_else(
        || "NUMA node unknown".into(),
        |id| format!("NUMA node {id}"),
    );
    Branch::new(Part::NumaNode, &title, cpus)
}

fn nic_branch(nic: &Nic) -> Branch {
    let ports = nic
        .ports
        .iter()
        .map(|port| port_text(port, nic.ports.len() > 1));
    let details = nic
        .pci
        .iter()
        .flat_map(pci_details)
        .chain(ports)
        .chain([nic.netdevs.join(",")]);
    Branch::new(Part::Nic, &nic.name, details)
}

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

fn port_text(port: &Port, is_numbered: bool) -> String {
    let state = port.state.map(|state| match state {
        PortState::Active | PortState::ActiveDefer => "active".into(),
        other => format!("{other:?}").to_uppercase(),
    });
    let rate = port
        .rate
        .as_ref()
        .and_then(|rate| Some(format!("{} Gb/s", rate.split_once(" Gb/sec")?.0)));
    words([
        is_numbered.then(|| format!("port {}", port.number)),
        port.link_layer.clone(),
        rate,
        state,
    ])
}

fn link_text(link: PciLink) -> String {
    format!("{} GT/s x{}", link.gigatransfers, link.width)
}

fn words(words: impl IntoIterator<Item = Option<String>>) -> String {
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
