//! Answers which GIDs (addresses) of a sandbox's devices one of its threads may use: those whose netdev is in the
//! thread's network namespace, and those that have no netdev.
//!
//! This file finds the thread's namespace and the GIDs. [`super::ownership`] decides where a GID's netdev is.

use std::io;
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use passthrough::Processes;
use sysfsfs::{Device, ReaderNetwork};

use super::gid_table::GidSlot;
use super::netlink::{DevicePort, Netdev};
use super::ownership::{NetNamespace, NetdevGid, Ownership};

/// How long the finding that a namespace has no GID is reused. Finding that out means reading every slot, and a stale
/// finding affects only the wording of a message.
const NO_ADDRESS_CACHE_TIME: Duration = Duration::from_secs(5);

/// Tells which GIDs of the devices that the sandbox was granted belong to which caller.
pub struct Addresses {
    ownership: Ownership,
    /// The network namespace that the spec of the worker (this process) names, or else the worker's own.
    default: Arc<NetNamespace>,
    /// Whether `default` counts as every caller's namespace. It does if the spec names one: under runsc, a
    /// caller's namespace on the host says nothing about the sandbox.
    is_fixed: bool,
    devices: Vec<GrantedDevice>,
    /// The latest finding that a namespace has no GID on some devices: the namespace's inode, the devices' names,
    /// and when it was made.
    last_without_address: Mutex<Option<((u64, String), Instant)>>,
}

/// A granted device, and the namespaces that use it.
struct GrantedDevice {
    device: Device,
    /// The kernel's index of the device, which it does not reuse. `None` if RDMA netlink did not tell it.
    index: Option<u32>,
    /// The namespaces from which the device was opened. Each is kept alive by the files that are still open.
    openers: Mutex<Vec<Weak<NetNamespace>>>,
}

impl Addresses {
    /// Prepares to answer for `devices`. `network` is the path of a namespace that is to count as every caller's.
    pub fn new(
        devices: &[Device],
        network: Option<&Path>,
        processes: &Arc<Processes>,
    ) -> anyhow::Result<Arc<Addresses>> {
        let path = network.unwrap_or(Path::new("/proc/thread-self/ns/net"));
        let default =
            NetNamespace::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let ownership = Ownership::new(processes);
        // A host that serves a saved copy of another machine's sysfs may have no RDMA netlink.
        let netlink = ownership.netlink_in(&default.file).ok();
        let granted = |device: &Device| GrantedDevice {
            device: device.clone(),
            index: netlink
                .as_ref()
                .and_then(|netlink| netlink.device_index(device.name()).ok()?),
            openers: Mutex::default(),
        };
        Ok(Arc::new(Addresses {
            devices: devices.iter().map(granted).collect(),
            ownership,
            default,
            is_fixed: network.is_some(),
            last_without_address: Mutex::default(),
        }))
    }

    /// Returns what RDMA netlink tells libraries about the granted devices, in the format of [`abi::netlink`].
    pub fn netlink_answers(&self) -> io::Result<Vec<u8>> {
        let indexes = self.devices.iter().filter_map(|granted| granted.index);
        let netlink = self.ownership.netlink_in(&self.default.file)?;
        netlink.record_answers(indexes)
    }

    /// The kernel's index of a granted device, by which RDMA netlink and rdma_cm name it.
    pub fn index_of(&self, device: &Device) -> Option<u32> {
        self.granted(device)?.index
    }

    /// The GIDs of the namespaces that have `device` open, or of the default namespace if none has. This reads the
    /// device's whole tables.
    pub fn usable_gids(&self, device: &Device) -> Vec<GidSlot> {
        let mut namespaces: Vec<_> = self.granted(device).map_or(Vec::new(), |granted| {
            let openers = granted.openers.lock();
            openers.iter().filter_map(Weak::upgrade).collect()
        });
        if namespaces.is_empty() {
            namespaces.push(Arc::clone(&self.default));
        }
        GidSlot::all(device)
            .filter(|slot| namespaces.iter().any(|ns| self.owns_slot(ns, device, slot)))
            .collect()
    }

    /// The indexes in a port's GID table that the thread `tid` can use.
    pub(super) fn own_indexes(
        &self,
        tid: u32,
        device: &Device,
        port: u32,
    ) -> impl Iterator<Item = u32> {
        let namespace = self.namespace_of(tid).ok();
        let is_own =
            move |slot: &GidSlot| namespace.iter().any(|ns| self.owns_slot(ns, device, slot));
        let on_port = GidSlot::all(device).filter(move |slot| slot.port == port);
        on_port.filter(is_own).map(|slot| slot.index)
    }

