//! Tests of the topology report: its text, its distances, and its escaping of names.

use sysfsfs::topology::{Distance, Topology};

use crate::machine::{BRIDGE, GPU, Machine, NIC};

/// Adds a chain of bridges, and returns the last one's directory.
fn bridges(machine: &Machine, parent: &str, addresses: &[&str]) -> String {
    addresses.iter().fold(parent.to_owned(), |above, address| {
        machine.function(&above, address, BRIDGE, 0)
    })
}

#[test]
fn the_text_shows_the_tree_and_each_distance() {
    let machine = Machine::new();
    machine.file("devices/system/node/node0/cpulist", "0-7");
    machine.file("devices/system/node/node8/cpulist", "8-15");
    machine.file("devices/system/node/node250/cpulist", "");
    machine.switch(0, 0, 1);
    let inner = bridges(
        &machine,
        "devices/pci0000:00/0000:00:00.0/0000:01:00.0",
        &["0000:02:05.0", "0000:10:00.0", "0000:11:00.0"],
    );
    machine.function(&inner, "0000:12:00.0", GPU, 0);
    machine.function("devices/pci0000:40", "0000:40:00.0", GPU, 0);
    machine.function(
        "devices/pci0000:80",
        "0000:80:00.0",
        (0x120000, 0x1002, 0x74a1),
        8,
    );
    machine.function(
        "devices/pci0000:80",
        "0000:80:01.0",
        (0x030000, 0x1a03, 0x2000),
        8,
    );
    machine.device("devices/virtual", "rxe0", 9);
    machine.file("class/infiniband/rxe0/ports/1/state", "1: DOWN");
    assert_eq!(
        Topology::read(&machine.sysfs()).unwrap().to_string(),
        include_str!("topology.txt")
    );
}

#[test]
fn both_levels_of_a_broadcom_switch_count_as_one() {
    let machine = Machine::new();
    let top = bridges(
        &machine,
        "devices/pci0000:00",
        &["0000:00:00.0", "0000:01:00.0"],
    );
    let left = bridges(
        &machine,
        &top,
        &["0000:02:00.0", "0000:03:00.0", "0000:04:00.0"],
    );
    let right = bridges(
        &machine,
        &top,
        &["0000:02:01.0", "0000:06:00.0", "0000:07:00.0"],
    );
    machine.device(
        &machine.function(&left, "0000:05:00.0", NIC, 0),
        "mlx5_0",
        0,
    );
    machine.function(&right, "0000:08:00.0", GPU, 0);
    let distances = || {
        Topology::read(&machine.sysfs())
            .unwrap()
            .nics
            .remove(0)
            .gpu_distances
    };
    assert_eq!(distances(), [Distance::Pxb]);

    for (bus, board) in [("01", "0x0072"), ("03", "0x1003"), ("06", "0x1003")] {
        for (name, id) in [
            ("vendor", "0x1000"),
            ("device", "0xc030"),
            ("subsystem_vendor", "0x1000"),
            ("subsystem_device", board),
        ] {
            machine.file(&format!("bus/pci/devices/0000:{bus}:00.0/{name}"), id);
        }
    }
    assert_eq!(distances(), [Distance::Pix]);
}

#[test]
fn device_names_are_escaped() {
    let machine = Machine::new();
    machine.device("devices/virtual", "<b>&\x1b[2J\n", 0);
    let topology = Topology::read(&machine.sysfs()).unwrap();
    assert!(
        topology.to_string().contains(r"└─ <b>&\u{1b}[2J\n  "),
        "{topology}"
    );
    assert!(
        topology
            .to_graphviz()
            .contains(r"<b>&lt;b&gt;&amp;\\u{1b}[2J\\n</b>")
    );
}
