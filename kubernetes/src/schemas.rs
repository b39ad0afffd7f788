//! Finds out whether a device's driver has a schema. A worker refuses a device whose driver has none.

use proxycore::schema::drivers;
use sysfsfs::Device;
use worker::Links;

/// The bus drivers whose names do not start with that of their RDMA driver.
const RDMA_DRIVER_OF: [(&str, &str); 6] = [
    ("bnxt_en", "bnxt_re"),
    ("i40e", "irdma"),
    ("iavf", "irdma"),
    ("ice", "irdma"),
    ("idpf", "irdma"),
    ("qede", "qedr"),
];

/// Asks the kernel for the driver of one of this machine's devices. It uses netlink, because the plugin's device
/// cgroup lets it open no node. The error continues a sentence that starts with the device's name.
pub fn check(device: &Device) -> Result<(), String> {
    match Links::open().and_then(|links| links.driver_id(device.name())) {
        Ok(Some(id)) => check_id(id),
        // It has just been renamed or removed.
        _ => check_by_name(device),
    }
}

/// As [`check`], but by the name of the bus driver, which is all that a capture has.
pub fn check_by_name(device: &Device) -> Result<(), String> {
    let Some(bus_driver) = device.driver().filter(|_| !device.is_soft()) else {
        return Ok(());
    };
    let name = RDMA_DRIVER_OF
        .iter()
        .find(|(known, _)| *known == bus_driver)
        .map_or(bus_driver.as_str(), |(_, rdma_driver)| rdma_driver);
    let mut names = drivers::KERNEL_NAMES.iter();
    // The first name is `unknown`.
    check_id(names.position(|known| name.starts_with(known)).unwrap_or(0) as u32)
}

fn check_id(id: u32) -> Result<(), String> {
    drivers::by_id(id)
        .map(drop)
        .map_err(|error| format!("cannot be served: {error}"))
}