    /// Returns advice for the operator if the thread `tid` has no GID on any of `devices`, and otherwise `None`.
    pub fn no_address_message(&self, tid: u32, devices: &[Device]) -> Option<String> {
        let namespace = self.namespace_of(tid).ok()?;
        let has_address =
            |device| GidSlot::all(device).any(|slot| self.owns_slot(&namespace, device, &slot));
        let names: Vec<_> = devices.iter().map(Device::name).collect();
        let names = names.join(" or ");
        let key = (namespace.inode, names.clone());
        let last = self.last_without_address.lock().clone();
        if !last.is_some_and(|(last, at)| last == key && at.elapsed() < NO_ADDRESS_CACHE_TIME) {
            if devices.iter().any(has_address) {
                return None;
            }
            *self.last_without_address.lock() = Some((key, Instant::now()));
        }
        Some(format!(
            "the container has no address on {names}: none of its netdevs is on that device; give it a macvlan, \
            an ipvlan or a VF of the device with an IP address, or run it in the host's network"
        ))
    }

    /// Notes that the thread `tid` has opened `device`. Its namespace counts as an opener until the result is
    /// dropped. Returns `None` if the namespace cannot be found.
    pub(super) fn add_opener(&self, tid: u32, device: &Device) -> Option<Arc<NetNamespace>> {
        let (granted, namespace) = (self.granted(device)?, self.namespace_of(tid).ok()?);
        let mut openers = granted.openers.lock();
        openers.retain(|opener| opener.strong_count() > 0);
        let mut open = openers.iter().filter_map(Weak::upgrade);
        open.find(|known| known.inode == namespace.inode)
            .or_else(|| {
                openers.push(Arc::downgrade(&namespace));
                Some(namespace)
            })
    }

    /// The network namespace of the thread `tid`. The thread must be waiting for the worker's answer, so that its
    /// id cannot have been reused.
    pub(super) fn namespace_of(&self, tid: u32) -> io::Result<Arc<NetNamespace>> {
        if self.is_fixed {
            return Ok(Arc::clone(&self.default));
        }
        let namespace = NetNamespace::open(format!("/proc/{tid}/ns/net"))?;
        // Prefer the value that is already held for this namespace, since it has the cache of its GIDs.
        let is_same = |held: &Arc<NetNamespace>| held.inode == namespace.inode;
        let opener = |granted: &GrantedDevice| {
            let openers = granted.openers.lock();
            openers.iter().filter_map(Weak::upgrade).find(is_same)
        };
        let held = Some(Arc::clone(&self.default))
            .filter(is_same)
            .or_else(|| self.devices.iter().find_map(opener));
        Ok(held.unwrap_or(namespace))
    }

    /// Whether the `netdev` that has `gid` on a port of `device` is in `namespace`.
    pub(super) fn owns(
        &self,
        namespace: &NetNamespace,
        device: &Device,
        port: u32,
        gid: Ipv6Addr,
        netdev: Netdev,
    ) -> bool {
        self.index_of(device).is_some_and(|device| {
            let port = DevicePort { device, port };
            self.ownership
                .owns(namespace, &NetdevGid { port, gid, netdev })
        })
    }

    /// Whether `namespace` can use the GID in `slot`. Every namespace can use one that has no netdev.
    fn owns_slot(&self, namespace: &NetNamespace, device: &Device, slot: &GidSlot) -> bool {
        let netdev = slot.netdev.clone().map(Netdev::Name);
        netdev.is_none_or(|netdev| self.owns(namespace, device, slot.port, slot.gid, netdev))
    }

    fn granted(&self, device: &Device) -> Option<&GrantedDevice> {
        self.devices.iter().find(|known| known.device == *device)
    }
}

impl ReaderNetwork for Addresses {
    fn sees_gid(&self, pid: u32, device: &Device, port: u32, index: u32) -> bool {
        GidSlot::read(device, port, index).is_some_and(|slot| {
            slot.netdev.is_none()
                || self
                    .namespace_of(pid)
                    .is_ok_and(|namespace| self.owns_slot(&namespace, device, &slot))
        })
    }
}
