//! The node's RDMA devices, and those that it has lost.

use std::path::{Path, PathBuf};

use sysfsfs::topology::Placement;
use sysfsfs::{Device, PortState, Sysfs};

use crate::schemas;

/// The GID slots that one IP address can take: one for RoCE v1, and one for v2.
pub const SLOTS_PER_ADDRESS: u32 = 2;

#[derive(Clone, Debug)]
pub struct Nic {
    pub name: String,
    pub kind: Kind,
    /// Empty while its netdev is in a pod's network namespace.
    pub netdevs: Vec<String>,
    pub link_layers: Vec<String>,
    /// The length of its shortest RoCE GID table.
    pub gid_slots: Option<u32>,
    /// For a soft device, that of its netdev.
    pub placement: Option<Placement>,
    pub numa_node: Option<u32>,
    pub state: State,
}

/// What a device's parent is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A PCI function, physical or virtual.
    Function,
    /// A part of a function, which an operator has made for a tenant.
    Subfunction,
    /// A netdev, under rxe or siw.
    Soft,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    Active,
    PortsDown,
    /// No active port has room for another pod's address.
    GidTableFull,
    NoUverbs,
    /// A worker would refuse it, for this reason.
    Refused(String),
    Lost,
}

impl State {
    pub fn can_be_granted(&self) -> bool {
        matches!(self, State::Active | State::PortsDown | State::GidTableFull)
    }

    pub fn complaint(&self) -> Option<&str> {
        match self {
            State::Active => None,
            State::PortsDown => Some(
                "has no active port; set its link up, and check the cable and the subnet manager",
            ),
            State::GidTableFull => Some(
                "has no room in its GID table for another pod's address; remove addresses from its netdevs, \
                or give pods VFs",
            ),
            State::NoUverbs => Some("has no uverbs node; run `modprobe ib_uverbs`"),
            State::Refused(reason) => Some(reason),
            State::Lost => Some("has left the host"),
        }
    }
}

pub struct Inventory {
    sysfs_root: Option<PathBuf>,
    known: Vec<(Device, Nic)>,
}

impl Inventory {
    pub fn new(sysfs_root: Option<PathBuf>) -> Inventory {
        Inventory {
            sysfs_root,
            known: Vec::new(),
        }
    }

    pub fn scan(&mut self) -> anyhow::Result<()> {
        let devices = Sysfs::at_or_host(self.sysfs_root.as_deref())?.devices()?;
        let read = devices
            .into_iter()
            .map(|device| (self.read(&device), device));
        // One that left while we read it has lost its attributes, by which selectors would find it.
        let present = read.filter(|(_, device)| device.is_present());
        let mut known: Vec<_> = present.map(|(nic, device)| (device, nic)).collect();
        for (old, nic) in self.known.drain(..) {
            // udev renames a device soon after it appears.
            match known
                .iter_mut()
                .find(|(new, _)| new.name() == old.name() || *new == old)
            {
                None => known.push((
                    old,
                    Nic {
                        state: State::Lost,
                        ..nic
                    },
                )),
                // It may be on its way out: the node goes first, and then the attributes.
                Some((_, new)) if new.state == State::NoUverbs && new.name == nic.name => {
                    *new = Nic {
                        state: State::NoUverbs,
                        ..nic
                    }
                }
                Some(_) => {}
            }
        }
        known.retain(|(device, _)| !device.is_management_only());
        self.known = known;
        Ok(())
    }

    fn read(&self, device: &Device) -> Nic {
        let mut nic = Nic::read(device);
        let has_passed = |(old, nic): &(Device, Nic)| old == device && nic.state.can_be_granted();
        let verdict = match device.uverbs() {
            Some(_) if self.known.iter().any(has_passed) => Ok(()),
            Some(_) if self.sysfs_root.is_none() => schemas::check(device),
            Some(_) => schemas::check_by_name(device),
            None => Ok(()),
        };
        if let Err(reason) = verdict {
            nic.state = State::Refused(reason);
        }
        nic
    }

    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.known.iter().map(|(_, nic)| nic)
    }

    pub fn has_rdma_cm(&self) -> bool {
        let root = self.sysfs_root.as_deref().unwrap_or(Path::new("/"));
        root.join("sys/class/misc/rdma_cm").exists()
    }
}

impl Nic {
    fn read(device: &Device) -> Nic {
        let ports = device.ports();
        let is_active = |port: &u32| {
            matches!(
                device.port_state(*port),
                Some(PortState::Active | PortState::ActiveDefer)
            )
        };
        let active: Vec<_> = ports.iter().copied().filter(is_active).collect();
        let state = match device.uverbs() {
            None => State::NoUverbs,
            Some(_) if active.is_empty() => State::PortsDown,
            Some(_) if active.iter().all(|port| is_full(device, *port)) => State::GidTableFull,
            Some(_) => State::Active,
        };
        let kind = match (device.is_soft(), device.is_subfunction()) {
            (true, _) => Kind::Soft,
            (false, true) => Kind::Subfunction,
            (false, false) => Kind::Function,
        };
        // A port goes on naming a netdev that has moved into a pod, by whatever name it has there.
        let has_netdevs = kind == Kind::Soft || !device.own_netdevs().is_empty();
        let carrier = device.carrier();
        Nic {
            name: device.name().to_owned(),
            kind,
            netdevs: if has_netdevs {
                device.netdevs()
            } else {
                Vec::new()
            },
            gid_slots: ports
                .iter()
                .filter_map(|port| roce_slots(device, *port))
                .min(),
            link_layers: ports
                .iter()
                .filter_map(|port| device.link_layer(*port))
                .collect(),
            placement: carrier.as_ref().map(Placement::of),
            numa_node: carrier.and_then(|function| function.numa_node()),
            state,
        }
    }
}

/// The length of a port's GID table, if it is a RoCE port. iWARP's table has a single slot.
fn roce_slots(device: &Device, port: u32) -> Option<u32> {
    let is_ethernet = device.link_layer(port).as_deref() == Some("Ethernet");
    is_ethernet
        .then(|| device.gid_table_len(port))
        .filter(|slots| *slots > 1)
}

/// Whether a RoCE port's GID table has no room for one more address.
fn is_full(device: &Device, port: u32) -> bool {
    roce_slots(device, port).is_some_and(|slots| {
        let is_empty = |index: &u32| {
            device
                .gid(port, *index)
                .is_some_and(|gid| gid.is_unspecified())
        };
        // From the end, since the kernel fills the lowest free slot.
        let mut empty = (0..slots).rev().filter(is_empty);
        empty.nth(SLOTS_PER_ADDRESS as usize - 1).is_none()
    })
}
