//! Finds out whether a device's driver has a schema: the list of the driver's calls that the proxy allows.
//!
//! The proxy refuses a device whose driver has none, so the plugin must not offer that device as healthy.

use proxycore::schema::drivers;
use sysfsfs::Device;
use worker::NetlinkClient;

/// Pairs of a bus driver and its RDMA driver, for the bus drivers whose names do not start with the RDMA driver's.
const RDMA_DRIVER_OF: [(&str, &str); 6] = [
    ("bnxt_en", "bnxt_re"),
    ("i40e", "irdma"),
    ("iavf", "irdma"),
    ("ice", "irdma"),
    ("idpf", "irdma"),
    ("qede", "qedr"),
];

/// Fails if the driver of one of this machine's devices has no schema. The error is worded to follow the device's name.
///
/// The driver's id comes from RDMA netlink, because the plugin's device cgroup lets it open no uverbs node.
pub fn check(device: &Device) -> Result<(), String> {
    match NetlinkClient::open().and_then(|links| links.driver_id(device.name())) {
        Ok(Some(id)) => check_id(id),
        // Netlink gave no id, as happens when the device has just been renamed or removed.
        _ => check_by_name(device),
    }
}

/// Does what [`check`] does, but infers the RDMA driver from the name of the bus driver, which is all that a saved copy
/// of sysfs has. Software devices (rxe, siw) and devices without a bus driver pass, since there is no name to judge
/// them by.
pub fn check_by_name(device: &Device) -> Result<(), String> {
    let Some(bus_driver) = device.driver().filter(|_| !device.is_soft()) else {
        return Ok(());
    };
    let name = RDMA_DRIVER_OF
        .iter()
        .find(|(known, _)| *known == bus_driver)
        .map_or(bus_driver.as_str(), |(_, rdma_driver)| rdma_driver);
    // A name's index is the kernel's id for that driver, and id 0 is `unknown`.
    let mut ids = (0..).zip(drivers::KERNEL_NAMES);
    let found = ids.find(|(_, known)| name.starts_with(*known));
    check_id(found.map_or(0, |(id, _)| id))
}

/// Fails if the driver with this value of the kernel's `enum rdma_driver_id` has no schema.
fn check_id(id: u32) -> Result<(), String> {
    drivers::by_id(id)
        .map(drop)
        .map_err(|error| format!("cannot be served: {error}"))
}
