//! Reads the node's RDMA devices from sysfs, and judges whether a new pod could use each.
//!
//! A device that has left the host stays in the inventory, so that the kubelet is told that it is unhealthy and the log
//! can say why.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use sysfsfs::topology::Placement;
use sysfsfs::{Device, PortState, Sysfs};

use crate::schemas;

/// The slots of a port's GID table, its list of RDMA addresses, that one IP address can take: one for RoCE v1, and one
/// for v2.
pub const GID_SLOTS_PER_ADDRESS: u32 = 2;

/// What the plugin knows about one RDMA device.
#[derive(Clone, Debug)]
pub struct Nic {
    /// The RDMA device's name, such as `mlx5_0`.
    pub name: String,
    /// Whether the device is a PCI function, a subfunction or software.
    pub kind: NicKind,
    /// The driver of the device's parent, such as `mlx5_core`, or `rxe` or `siw` for a software device.
    pub driver: Option<String>,
    /// The device's network interfaces (netdevs) on the node. The list is empty while its netdev is in a pod's network
    /// namespace.
    pub netdevs: Vec<String>,
    /// Each port's link layer as sysfs spells it: `InfiniBand` or `Ethernet`.
    pub link_layers: Vec<String>,
    /// The length of the shortest GID table among the device's RoCE ports, if it has any.
    pub gid_slots: Option<u32>,
    /// The device's PCI function and its place in the PCI tree. A software device has that of its netdev, if any.
    pub placement: Option<Placement>,
    /// The NUMA node of that PCI function, if the kernel knows one.
    pub numa_node: Option<u32>,
    /// Whether a new pod could use the device.
    pub state: NicState,
}

/// The kind of parent that an RDMA device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NicKind {
    /// A PCI function, physical or virtual.
    Function,
    /// A part of a PCI function, which an operator has split off for one user.
    Subfunction,
    /// A netdev, on which a software driver (rxe or siw) provides RDMA.
    Soft,
}

/// Whether a new pod could use a device, and if not, why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NicState {
    /// The device is healthy.
    Active,
    /// No port is active.
    PortsDown,
    /// No active port has room in its GID table for another pod's address.
    GidTableFull,
    /// The device has no uverbs node, through which programs would reach it.
    NoUverbs,
    /// The proxy would refuse the device, since it has no schema (an allow-list of calls) for its driver. The text is
    /// the reason, for the log.
    Refused(String),
    /// The device was seen earlier, and has left the host.
    Lost,
}

impl NicState {
    /// Returns whether the proxy can serve the device. That includes one that is unhealthy for now, and may recover.
    pub fn can_be_granted(&self) -> bool {
        matches!(
            self,
            NicState::Active | NicState::PortsDown | NicState::GidTableFull
        )
    }

    /// Describes what is wrong with an unhealthy device, in words that follow the device's name in a sentence.
    pub fn problem(&self) -> Option<&str> {
        match self {
            NicState::Active => None,
            NicState::PortsDown => Some(
                "has no active port; set its link up, and check the cable and the subnet manager",
            ),
            NicState::GidTableFull => Some(
                "has no room in its GID table for another pod's address; remove addresses from its netdevs, \
                or give pods VFs",
            ),
            NicState::NoUverbs => Some("has no uverbs node; run `modprobe ib_uverbs`"),
            NicState::Refused(reason) => Some(reason),
            NicState::Lost => Some("has left the host"),
        }
    }
}

/// Every RDMA device that the node has had since the plugin started.
pub struct Inventory {
    /// A saved copy of sysfs that is read instead of this machine's.
    sysfs_root: Option<PathBuf>,
    /// Each device's handle in sysfs, which identifies it across a rename, and what was last read from it.
    known: Vec<(Device, Nic)>,
}

impl Inventory {
    /// Makes an empty inventory of this machine, or of the saved copy at `sysfs_root`.
    pub fn new(sysfs_root: Option<PathBuf>) -> Inventory {
        Inventory {
            sysfs_root,
            known: Vec::new(),
        }
    }

    /// Reads all devices again, and marks those that have gone as lost. Management-only devices are left out.
    pub fn scan(&mut self) -> anyhow::Result<()> {
        let devices = Sysfs::at_or_host(self.sysfs_root.as_deref())?.devices()?;
        let read = |device: Device| {
            let nic = self.read(&device);
            // A device that left during the read may lack the attributes that selectors match, so its old entry is kept.
            device.is_present().then_some((device, nic))
        };
        let mut known: Vec<_> = devices.into_iter().filter_map(read).collect();
        for (old, mut nic) in self.known.drain(..) {
            // Match by identity as well as by name, since udev renames a device soon after it appears.
            let is_same = |new: &Device| new.name() == old.name() || *new == old;
            match known.iter_mut().find(|(new, _)| is_same(new)) {
                None => {
                    nic.state = NicState::Lost;
                    known.push((old, nic));
                }
                // The device may be leaving: its uverbs node goes first, and then its attributes. Keep the old
                // attributes.
                Some((_, new)) if new.state == NicState::NoUverbs && new.name == nic.name => {
                    nic.state = NicState::NoUverbs;
                    *new = nic;
                }
                Some(_) => {}
            }
        }
        known.retain(|(device, _)| !device.is_management_only());
        self.known = known;
        Ok(())
    }

