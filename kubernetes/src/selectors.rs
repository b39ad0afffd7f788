//! Which devices belong to a resource.

use std::collections::BTreeSet;

use crate::config::VITAL_KEYS;
use crate::fields::Field;
use crate::inventory::{Kind, Nic};

/// Each has a list of values, of which a device must have one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selectors(Vec<(Key, Vec<String>)>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Key {
    Vendors,
    DeviceIds,
    Drivers,
    IfNames,
    LinkTypes,
    RdmaDevices,
}

const KEYS: [(Key, &str); 6] = [
    (Key::Vendors, "vendors"),
    (Key::DeviceIds, "deviceIDs"),
    (Key::Drivers, "drivers"),
    (Key::IfNames, "ifNames"),
    (Key::LinkTypes, "linkTypes"),
    (Key::RdmaDevices, "rdmaDevices"),
];

impl Selectors {
    pub fn parse(
        field: Option<Field<'_>>,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Selectors> {
        let mut selectors = Selectors::default();
        if let Some(field) = field {
            let vital = [&VITAL_KEYS[..], &["rdmaDevices"]].concat();
            let object = field.object(&KEYS.map(|(_, name)| name), &vital, warnings)?;
            for (key, name) in KEYS {
                selectors.add(key, object.get(name), warnings)?;
            }
        }
        Ok(selectors)
    }

    /// The older form of `ifNames`.
    pub fn of_netdevs(list: Option<Field<'_>>) -> anyhow::Result<Selectors> {
        let mut selectors = Selectors::default();
        selectors.add(Key::IfNames, list, &mut Vec::new())?;
        Ok(selectors)
    }

    fn add(
        &mut self,
        key: Key,
        list: Option<Field<'_>>,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<()> {
        let mut values = Vec::new();
        for item in list.map_or(Ok(Vec::new()), |list| list.list())? {
            let text = item.text()?.trim();
            // The other plugin starts with such a value, so we must too.
            values.push(key.normal_form(text).unwrap_or_else(|wanted| {
                warnings.push(format!("{}, and matches nothing", item.must_be(wanted)));
                text.to_owned()
            }));
        }
        if !values.is_empty() {
            self.0.push((key, values));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The devices that the shared plugin would select, and those that are asked for by name. If that is none,
    /// the matching ones that it cannot see: soft devices, and InfiniBand ports without IPoIB.
    ///
    /// `allocated` has the devices that a starting container was allocated. A network plugin may since have moved
    /// their netdevs into its pod, and they are then judged by their other properties.
    pub fn select<'a>(&self, all: &[&'a Nic], allocated: &BTreeSet<String>) -> Vec<&'a Nic> {
        let has_moved = |nic: &Nic| nic.netdevs.is_empty() && allocated.contains(&nic.name);
        let matches = |nic: &&Nic| {
            let is_excused = |key| key == Key::IfNames && has_moved(nic);
            let mut keys = self.0.iter();
            keys.all(|(key, wanted)| {
                is_excused(*key)
                    || key
                        .values_of(nic)
                        .iter()
                        .any(|value| wanted.contains(value))
            })
        };
        let is_plain_match = |nic: &&Nic| match nic.kind {
            _ if self.has(Key::RdmaDevices) => true,
            // The shared plugin reads the link type from the netdev.
            Kind::Function => {
                !self.has(Key::LinkTypes) || !nic.netdevs.is_empty() || has_moved(nic)
            }
            Kind::Subfunction => self.has(Key::IfNames),
            Kind::Soft => self.has(Key::IfNames) && !shares_a_netdev_with_a_card(nic, all),
        };
        // A RoCE port with no netdev on the node has been given to a pod.
        let is_fallback = |nic: &&Nic| match nic.kind {
            Kind::Function => !nic.link_layers.iter().any(|layer| layer == "Ethernet"),
            Kind::Subfunction => false,
            Kind::Soft => true,
        };
        let matching = all.iter().copied().filter(matches);
        let (plain, mut others): (Vec<_>, Vec<_>) = matching.partition(is_plain_match);
        others.retain(is_fallback);
        if plain.is_empty() { others } else { plain }
    }

    fn has(&self, key: Key) -> bool {
        self.0.iter().any(|(used, _)| *used == key)
    }
}

fn shares_a_netdev_with_a_card(soft: &Nic, all: &[&Nic]) -> bool {
    let cards = all.iter().filter(|nic| nic.kind != Kind::Soft);
    let mut netdevs = cards.flat_map(|card| &card.netdevs);
    netdevs.any(|netdev| soft.netdevs.contains(netdev))
}

impl Key {
    /// The error says what a value must be.
    fn normal_form(self, text: &str) -> Result<String, &'static str> {
        let lower = text.to_ascii_lowercase();
        match self {
            Key::Vendors | Key::DeviceIds => {
                u16::from_str_radix(lower.trim_start_matches("0x"), 16)
                    .map(pci_id)
                    .map_err(|_| "four hexadecimal digits, as `lspci -n` prints them")
            }
            Key::LinkTypes => link_type(&lower).ok_or("ether or infiniband"),
            Key::Drivers | Key::IfNames | Key::RdmaDevices => Ok(text.to_owned()),
        }
    }

    fn values_of(self, nic: &Nic) -> Vec<String> {
        let function = nic.placement.iter();
        match self {
            Key::Vendors => function.filter_map(|pci| pci.vendor.map(pci_id)).collect(),
            Key::DeviceIds => function.filter_map(|pci| pci.device.map(pci_id)).collect(),
            Key::Drivers => function.filter_map(|pci| pci.driver.clone()).collect(),
            Key::IfNames => nic.netdevs.clone(),
            Key::LinkTypes => nic
                .link_layers
                .iter()
                .filter_map(|layer| link_type(&layer.to_ascii_lowercase()))
                .collect(),
            Key::RdmaDevices => vec![nic.name.clone()],
        }
    }
}

fn pci_id(id: u16) -> String {
    format!("{id:04x}")
}

/// `ip link` says ether, and sysfs Ethernet.
fn link_type(name: &str) -> Option<String> {
    match name {
        "ether" | "ethernet" => Some("ether".to_owned()),
        "infiniband" => Some(name.to_owned()),
        _ => None,
    }
}
