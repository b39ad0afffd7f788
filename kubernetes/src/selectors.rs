//! A resource's `selectors`, which say which of the node's RDMA devices belong to it.
//!
//! They select what they would under k8s-rdma-shared-dev-plugin, "the shared plugin" below, so that its configuration
//! keeps its meaning. That plugin knows only PCI functions, so the rules for subfunctions (parts of a function) and
//! soft devices (RDMA in software: rxe and siw) are our own.

use std::collections::BTreeSet;

use crate::inventory::{Nic, NicKind};
use crate::json::JsonField;

/// The selectors of one resource, each with its normalized values. A device must have one value of every selector.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selectors(Vec<(SelectorKey, Vec<String>)>);

/// The property of a device that a selector tests.
#[derive(Clone, Copy, Debug, PartialEq)]
enum SelectorKey {
    /// The PCI vendor id, such as `15b3`.
    Vendors,
    /// The PCI device id, such as `101b`.
    DeviceIds,
    /// The PCI function's driver, such as `mlx5_core`.
    Drivers,
    /// The name of a network interface (netdev).
    IfNames,
    /// A port's link layer: `ether` or `infiniband`.
    LinkTypes,
    /// The RDMA device's own name, such as `mlx5_0`. The shared plugin lacks this selector.
    RdmaDevices,
}

/// Each selector's key in the configuration.
const KEYS: [(SelectorKey, &str); 6] = [
    (SelectorKey::Vendors, "vendors"),
    (SelectorKey::DeviceIds, "deviceIDs"),
    (SelectorKey::Drivers, "drivers"),
    (SelectorKey::IfNames, "ifNames"),
    (SelectorKey::LinkTypes, "linkTypes"),
    (SelectorKey::RdmaDevices, "rdmaDevices"),
];

impl Selectors {
    /// Parses the `selectors` object, if there is one, and adds its harmless mistakes to `warnings`.
    ///
    /// `restricting_keys` are the keys of the enclosing entry that narrow what a pod gets. It is an error to put one
    /// of them here, or to misspell `rdmaDevices`.
    pub fn parse(
        field: Option<JsonField<'_>>,
        restricting_keys: &[&str],
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Selectors> {
        let mut selectors = Selectors::default();
        if let Some(field) = field {
            let restricting = [restricting_keys, &["rdmaDevices"]].concat();
            let object = field.object(&KEYS.map(|(_, name)| name), &restricting, warnings)?;
            for (key, name) in KEYS {
                selectors.add(key, object.get(name), warnings)?;
            }
        }
        Ok(selectors)
    }

    /// Parses an entry's `devices` list, which is the older form of `selectors.ifNames`.
    pub fn from_netdevs(list: Option<JsonField<'_>>) -> anyhow::Result<Selectors> {
        let mut selectors = Selectors::default();
        selectors.add(SelectorKey::IfNames, list, &mut Vec::new())?;
        Ok(selectors)
    }

    /// Adds the selector `key` with the values in `list`, unless the list is missing or empty.
    fn add(
        &mut self,
        key: SelectorKey,
        list: Option<JsonField<'_>>,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<()> {
        let mut values = Vec::new();
        for item in list.map_or(Ok(Vec::new()), |list| list.list())? {
            let text = item.string()?.trim();
            // An invalid value is only a warning, because the shared plugin starts with one.
            values.push(key.normalize(text).unwrap_or_else(|wanted| {
                warnings.push(format!("{}, and matches nothing", item.must_be(wanted)));
                text.to_owned()
            }));
        }
        if !values.is_empty() {
            self.0.push((key, values));
        }
        Ok(())
    }

    /// Returns whether no selector has a value.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the devices among `all` that belong to the resource.
    ///
    /// The primary matches are the devices that the shared plugin would select, and those that are asked for by name.
    /// If there is none, the result is the matching devices that the shared plugin cannot see: soft devices, and
    /// InfiniBand ports that have no netdev, for lack of IP over InfiniBand.
    ///
    /// `allocated` has the devices that a starting container was allocated. A network plugin may since have moved
    /// their netdevs into its pod, and they are then judged by their other properties.
    pub fn select<'a>(&self, all: &[&'a Nic], allocated: &BTreeSet<String>) -> Vec<&'a Nic> {
        let has_moved = |nic: &Nic| nic.netdevs.is_empty() && allocated.contains(&nic.name);
        let matches = |nic: &&Nic| {
            self.0.iter().all(|(key, wanted)| {
                let is_skipped = *key == SelectorKey::IfNames && has_moved(nic);
                is_skipped || key.values_of(nic).iter().any(|own| wanted.contains(own))
            })
        };
        let is_primary = |nic: &&Nic| match nic.kind {
            _ if self.has(SelectorKey::RdmaDevices) => true,
            // The shared plugin reads the link type from the netdev.
            NicKind::Function => {
                !self.has(SelectorKey::LinkTypes) || !nic.netdevs.is_empty() || has_moved(nic)
            }
            NicKind::Subfunction => self.has(SelectorKey::IfNames),
            NicKind::Soft => {
                self.has(SelectorKey::IfNames) && !shares_netdev_with_hardware(nic, all)
            }
        };
        // An Ethernet function is no fallback: if it has no netdev on the node, that has been given to a pod.
        let is_fallback = |nic: &&Nic| match nic.kind {
            NicKind::Function => !nic.link_layers.iter().any(|layer| layer == "Ethernet"),
            NicKind::Subfunction => false,
            NicKind::Soft => true,
        };
        let matching = all.iter().copied().filter(matches);
        match matching.clone().filter(is_primary).collect::<Vec<_>>() {
            primary if primary.is_empty() => matching.filter(is_fallback).collect(),
            primary => primary,
        }
    }

    /// Returns whether the selector `key` is in use.
    fn has(&self, key: SelectorKey) -> bool {
        self.0.iter().any(|(used, _)| *used == key)
    }
}

