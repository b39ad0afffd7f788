//! The RDMA devices, their drivers and their ports.

use std::path::Path;

use passthrough::driver_id;
use proxycore::schema::drivers;
use sysfsfs::{Device, Sysfs};

use super::{Finding, Level, exists, setting};

pub fn findings() -> Vec<Finding> {
    let devices = match Sysfs::host().and_then(|sysfs| sysfs.select(&[])) {
        Ok(devices) => devices,
        Err(error) => {
            return vec![Finding::of_error(
                "device",
                &error,
                "mount -t sysfs sysfs /sys",
            )];
        }
    };
    let mut findings: Vec<_> = devices.iter().map(schema).collect();
    if findings.iter().all(|finding| finding.level != Level::Ok) {
        let fix =
            "load the NIC's driver, or try Soft-RoCE: rdma link add rxe0 type rxe netdev eth0";
        findings.push(Finding::failure(
            "device",
            "no RDMA device can be served",
            fix,
        ));
    }
    findings.extend(devices.iter().flat_map(|device| {
        device
            .ports()
            .into_iter()
            .map(|number| port(device, number))
    }));
    findings.push(if exists("/sys/class/misc/rdma_cm") {
        Finding::ok("rdma_cm", "loaded")
    } else {
        Finding::warning(
            "rdma_cm",
            "not loaded, so sandboxes get no rdma_cm node",
            "modprobe rdma_ucm",
        )
    });
    // `rdma system set netns` changes this parameter's variable too.
    findings.extend(
        setting("/sys/module/ib_core/parameters/netns_mode").map(|shared| match shared.as_str() {
            "N" => Finding::ok(
                "namespaces",
                "exclusive mode: a device shows only in the network namespace that has it",
            ),
            _ => Finding::ok("namespaces", "shared mode"),
        }),
    );
    findings
}

/// One device that cannot be served is a warning: others may do.
fn schema(device: &Device) -> Finding {
    let name = device.name();
    let Some(uverbs) = device.uverbs() else {
        return Finding::warning(
            "device",
            format!("{name} has no uverbs node"),
            "modprobe ib_uverbs",
        );
    };
    let path = Path::new("/dev/infiniband").join(&uverbs.name);
    match driver_id(&path, rustix::fs::makedev(uverbs.major, uverbs.minor)).map(drivers::by_id) {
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

fn port(device: &Device, number: u32) -> Finding {
    let state = device
        .attribute(format!("ports/{number}/state"))
        .unwrap_or_default();
    let found = format!(
        "{}/{number} is {}",
        device.name(),
        state.rsplit(' ').next().unwrap_or_default()
    );
    match (state.ends_with(" ACTIVE"), device.netdevs().first()) {
        (true, _) => Finding::ok("port", found),
        (false, Some(netdev)) if device.link_layer(number).as_deref() == Some("Ethernet") => {
            Finding::warning(
                "port",
                found,
                format!(
                    "ip link set {} up, and check the cable",
                    common::shell::quoted(netdev)
                ),
            )
        }
        (false, _) => Finding::warning(
            "port",
            found,
            "check the cable, and that a subnet manager runs: sminfo",
        ),
    }
}
