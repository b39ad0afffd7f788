//! Answers which GIDs (addresses) of a sandbox's devices one of its threads may use: those whose netdev is in the
//! thread's network namespace, and those that have no netdev.
//!
//! This file finds the thread's namespace and the GIDs. [`super::ownership`] decides where a GID's netdev is.

use std::fs::File;
use std::io;
use std::net::Ipv6Addr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use passthrough::Processes;
use sysfsfs::Device;

use super::gid_table::GidSlot;
use super::netlink::{DevicePort, Netdev};
use super::ownership::{NetNamespace, NetdevGid, Ownership};

/// How long the finding that a namespace has no GID is reused. Finding that out means reading every slot, and a stale
/// finding affects only the wording of a message.
const NO_ADDRESS_CACHE_TIME: Duration = Duration::from_secs(5);

/// Tells which GIDs of the devices that the sandbox was granted belong to which caller.
pub struct Addresses {
    ownership: Ownership,
    processes: Arc<Processes>,
    /// The network namespace that the spec of the worker (this process) names, or else the worker's own.
    default: Arc<NetNamespace>,
    /// Whether `default` counts as every caller's namespace. It does if the spec names one: under runsc, a
    /// caller's namespace on the host says nothing about the sandbox.
    is_fixed: bool,
    devices: Vec<GrantedDevice>,
    /// The latest finding that a namespace has no GID on some devices: the namespace's id, the devices' names,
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
    /// Prepares to answer for `devices`, each with the kernel's index for it. `default` is the namespace that counts as
    /// every caller's if `is_fixed`, and this process's own otherwise. `host_networks` are the host's namespaces.
    pub fn new(
        devices: impl Iterator<Item = (Device, Option<u32>)>,
        default: File,
        is_fixed: bool,
        host_networks: Vec<File>,
        processes: &Arc<Processes>,
    ) -> Arc<Addresses> {
        let granted = |(device, index)| GrantedDevice {
            device,
            index,
            openers: Mutex::default(),
        };
        Arc::new(Addresses {
            devices: devices.map(granted).collect(),
            ownership: Ownership::new(processes, host_networks),
            processes: Arc::clone(processes),
            // A fixed namespace is never compared with another, so it needs no id of its own.
            default: NetNamespace::new(default, if is_fixed { 0 } else { processes.own_network }),
            is_fixed,
            last_without_address: Mutex::default(),
        })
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
        let names: Vec<_> = devices.iter().map(Device::sandbox_name).collect();
        let names = names.join(" or ");
        let key = (namespace.id, names.clone());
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
        open.find(|known| known.id == namespace.id).or_else(|| {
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
        let id = self.processes.network_id(tid)?;
        match self.held(id) {
            Some(namespace) => Ok(namespace),
            None => Ok(NetNamespace::new(self.processes.open_network(tid)?, id)),
        }
    }

    /// Opens the namespace that the thread `tid` is in on the host, even if another counts as its own.
    pub(super) fn open_network(&self, tid: u32) -> io::Result<File> {
        match self.held(self.processes.network_id(tid)?) {
            Some(namespace) => namespace.file.try_clone(),
            None => self.processes.open_network(tid),
        }
    }

    /// Returns the value that is already held for a namespace, which has the cache of its GIDs.
    fn held(&self, id: u64) -> Option<Arc<NetNamespace>> {
        let is_same = |held: &Arc<NetNamespace>| held.id == id;
        let opener = |granted: &GrantedDevice| {
            granted
                .openers
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .find(is_same)
        };
        Some(Arc::clone(&self.default))
            .filter(is_same)
            .or_else(|| self.devices.iter().find_map(opener))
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

    /// Whether the thread `pid` can use the GID in a filled slot.
    pub(super) fn is_own_slot(&self, pid: u32, device: &Device, port: u32, index: u32) -> bool {
        GidSlot::read(device, port, index).is_some_and(|slot| {
            slot.netdev.is_none()
                || self
                    .namespace_of(pid)
                    .is_ok_and(|namespace| self.owns_slot(&namespace, device, &slot))
        })
    }
}