/// Returns whether a soft device runs on a netdev of a hardware RDMA device. In `ifNames`, that netdev means the
/// hardware device.
fn shares_netdev_with_hardware(soft: &Nic, all: &[&Nic]) -> bool {
    let hardware = all.iter().filter(|nic| nic.kind != NicKind::Soft);
    let mut netdevs = hardware.flat_map(|device| &device.netdevs);
    netdevs.any(|netdev| soft.netdevs.contains(netdev))
}

impl SelectorKey {
    /// Converts a configured value to the form that [`Self::values_of`] returns. The error describes a valid value.
    fn normalize(self, text: &str) -> Result<String, &'static str> {
        let lower = text.to_ascii_lowercase();
        match self {
            SelectorKey::Vendors | SelectorKey::DeviceIds => {
                u16::from_str_radix(lower.trim_start_matches("0x"), 16)
                    .map(pci_id)
                    .map_err(|_| "four hexadecimal digits, as `lspci -n` prints them")
            }
            SelectorKey::LinkTypes => link_type(text).ok_or("ether or infiniband"),
            SelectorKey::Drivers | SelectorKey::IfNames | SelectorKey::RdmaDevices => {
                Ok(text.to_owned())
            }
        }
    }

    /// Returns the values that `nic` has for this selector.
    fn values_of(self, nic: &Nic) -> Vec<String> {
        let function = nic.placement.iter();
        match self {
            SelectorKey::Vendors => function.filter_map(|pci| pci.vendor.map(pci_id)).collect(),
            SelectorKey::DeviceIds => function.filter_map(|pci| pci.device.map(pci_id)).collect(),
            SelectorKey::Drivers => function.filter_map(|pci| pci.driver.clone()).collect(),
            SelectorKey::IfNames => nic.netdevs.clone(),
            SelectorKey::LinkTypes => nic.link_layers.iter().filter_map(link_type).collect(),
            SelectorKey::RdmaDevices => vec![nic.name.clone()],
        }
    }
}

/// Formats a PCI id as `lspci -n` does.
fn pci_id(id: u16) -> String {
    format!("{id:04x}")
}

/// Normalizes a link type. `ip link` says `ether` where sysfs says `Ethernet`.
fn link_type(name: impl AsRef<str>) -> Option<String> {
    match name.as_ref().to_ascii_lowercase().as_str() {
        "ether" | "ethernet" => Some("ether".to_owned()),
        "infiniband" => Some("infiniband".to_owned()),
        _ => None,
    }
}
