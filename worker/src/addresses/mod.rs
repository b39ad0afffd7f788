//! Which of a device's GIDs are a caller's own: those whose netdev is in its network namespace, and those
//! that have no netdev. The view, the GID queries and the check of source addresses all ask here.

mod filter;
mod links;
mod openers;
mod ownership;

use std::fs::File;
use std::io;
use std::net::Ipv6Addr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use passthrough::Processes;
use serde::{Deserialize, Serialize};
use sysfsfs::{Device, ReaderNetwork};

pub use filter::GidFilter;
pub use links::Links;
use links::{Netdev, Port};
pub use openers::watched;
use ownership::{Entry, Owned, Ownership};

/// Finding no address takes a read of every slot, and decides only the words of a message.
const LACK_REMEMBERED_FOR: Duration = Duration::from_secs(5);

/// A slot of a GID table that the sandbox can use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsableGid {
    pub port: u32,
    pub index: u32,
    pub gid: Ipv6Addr,
    /// `RoCE v2` or `IB/RoCE v1`.
    pub kind: Option<String>,
    /// The tenant may have chosen this name.
    pub netdev: Option<String>,
}

/// A network namespace, which this keeps alive.
struct Network {
    file: File,
    inode: u64,
    /// The GIDs that were found to be its own.
    owned: Mutex<Option<Owned>>,
}

impl Network {
    fn open(path: impl AsRef<Path>) -> io::Result<Arc<Network>> {
        let file = File::open(path)?;
        let inode = file.metadata()?.ino();
        Ok(Arc::new(Network {
            file,
            inode,
            owned: Mutex::default(),
        }))
    }
}

struct Granted {
    device: Device,
    /// The kernel's, which it does not give to a later device.
    index: Option<u32>,
    /// The namespaces that have it open.
    openers: Mutex<Vec<Weak<Network>>>,
}

pub struct Addresses {
    ownership: Ownership,
    /// The spec's namespace, or else the worker's.
    default: Arc<Network>,
    /// Whether `default` stands for every caller. Under runsc a caller's own namespace says nothing.
    is_fixed: bool,
    devices: Vec<Granted>,
    /// The namespace and devices that were last found to have no address in common, and when.
    last_lack: Mutex<Option<((u64, String), Instant)>>,
}

impl Addresses {
    pub fn new(
        devices: &[Device],
        network: Option<&Path>,
        processes: &Arc<Processes>,
    ) -> anyhow::Result<Arc<Addresses>> {
        let path = network.unwrap_or(Path::new("/proc/thread-self/ns/net"));
        let default =
            Network::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let ownership = Ownership::new(processes);
        // A host that serves a capture may have no RDMA netlink.
        let links = ownership.links(&default.file).ok();
        let granted = |device: &Device| Granted {
            device: device.clone(),
            index: links
                .as_ref()
                .and_then(|links| links.device_index(device.name()).ok()?),
            openers: Mutex::default(),
        };
        Ok(Arc::new(Addresses {
            devices: devices.iter().map(granted).collect(),
            ownership,
            default,
            is_fixed: network.is_some(),
            last_lack: Mutex::default(),
        }))
    }

    /// What RDMA netlink tells libraries about the granted devices, as [`abi::netlink`] lays it out.
    pub fn netlink_answers(&self) -> io::Result<Vec<u8>> {
        let indexes = self.devices.iter().filter_map(|granted| granted.index);
        self.ownership
            .links(&self.default.file)?
            .answers_about(indexes)
    }

    /// The kernel's index of a granted device.
    pub fn index_of(&self, device: &Device) -> Option<u32> {
        self.granted(device)?.index
    }

    /// The GIDs of the namespaces that have the device open, or else of the spec's or the worker's.
    /// This reads the whole table.
    pub fn usable(&self, device: &Device) -> Vec<UsableGid> {
        let mut networks: Vec<_> = self.granted(device).map_or(Vec::new(), |granted| {
            let openers = granted.openers.lock();
            openers.iter().filter_map(Weak::upgrade).collect()
        });
        if networks.is_empty() {
            networks.push(Arc::clone(&self.default));
        }
        filled_slots(device)
            .filter(|slot| networks.iter().any(|n| self.owns_slot(n, device, slot)))
            .collect()
    }

