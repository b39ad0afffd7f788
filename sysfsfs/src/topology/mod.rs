//! Where the RDMA devices and GPUs of a machine sit, and how far apart they are.

mod graphviz;
mod outline;
mod placement;
mod text;

use std::path::Path;

use serde::Serialize;

use crate::names::file_name;
use crate::{Device, Error, PciFunction, PortState, Sysfs};
pub use placement::{Distance, Placement, Switch};

/// Of the JSON form. Adding a field does not change it.
const VERSION: u32 = 1;
const NVIDIA: u16 = 0x10de;
const AMD: u16 = 0x1002;

#[derive(Debug, Serialize)]
pub struct Topology {
    pub version: u32,
    pub numa_nodes: Vec<NumaNode>,
    pub nics: Vec<Nic>,
    pub gpus: Vec<Gpu>,
}

#[derive(Debug, Serialize)]
pub struct NumaNode {
    pub id: u32,
    /// A list such as `0-47,96-143`; empty for a node with memory alone.
    pub cpus: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Nic {
    pub name: String,
    pub uverbs: Option<String>,
    pub netdevs: Vec<String>,
    pub ports: Vec<Port>,
    /// For a soft device, that of its netdev.
    pub pci: Option<Placement>,
    /// To each of [`Topology::gpus`], in order; empty without `pci`.
    pub gpu_distances: Vec<Distance>,
}

#[derive(Debug, Serialize)]
pub struct Port {
    pub number: u32,
    pub state: Option<PortState>,
    pub link_layer: Option<String>,
    pub rate: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Gpu {
    /// `GPU0`, `GPU1`, … in the order of PCI addresses.
    pub name: String,
    pub pci: Placement,
}

impl Topology {
    pub fn read(sysfs: &Sysfs) -> Result<Self, Error> {
        let functions = sysfs.pci_functions().into_iter().filter(is_gpu);
        let gpu = |(index, function)| Gpu {
            name: format!("GPU{index}"),
            pci: Placement::of(&function),
        };
        let gpus: Vec<_> = functions.enumerate().map(gpu).collect();
        let nics = sysfs
            .devices()?
            .iter()
            .map(|device| Nic::read(device, &gpus))
            .collect();
        Ok(Self {
            version: VERSION,
            numa_nodes: numa_nodes(sysfs),
            nics,
            gpus,
        })
    }
}

impl Nic {
    fn read(device: &Device, gpus: &[Gpu]) -> Self {
        let port = |number| Port {
            number,
            state: device.port_state(number),
            link_layer: device.link_layer(number),
            rate: device.attribute(format!("ports/{number}/rate")),
        };
        let pci = device.carrier().as_ref().map(Placement::of);
        let distance = |gpu: &Gpu| Some(pci.as_ref()?.distance_to(&gpu.pci));
        Self {
            name: device.name().to_owned(),
            uverbs: device.uverbs().map(|node| node.name.clone()),
            netdevs: device.netdevs(),
            ports: device.ports().into_iter().map(port).collect(),
            gpu_distances: gpus.iter().filter_map(distance).collect(),
            pci,
        }
    }
}

fn numa_nodes(sysfs: &Sysfs) -> Vec<NumaNode> {
    let nodes = Path::new("devices/system/node");
    let node = |directory: &Path| {
        let id = file_name(directory).strip_prefix("node")?.parse().ok()?;
        Some(NumaNode {
            id,
            cpus: sysfs.tree.text(directory.join("cpulist")),
        })
    };
    sysfs
        .tree
        .names(nodes)
        .into_iter()
        .filter_map(|name| node(&nodes.join(name)))
        .collect()
}

fn is_gpu(function: &PciFunction) -> bool {
    match function.class().map(|class| class >> 8) {
        // 3D controller, other display controller, processing accelerator.
        Some(0x0302 | 0x0380 | 0x1200) => true,
        // A server's management controller is VGA too.
        Some(0x0300) => matches!(function.vendor_id(), Some(NVIDIA | AMD) | None),
        _ => false,
    }
}
