//! Which devices belong to a resource.

use super::config::VITAL_KEYS;
use super::fields::Field;
use super::inventory::Nic;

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

    pub fn matches(&self, nic: &Nic) -> bool {
        self.0.iter().all(|(key, wanted)| {
            key.values_of(nic)
                .iter()
                .any(|value| wanted.contains(value))
        })
    }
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
