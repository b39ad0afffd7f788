//! The node's RDMA devices, and those that it has lost.

use std::path::{Path, PathBuf};

use sysfsfs::topology::Placement;
use sysfsfs::{Device, PortState, Sysfs};

#[derive(Clone, Debug)]
pub struct Nic {
    pub name: String,
    pub netdevs: Vec<String>,
    pub link_layers: Vec<String>,
    /// For a soft device, that of its netdev.
    pub placement: Option<Placement>,
    pub numa_node: Option<u32>,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Active,
    PortsDown,
    NoUverbs,
    Lost,
}

impl State {
    pub fn can_be_granted(self) -> bool {
        matches!(self, State::Active | State::PortsDown)
    }

    pub fn complaint(self) -> Option<&'static str> {
        match self {
            State::Active => None,
            State::PortsDown => Some(
                "has no active port; set its link up, and check the cable and the subnet manager",
            ),
            State::NoUverbs => Some("has no uverbs node; run `modprobe ib_uverbs`"),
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
            .map(|device| (Nic::read(&device), device));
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
        self.known = known;
        Ok(())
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
        let state = match device.uverbs() {
            None => State::NoUverbs,
            Some(_) if ports.iter().any(is_active) => State::Active,
            Some(_) => State::PortsDown,
        };
        let carrier = device.carrier();
        Nic {
            name: device.name().to_owned(),
            netdevs: device.netdevs(),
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
