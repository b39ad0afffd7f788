//! Where a machine's RDMA devices and GPUs are in its PCI and NUMA layout, and how far apart they are. This is
//! what `rdmaproxy topology` prints.

mod graphviz;
mod outline;
mod placement;
mod text;

use std::path::PathBuf;

use serde::Serialize;

use crate::names::file_name;
use crate::{Device, Error, PciFunction, PortState, Sysfs};
pub use placement::{Distance, Placement, Switch};

/// The version of the JSON form. Adding a field does not change it.
const JSON_VERSION: u32 = 1;
/// NVIDIA's PCI vendor id.
const NVIDIA: u16 = 0x10de;
/// The PCI vendor id of AMD's GPUs.
const AMD: u16 = 0x1002;

/// A machine's NUMA nodes, RDMA devices and GPUs. It serializes to the JSON report, and displays as the text
/// report.
#[derive(Debug, Serialize)]
pub struct Topology {
    version: u32,
    numa_nodes: Vec<NumaNode>,
    /// The RDMA devices, in order of their names.
    pub nics: Vec<Nic>,
    gpus: Vec<Gpu>,
}

#[derive(Debug, Serialize)]
struct NumaNode {
    id: u32,
    /// The node's CPUs, as a list such as `0-47,96-143`. It is empty for a node that has only memory.
    cpus: Option<String>,
}

/// One RDMA device.
#[derive(Debug, Serialize)]
pub struct Nic {
    name: String,
    /// The name of its node under `/dev/infiniband`.
    uverbs: Option<String>,
    netdevs: Vec<String>,
    ports: Vec<NicPort>,
    /// Where its PCI function is. For a software device such as rxe, that is the function of its netdev.
    pci: Option<Placement>,
    /// The distance to each GPU, in the order of their PCI addresses. It is empty if the device is not on PCI.
    pub gpu_distances: Vec<Distance>,
}

/// One port of an RDMA device.
#[derive(Debug, Serialize)]
struct NicPort {
    number: u32,
    state: Option<PortState>,
    link_layer: Option<String>,
    /// The rate as sysfs prints it, such as `400 Gb/sec (4X NDR)`.
    rate: Option<String>,
}

#[derive(Debug, Serialize)]
struct Gpu {
    /// The GPU's name: `GPU0`, `GPU1` and so on, in the order of PCI addresses.
    name: String,
    pci: Placement,
}

impl Topology {
    /// Reads the topology from a sysfs tree.
    pub fn read(sysfs: &Sysfs) -> Result<Self, Error> {
        let functions = sysfs.pci_functions().into_iter().filter(is_gpu);
        let gpu = |(index, function)| Gpu {
            name: format!("GPU{index}"),
            pci: Placement::of(&function),
        };
        let gpus: Vec<_> = functions.enumerate().map(gpu).collect();
        let devices = sysfs.devices()?;
        Ok(Self {
            version: JSON_VERSION,
            numa_nodes: numa_nodes(sysfs),
            nics: devices.iter().map(|it| Nic::read(it, &gpus)).collect(),
            gpus,
        })
    }
}

impl Nic {
    fn read(device: &Device, gpus: &[Gpu]) -> Self {
        let port = |number| NicPort {
            number,
            state: device.port_state(number),
            link_layer: device.link_layer(number),
            rate: device.attribute(format!("ports/{number}/rate")),
        };
        let pci = device.underlying_pci().as_ref().map(Placement::of);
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
    let node = |directory: PathBuf| {
        Some(NumaNode {
            id: file_name(&directory).strip_prefix("node")?.parse().ok()?,
            cpus: sysfs.tree.text(directory.join("cpulist")),
        })
    };
    let directories = sysfs.tree.paths("devices/system/node");
    directories.filter_map(node).collect()
}

/// Whether a PCI function is a GPU or a similar accelerator, by its class.
fn is_gpu(function: &PciFunction) -> bool {
    match function.class().map(|class| class >> 8) {
        // 3D controller, other display controller, processing accelerator.
        Some(0x0302 | 0x0380 | 0x1200) => true,
        // VGA. A server's management controller has this class too, so check the vendor.
        Some(0x0300) => matches!(function.vendor_id(), Some(NVIDIA | AMD) | None),
        _ => false,
    }
}