    /// Reads one device, and checks that its driver has a schema, unless it passed that check in an earlier scan.
    fn read(&self, device: &Device) -> Nic {
        let mut nic = Nic::read(device);
        let was_accepted = |(old, nic): &(Device, Nic)| old == device && nic.state.can_be_granted();
        let schema_check = match device.uverbs() {
            Some(_) if self.known.iter().any(was_accepted) => Ok(()),
            Some(_) if self.sysfs_root.is_none() => schemas::check(device),
            Some(_) => schemas::check_by_name(device),
            None => Ok(()),
        };
        if let Err(reason) = schema_check {
            nic.state = NicState::Refused(reason);
        }
        nic
    }

    /// Returns the devices as of the last scan, lost ones too.
    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.known.iter().map(|(_, nic)| nic)
    }

    /// Returns a warning if the node has devices, and its kernel lacks the `rdma_cm` device that `rdma_ucm` provides.
    pub fn rdma_cm_warning(&self) -> Option<String> {
        let root = self.sysfs_root.as_deref().unwrap_or(Path::new("/"));
        (!self.known.is_empty() && !root.join("sys/class/misc/rdma_cm").exists()).then(|| {
            "rdma_ucm is not loaded, so new pods get verbs but no rdma_cm; run `modprobe rdma_ucm`"
                .to_owned()
        })
    }
}

impl Nic {
    /// Reads a device's attributes and the state of its ports.
    fn read(device: &Device) -> Nic {
        let ports = device.ports();
        let is_active = |port: &u32| {
            let state = device.port_state(*port);
            matches!(state, Some(PortState::Active | PortState::ActiveDefer))
        };
        let active: Vec<_> = ports.iter().copied().filter(is_active).collect();
        let state = match device.uverbs() {
            None => NicState::NoUverbs,
            Some(_) if active.is_empty() => NicState::PortsDown,
            Some(_) if active.iter().all(|port| is_gid_table_full(device, *port)) => {
                NicState::GidTableFull
            }
            Some(_) => NicState::Active,
        };
        let kind = match (device.is_soft(), device.is_subfunction()) {
            (true, _) => NicKind::Soft,
            (false, true) => NicKind::Subfunction,
            (false, false) => NicKind::Function,
        };
        // A port goes on naming a netdev that has moved into a pod, by whatever name it has there. So the names are
        // used only if the device still has a netdev here.
        let has_netdevs = kind == NicKind::Soft || !device.own_netdevs().is_empty();
        let carrier = device.underlying_pci();
        let gid_slots = |port: &u32| roce_gid_slots(device, *port);
        let link_layer = |port: &u32| device.link_layer(*port);
        Nic {
            name: device.name().to_owned(),
            kind,
            driver: device.driver().or_else(|| soft_driver(device)),
            netdevs: match has_netdevs {
                true => device.netdevs(),
                false => Vec::new(),
            },
            gid_slots: ports.iter().filter_map(gid_slots).min(),
            link_layers: ports.iter().filter_map(link_layer).collect(),
            placement: carrier.as_ref().map(Placement::of),
            numa_node: carrier.and_then(|function| function.numa_node()),
            state,
        }
    }
}

/// Returns the driver of a software device. Of the two, only siw makes an iWARP device, whose node type is `RNIC`.
fn soft_driver(device: &Device) -> Option<String> {
    let node_type = device.attribute("node_type").filter(|_| device.is_soft())?;
    Some(
        if node_type.ends_with("RNIC") {
            "siw"
        } else {
            "rxe"
        }
        .to_owned(),
    )
}

/// Returns the length of a port's GID table, if it is a RoCE port. An Ethernet port with a single slot is iWARP.
fn roce_gid_slots(device: &Device, port: u32) -> Option<u32> {
    let is_ethernet = device.link_layer(port).as_deref() == Some("Ethernet");
    is_ethernet
        .then(|| device.gid_table_len(port))
        .filter(|slots| *slots > 1)
}

/// Returns whether a RoCE port's GID table has no room for one more address.
fn is_gid_table_full(device: &Device, port: u32) -> bool {
    roce_gid_slots(device, port).is_some_and(|slots| {
        let is_empty = |index: &u32| device.gid(port, *index) == Some(Ipv6Addr::UNSPECIFIED);
        // Search from the end, since the kernel fills the lowest free slot.
        let mut empty = (0..slots).rev().filter(is_empty);
        empty.nth(GID_SLOTS_PER_ADDRESS as usize - 1).is_none()
    })
}
