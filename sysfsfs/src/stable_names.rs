//! Stable names: a sandbox's devices numbered from 0 in PCI order, so that they have the same names on every host.

use std::collections::HashMap;

use crate::Device;
use crate::names::natural_key;

/// For the driver of a PCI function, what the kernel puts before the number in the name of its RDMA device.
const PREFIXES: [(&str, &str); 7] = [
    ("mlx5_core", "mlx5_"),
    ("mlx4_core", "mlx4_"),
    ("efa", "efa_"),
    ("bnxt_en", "bnxt_re"),
    ("ice", "irdma"),
    ("i40e", "irdma"),
    ("idpf", "irdma"),
];

/// Sorts `devices` by PCI address, and gives each a [stable name](Device::stable_name). Each driver's devices are
/// counted by themselves.
///
/// A function comes before its subfunctions, and a soft device is placed by its netdev. Devices that are not on PCI
/// come last. The host's names settle what is left.
pub fn with_stable_names(mut devices: Vec<Device>) -> Vec<Device> {
    devices.sort_by_cached_key(|device| {
        let address = device.underlying_pci().map(|function| function.address());
        let name = natural_key(device.name());
        (address.is_none(), address, device.is_subfunction(), name)
    });
    let mut counts: HashMap<String, u32> = HashMap::new();
    let name = |device: Device| {
        let prefix = prefix(&device);
        let count = counts.entry(prefix.clone()).or_default();
        let name = format!("{prefix}{count}");
        *count += 1;
        device.with_stable_name(Some(&name))
    };
    devices.into_iter().map(name).collect()
}

/// Returns the start of a device's stable name. It never ends in a digit, so no two devices get the same name.
///
/// The driver decides, since udev may have given the device a name such as `ibp3s0`. The host's name is used only if the
/// driver is unknown, as in some captures.
fn prefix(device: &Device) -> String {
    /// The start of `node_type` for an iWARP device.
    const RNIC: &str = "4:";
    let function = device.pci();
    // Only rxe has this attribute, which names its netdev.
    if device.attribute("parent").is_some() {
        return "rxe".to_owned();
    }
    let node_type = device.attribute("node_type").unwrap_or_default();
    if function.is_none() && node_type.starts_with(RNIC) {
        return "siw".to_owned();
    }
    let driver = function.and_then(|function| function.driver());
    match (PREFIXES.iter()).find(|(known, _)| driver.as_deref() == Some(known)) {
        Some((_, prefix)) => (*prefix).to_owned(),
        None => {
            let name = device.name().replace("_bond_", "_");
            name.trim_end_matches(|c: char| c.is_ascii_digit())
                .to_owned()
        }
    }
}