    /// The indexes of a port that a thread's namespace can use.
    fn own_indexes(&self, tid: u32, device: &Device, port: u32) -> impl Iterator<Item = u32> {
        let network = self.network_of(tid).ok();
        let is_own = move |slot: &UsableGid| {
            slot.port == port
                && network
                    .as_ref()
                    .is_some_and(|own| self.owns_slot(own, device, slot))
        };
        filled_slots(device).filter(is_own).map(|slot| slot.index)
    }

    /// What to tell the operator, if a thread's namespace has no GID on any of these devices.
    pub fn lack(&self, tid: u32, devices: &[Device]) -> Option<String> {
        let network = self.network_of(tid).ok()?;
        let has_one = |device| filled_slots(device).any(|s| self.owns_slot(&network, device, &s));
        let names: Vec<_> = devices.iter().map(Device::name).collect();
        let names = names.join(" or ");
        let question = (network.inode, names.clone());
        let last = self.last_lack.lock().clone();
        if !last.is_some_and(|(asked, at)| asked == question && at.elapsed() < LACK_REMEMBERED_FOR)
        {
            if devices.iter().any(has_one) {
                return None;
            }
            *self.last_lack.lock() = Some((question, Instant::now()));
        }
        Some(format!(
            "the container has no address on {names}: none of its netdevs is on that device; give it a macvlan, \
            an ipvlan or a VF of the device with an IP address, or run it in the host's network"
        ))
    }

    fn granted(&self, device: &Device) -> Option<&Granted> {
        self.devices.iter().find(|known| known.device == *device)
    }

    /// The thread waits for our answer, so its id is still its own.
    fn network_of(&self, tid: u32) -> io::Result<Arc<Network>> {
        if self.is_fixed {
            return Ok(Arc::clone(&self.default));
        }
        let network = Network::open(format!("/proc/{tid}/ns/net"))?;
        // The one that is already held for this namespace remembers its GIDs.
        let is_same = |held: &Arc<Network>| held.inode == network.inode;
        let opener = |granted: &Granted| {
            let openers = granted.openers.lock();
            openers.iter().filter_map(Weak::upgrade).find(is_same)
        };
        let held = Some(Arc::clone(&self.default))
            .filter(is_same)
            .or_else(|| self.devices.iter().find_map(opener));
        Ok(held.unwrap_or(network))
    }

    fn owns_slot(&self, network: &Network, device: &Device, slot: &UsableGid) -> bool {
        let netdev = slot.netdev.clone().map(Netdev::Name);
        self.owns(network, device, slot.port, slot.gid, netdev)
    }

    fn owns(
        &self,
        network: &Network,
        device: &Device,
        number: u32,
        gid: Ipv6Addr,
        netdev: Option<Netdev>,
    ) -> bool {
        let Some(netdev) = netdev else {
            return true;
        };
        self.index_of(device).is_some_and(|device| {
            let port = Port { device, number };
            self.ownership.holds(network, Entry { port, gid, netdev })
        })
    }
}

impl ReaderNetwork for Addresses {
    fn sees_gid(&self, pid: u32, device: &Device, port: u32, index: u32) -> bool {
        let slot = device
            .gid(port, index)
            .and_then(|gid| filled(device, port, index, gid));
        slot.is_some_and(|slot| {
            slot.netdev.is_none()
                || self
                    .network_of(pid)
                    .is_ok_and(|network| self.owns_slot(&network, device, &slot))
        })
    }
}

fn filled(device: &Device, port: u32, index: u32, gid: Ipv6Addr) -> Option<UsableGid> {
    if gid.is_unspecified() {
        return None;
    }
    let attribute = |name| device.attribute(format!("ports/{port}/gid_attrs/{name}/{index}"));
    let netdev = attribute("ndevs");
    // A RoCE slot always has one, so it was just removed. iWARP's table has a single slot.
    let is_roce =
        || device.link_layer(port).as_deref() == Some("Ethernet") && device.gid(port, 1).is_some();
    (netdev.is_some() || !is_roce()).then(|| UsableGid {
        port,
        index,
        gid,
        kind: attribute("types"),
        netdev,
    })
}

/// Reads every slot, since addresses that leave make gaps of any length.
fn filled_slots(device: &Device) -> impl Iterator<Item = UsableGid> {
    device.ports().into_iter().flat_map(move |port| {
        (0..)
            .map_while(move |index| Some((index, device.gid(port, index)?)))
            .filter_map(move |(index, gid)| filled(device, port, index, gid))
    })
}
