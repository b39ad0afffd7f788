//! Tests of what the view (the filtered sysfs) hides and what it keeps, for each layout of device: virtual
//! functions, subfunctions, bonds and others.

use std::path::PathBuf;

use sysfsfs::ViewOptions;

use crate::machine::{Machine, NIC};
use crate::requirements::{fuse, require};
use crate::{FIRST, SECOND, view, walk};

/// Returns the directory of the function `address`, below the same bridge as [`FIRST`].
fn sibling(address: &str) -> String {
    FIRST.replace("0000:03:00.0", address)
}

/// Adds a NIC's function there, and returns its directory.
fn add_sibling(machine: &Machine, address: &str) -> String {
    machine.function(FIRST.rsplit_once('/').unwrap().0, address, NIC, 0)
}

#[test]
fn a_device_that_was_not_granted_is_in_no_listing_and_no_lookup() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    machine.file(&format!("{SECOND}/mlx5_core.rdma.1/uevent"), "");
    machine.link(
        "bus/auxiliary/devices/mlx5_core.rdma.1",
        &format!("{SECOND}/mlx5_core.rdma.1"),
    );
    machine.file(&format!("{FIRST}/mlx5_core.rdma.0/uevent"), "");
    machine.file("devices/virtual/cuse/another-grant/dev", "240:0");
    machine.link(
        "class/cuse/another-grant",
        "devices/virtual/cuse/another-grant",
    );
    let sys = machine.mount(&["mlx5_0"]);

    let shown = walk(&sys.path(""));
    let marks = [
        "mlx5_1",
        "uverbs1",
        "umad1",
        "231:193",
        "231:1025",
        "eth1",
        "rdma.1",
        "another-grant",
        "04:00.0/infiniband",
    ];
    for path in walk(&machine.path("")).into_keys() {
        let expected = !marks
            .iter()
            .any(|mark| path.to_str().unwrap().contains(mark));
        assert_eq!(
            (shown.contains_key(&path), sys.has(&path)),
            (expected, expected),
            "{path:?}"
        );
    }
    sys.assert_no_link_dangles();
}

#[test]
fn function_0_stays_beside_a_granted_second_port_or_vf() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    machine.device(&add_sibling(&machine, "0000:03:00.1"), "second_port", 5);
    machine.device(&add_sibling(&machine, "0000:03:01.2"), "vf", 6);
    machine.link(&sibling("0000:03:01.2/physfn"), FIRST);
    machine.link(&format!("{FIRST}/virtfn0"), &sibling("0000:03:01.2"));
    for name in ["second_port", "vf"] {
        let sys = machine.mount(&[name]);
        assert_eq!(sys.names("class/infiniband"), [name]);
        assert!(
            sys.path(FIRST)
                .join("subsystem")
                .canonicalize()
                .unwrap()
                .ends_with("bus/pci")
        );
        assert_eq!(
            sys.read("class/pci_bus/0000:03/../../0000:03:00.0/max_link_width"),
            "16\n"
        );
        assert!(
            !sys.names(FIRST)
                .iter()
                .any(|name| name.starts_with("infiniband"))
        );
        sys.assert_no_link_dangles();
    }
}

#[test]
fn devices_that_share_a_function_are_filtered_one_by_one() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let directory = machine.device(FIRST, "smi0", 7);
    machine.port(&directory, 2, "fe80::2");
    let sys = machine.mount(&["smi0"]);
    assert_eq!(sys.names(format!("{FIRST}/infiniband")), ["smi0"]);
    assert_eq!(sys.names(format!("{FIRST}/infiniband_verbs")), ["uverbs7"]);
    assert_eq!(sys.names(format!("{FIRST}/infiniband_mad")), ["umad7"]);
    assert_eq!(sys.names("class/infiniband/smi0/ports"), ["1", "2"]);
}

#[test]
fn a_subfunction_shows_without_its_parents_device() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let subfunction = format!("{FIRST}/mlx5_core.sf.2");
    machine.device(&subfunction, "mlx5_2", 2);
    machine.netdev(&subfunction, "sf2");
    let sys = machine.mount(&["mlx5_2"]);
    assert_eq!(sys.names("class/net"), ["sf2"]);
    assert_eq!(
        sys.read("class/infiniband/mlx5_2/../../../vendor"),
        "0x15b3\n"
    );
    assert!(!sys.has(format!("{FIRST}/infiniband")));
    let device = machine.sysfs().devices().unwrap().pop().unwrap();
    assert_eq!(device.pci().unwrap().address().to_string(), "0000:03:00.0");
}

