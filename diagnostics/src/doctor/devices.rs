//! The doctor's checks of the host's RDMA devices, their ports, and the RDMA core's settings.

use std::path::Path;

use common::shell::quoted;
use passthrough::{HostNode, driver_id};
use proxycore::schema::drivers;
use sysfsfs::{Device, Sysfs};

use super::report::{Finding, Level};
use crate::kernel::{exists, read_setting};

/// Checks each device and port, then rdma_cm and the RDMA network namespace mode.
pub fn findings() -> Vec<Finding> {
    let devices = match Sysfs::host().and_then(|sysfs| sysfs.select(&[])) {
        Ok(devices) => devices,
        Err(error) => {
            let fix = "mount -t sysfs sysfs /sys";
            return vec![Finding::of_error("device", &error, fix)];
        }
    };
    let mut findings: Vec<_> = devices.iter().map(check_device).collect();
    if findings.iter().all(|finding| finding.level != Level::Ok) {
        let fix =
            "load the NIC's driver, or try Soft-RoCE: rdma link add rxe0 type rxe netdev eth0";
        findings.push(Finding::failure(
            "device",
            "no RDMA device can be served",
            fix,
        ));
    }
    for device in &devices {
        let ports = device.ports().into_iter();
        findings.extend(ports.map(|number| check_port(device, number)));
    }
    findings.push(if exists("/sys/class/misc/rdma_cm") {
        Finding::ok("rdma_cm", "loaded")
    } else {
        Finding::warning(
            "rdma_cm",
            "not loaded, so sandboxes get no rdma_cm node",
            "modprobe rdma_ucm",
        )
    });
    // The module parameter shows the current mode, even after `rdma system set netns` has changed it.
    if let Some(shared) = read_setting("/sys/module/ib_core/parameters/netns_mode") {
        let found = match shared.as_str() {
            "N" => "exclusive mode: a device shows only in the network namespace that has it",
            _ => "shared mode",
        };
        findings.push(Finding::ok("namespaces", found));
    }
    findings
}

/// Checks that a device has a uverbs node (the character device through which programs use it), and that the proxy
/// has a schema (an allow-list of calls) for its driver. A problem is only a warning, since other devices may be
/// usable.
fn check_device(device: &Device) -> Finding {
    let name = device.name();
    let Some(uverbs) = device.uverbs() else {
        return Finding::warning(
            "device",
            format!("{name} has no uverbs node"),
            "modprobe ib_uverbs",
        );
    };
    let path = Path::new(common::NODES).join(&uverbs.name);
    let node = HostNode {
        path: path.clone(),
        number: rustix::fs::makedev(uverbs.major, uverbs.minor),
    };
    match driver_id(&node).map(drivers::by_id) {
        Ok(Ok(driver)) => Finding::ok(
            "device",
            format!("{name} is {}, with the {} schema", uverbs.name, driver.name),
        ),
        Ok(Err(error)) => Finding {
            level: Level::Warning,
            ..Finding::of_error("device", &format!("{name}: {error}"), "")
        },
        Err(error) => {
            let found = format!("{name}: cannot open {}: {error}", path.display());
            Finding::warning(
                "device",
                found,
                "run this as root, with the host's /dev/infiniband",
            )
        }
    }
}

/// Checks that a port is active. The fix depends on its link layer.
fn check_port(device: &Device, number: u32) -> Finding {
    let state = device
        .attribute(format!("ports/{number}/state"))
        .unwrap_or_default();
    // The file reads like `4: ACTIVE`.
    let state = state.rsplit(' ').next().unwrap_or_default();
    let found = format!("{}/{number} is {state}", device.name());
    if state == "ACTIVE" {
        return Finding::ok("port", found);
    }
    let fix = match device.netdevs().first() {
        Some(netdev) if device.link_layer(number).as_deref() == Some("Ethernet") => {
            format!("ip link set {} up, and check the cable", quoted(netdev))
        }
        _ => "check the cable, and that a subnet manager runs: sminfo".to_owned(),
    };
    Finding::warning("port", found, fix)
}
