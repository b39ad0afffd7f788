//! Describes a slot, one claim's share of an RDMA device, as a device of a ResourceSlice.

use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};

use crate::allocation::stable_hash;
use crate::inventory::Nic;

/// The most characters of an RDMA device's name in a slot's name, which may have 63.
const MAX_STEM_LEN: usize = 40;
/// The most bytes in the value of an attribute.
const MAX_VALUE_LEN: usize = 64;

/// Returns the slot `number` of `nic`. `is_healthy` says whether a new pod could use the device.
pub fn describe(nic: &Nic, number: u32, is_healthy: bool) -> Device {
    let text = |value: Option<&str>| {
        let value = value.filter(|value| value.len() <= MAX_VALUE_LEN)?;
        Some(DeviceAttribute {
            string: Some(value.to_owned()),
            ..DeviceAttribute::default()
        })
    };
    let integer = |value: Option<u32>| {
        Some(DeviceAttribute {
            int: Some(value?.into()),
            ..DeviceAttribute::default()
        })
    };
    let pci_id = |id: Option<u16>| text(Some(&format!("{:04x}", id?)));
    let healthy = DeviceAttribute {
        bool: Some(is_healthy),
        ..DeviceAttribute::default()
    };
    let pci = nic.placement.as_ref();
    let address = pci.map(|pci| pci.address.to_string());
    let root = pci.and_then(|pci| pci.host_bridge.as_deref());
    let attributes = [
        ("name", text(Some(&nic.name))),
        ("slot", integer(Some(number))),
        ("healthy", Some(healthy)),
        ("driver", text(nic.driver.as_deref())),
        (
            "linkLayer",
            text(nic.link_layers.first().map(String::as_str)),
        ),
        ("ifName", text(nic.netdevs.first().map(String::as_str))),
        ("numaNode", integer(nic.numa_node)),
        ("vendor", pci_id(pci.and_then(|pci| pci.vendor))),
        ("deviceID", pci_id(pci.and_then(|pci| pci.device))),
        ("resource.kubernetes.io/pciBusID", text(address.as_deref())),
        ("resource.kubernetes.io/pcieRoot", text(root)),
    ];
    let known = (attributes.into_iter()).filter_map(|(key, value)| Some((key.to_owned(), value?)));
    Device {
        name: format!("{}-{number}", stem(&nic.name)),
        attributes: Some(known.collect()),
        ..Device::default()
    }
}

/// Returns whether `slot` names a slot of the RDMA device `device`.
pub fn belongs_to(slot: &str, device: &str) -> bool {
    slot.rsplit_once('-')
        .is_some_and(|(start, _)| start == stem(device))
}

/// Returns the start of the names of a device's slots, which must be DNS labels: `mlx5-0` for `mlx5_0`. A name that
/// needs any other change gets a hash, which keeps it apart from similar ones.
///
/// Allocated claims store these names, so they must be the same in every release.
fn stem(device: &str) -> String {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_simple = device.starts_with(is_plain) && device.chars().all(|c| is_plain(c) || c == '_');
    if is_simple && device.len() <= MAX_STEM_LEN {
        return device.replace('_', "-");
    }
    let lower = device.to_ascii_lowercase();
    let plain: String = (lower.chars().filter(|c| is_plain(*c)).take(MAX_STEM_LEN)).collect();
    format!("{plain}x{}", stable_hash(device))
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn stems_are_distinct_dns_labels() {
        assert_eq!(stem("mlx5_0"), "mlx5-0");
        let long = "a".repeat(63);
        let names = [
            "mlx5_0",
            "mlx5-0",
            "MLX5_0",
            "mlx5.0",
            "_",
            "é",
            &long,
            &long[1..],
        ];
        assert!(names.map(stem).iter().all_unique());
        for label in names.map(|name| format!("{}-999", stem(name))) {
            let is_valid = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
            assert!(label.len() <= 63 && !label.starts_with('-'), "{label}");
            assert!(label.chars().all(is_valid), "{label}");
        }
    }

    #[test]
    fn a_slot_belongs_to_one_device() {
        assert!(belongs_to("mlx5-1-10", "mlx5_1"));
        assert!(!belongs_to("mlx5-1-10", "mlx5_1_10") && !belongs_to("mlx5-1-10", "mlx5"));
    }
}