#[test]
fn a_bond_keeps_its_chain_of_netdevs() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let bond = machine.netdev("devices/virtual", "bond0");
    machine.file(&format!("{bond}/bonding/ad_num_ports"), 2);
    machine.link(&format!("{bond}/lower_eth0"), &format!("{FIRST}/net/eth0"));
    // A bond's second function has no RDMA device of its own.
    let second = machine.netdev(&add_sibling(&machine, "0000:03:00.1"), "eth9");
    machine.link(&format!("{bond}/lower_eth9"), &second);
    machine.rename_device(FIRST, "mlx5_0", "mlx5_bond_0", 0);
    machine.file(
        "class/infiniband/mlx5_bond_0/ports/1/gid_attrs/ndevs/0",
        "bond0",
    );

    let sys = machine.mount(&["mlx5_bond_0"]);
    assert_eq!(sys.names("class/net"), ["bond0", "eth0", "eth9"]);
    assert_eq!(sys.read("class/net/bond0/bonding/ad_num_ports"), "2\n");
    assert_eq!(sys.read("class/net/bond0/lower_eth9/speed"), "400000\n");
    assert_eq!(
        machine.sysfs().devices().unwrap().pop().unwrap().netdevs(),
        ["bond0", "eth0"]
    );
}

#[test]
fn a_data_direct_function_stays_though_nothing_links_to_it() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let function = machine.function(
        "devices/pci0009:00",
        "0009:00:00.0",
        (0x080100, 0x15b3, 0x2100),
        0,
    );
    let sys = machine.mount(&["mlx5_0"]);
    for path in [
        &function,
        "bus/pci/devices/0009:00:00.0",
        "class/pci_bus/0009:00/../../0009:00:00.0",
    ] {
        assert_eq!(sys.read(format!("{path}/class")), "0x080100\n");
    }
}

#[test]
fn peer_memory_is_hidden() {
    require!(fuse());
    let machine = Machine::new();
    for path in [
        "module/nvidia",
        "module/nvidia_peermem",
        "module/nv_peer_mem",
        "kernel/mm/memory_peers/nv_mem",
    ] {
        machine.file(&format!("{path}/version"), "550");
    }
    machine.link(
        "module/nvidia/holders/nvidia_peermem",
        "module/nvidia_peermem",
    );
    let sys = machine.mount(&[]);
    assert_eq!(sys.names("module"), ["nvidia"]);
    assert!(!sys.has("kernel/mm/memory_peers/nv_mem/version"));
    sys.assert_no_link_dangles();
}

#[test]
fn covers_include_wide_domains_and_buses_below_acpi_but_not_the_cpus() {
    let machine = Machine::new();
    machine.device(
        &machine.function("devices/pci10000:00", "10000:00:02.0", NIC, 0),
        "mlx5_0",
        0,
    );
    machine.function(
        "devices/LNXSYSTM:00/VMBUS:01/pci8f3a:00",
        "8f3a:00:02.0",
        NIC,
        0,
    );
    machine.device("devices/virtual", "rxe1", 1);
    for path in [
        "devices/system/node/online",
        "devices/system/cpu/online",
        "devices/platform/uevent",
        "module/nvidia/version",
    ] {
        machine.file(path, 0);
    }
    assert_eq!(
        machine.sysfs().devices().unwrap()[0]
            .pci()
            .unwrap()
            .address()
            .domain,
        0x10000
    );

    let view = view(machine.sysfs(), &["mlx5_0"], ViewOptions::default());
    let paths = |text: &str| {
        text.split_whitespace()
            .map(PathBuf::from)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        view.covers(),
        paths(
            "bus/pci class dev/char devices/LNXSYSTM:00 devices/pci10000:00 devices/virtual module"
        )
    );
    assert_eq!(
        view.covers_for_runsc(),
        paths(
            "bus/pci class/infiniband class/infiniband_mad class/infiniband_verbs class/net \
             class/pci_bus devices/LNXSYSTM:00 devices/pci10000:00 devices/system/node"
        )
    );
}
