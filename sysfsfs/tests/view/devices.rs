//! Tests of finding and selecting devices, and of what removing or renaming a granted device does to the view.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use sysfsfs::{PortState, Uverbs};

use crate::machine::{Machine, NIC};
use crate::requirements::{fuse, require};
use crate::{FIRST, errno};

#[test]
fn a_device_reports_its_node_ports_netdevs_and_pci_location() {
    let machine = Machine::new();
    machine.switch(1, 1, 2);
    machine.link(
        &format!("{}/driver", FIRST.replace("0000:", "0001:")),
        "bus/pci/drivers/mlx5_core",
    );
    let device = &machine.sysfs().devices().unwrap()[0];
    assert_eq!(device.name(), "mlx5_2");
    assert_eq!(
        device.uverbs(),
        Some(&Uverbs {
            name: "uverbs2".into(),
            major: 231,
            minor: 194
        })
    );
    assert_eq!(
        device.attribute("node_guid").unwrap(),
        "b83f:d203:00a1:0002"
    );
    assert_eq!(
        (device.ports(), device.port_state(1)),
        (vec![1], Some(PortState::Active))
    );
    assert_eq!(device.link_layer(1).unwrap(), "Ethernet");
    assert_eq!(
        (
            device.netdevs(),
            device.underlying_pci().unwrap().numa_node()
        ),
        (vec!["eth2".into()], Some(1))
    );
    assert_eq!(device.driver().unwrap(), "mlx5_core");
    let pci = device.pci().unwrap();
    assert_eq!(
        (pci.vendor_id(), pci.device_id()),
        (Some(0x15b3), Some(0x1021))
    );
    let ancestors: Vec<_> = pci
        .ancestors()
        .iter()
        .map(|bridge| bridge.address().to_string())
        .collect();
    assert_eq!(ancestors, ["0001:00:00.0", "0001:01:00.0", "0001:02:00.0"]);
}

#[test]
fn a_soft_device_is_placed_by_its_netdev() {
    let machine = Machine::new();
    for (number, node, expected) in [(0, 1, Some(1)), (1, -1, None)] {
        let function = machine.function(
            "devices/pci0000:00",
            &format!("0000:00:0{number}.0"),
            NIC,
            node,
        );
        machine.netdev(
            &format!("{function}/virtio{number}"),
            &format!("eth{number}"),
        );
        let directory = machine.device("devices/virtual", &format!("rxe{number}"), number);
        machine.file(&format!("{directory}/parent"), format!("eth{number}"));
        let device = machine.sysfs().devices().unwrap().pop().unwrap();
        assert!(device.pci().is_none());
        assert_eq!(
            (
                device.netdevs(),
                device.underlying_pci().unwrap().numa_node()
            ),
            (vec![format!("eth{number}")], expected)
        );
    }
}

#[test]
fn selection_is_in_natural_order_and_names_what_exists() {
    let machine = Machine::new();
    fs::remove_dir(machine.path("class/infiniband")).unwrap();
    assert_eq!(machine.sysfs().select(&[]).unwrap(), []);
    assert!(
        machine
            .sysfs()
            .select(&["rxe0".into()])
            .unwrap_err()
            .to_string()
            .contains("there is none at all")
    );

    for number in [10, 2, 1] {
        machine.device("devices/virtual", &format!("rxe{number}"), number);
    }
    let chosen = machine
        .sysfs()
        .select(&["rxe10", "rxe2", "rxe10"].map(String::from))
        .unwrap();
    assert_eq!(
        chosen
            .iter()
            .map(|device| device.name())
            .collect::<Vec<_>>(),
        ["rxe2", "rxe10"]
    );
    assert_eq!(
        machine
            .sysfs()
            .select(&["rxe\n".into()])
            .unwrap_err()
            .to_string(),
        r#"no RDMA device is named "rxe\n"; the devices are: rxe1, rxe2, rxe10"#
    );
}

#[test]
fn a_grant_does_not_move_to_a_device_with_the_same_name_and_number() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let device = machine.sysfs().devices().unwrap().remove(0);
    let sys = machine.mount(&["mlx5_0"]);
    let paths = [
        "class/infiniband/mlx5_0",
        "class/infiniband_verbs/uverbs0",
        "dev/char/231:192",
    ];
    assert!(device.is_present() && paths.iter().all(|path| sys.has(path)));
    let held = File::open(sys.path("class/infiniband/mlx5_0/node_guid")).unwrap();

    machine.remove_device(FIRST, "mlx5_0", 0);
    machine.device(FIRST, "mlx5_0", 0);
    assert!(!device.is_present() && device.attribute("node_guid").is_none());
    assert_ne!(device, machine.sysfs().devices().unwrap()[0]);
    assert!(!paths.iter().any(|path| sys.has(path)));
    assert!(!sys.has(format!("{FIRST}/infiniband/mlx5_0/node_guid")));
    assert_eq!(errno(held.read_at(&mut [0; 64], 0)), libc::ENODEV);
}

#[test]
fn a_grant_follows_its_device_through_a_rename() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let device = machine.sysfs().devices().unwrap().remove(0);
    let sys = machine.mount(&["mlx5_0"]);
    machine.rename_device(FIRST, "mlx5_0", "rocep3s0", 0);
    machine.rename_device(crate::SECOND, "mlx5_1", "mlx5_0", 1);
    assert_eq!(sys.names("class/infiniband"), ["rocep3s0"]);
    assert_eq!(
        sys.names("class/infiniband_verbs"),
        ["abi_version", "uverbs0"]
    );
    assert_eq!(
        device.attribute("node_guid").unwrap(),
        "b83f:d203:00a1:0000"
    );
}
