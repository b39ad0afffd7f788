//! Tests of stable names: which device gets which, and that the view shows no other.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use sysfsfs::{Device, View, ViewOptions, with_stable_names};

use crate::machine::{Machine, NIC};
use crate::requirements::{fuse, require};
use crate::{FIRST, MountedView, SECOND, errno, walk};

impl Machine {
    /// Adds a function with this driver and an RDMA device, and returns the function's directory.
    fn card(&self, address: &str, driver: &str, name: &str, number: u32) -> String {
        let function = self.function("devices/pci0000:00", address, NIC, 0);
        self.link(
            &format!("{function}/driver"),
            &format!("bus/pci/drivers/{driver}"),
        );
        self.device(&function, name, number);
        function
    }

    fn mount_stably(&self, granted: &[&str]) -> MountedView {
        let sysfs = self.sysfs();
        let names: Vec<_> = granted.iter().map(|name| name.to_string()).collect();
        let devices = with_stable_names(sysfs.select(&names).unwrap());
        MountedView::new(View::new(sysfs, devices, ViewOptions::default()).unwrap())
    }
}

#[test]
fn each_drivers_devices_are_counted_in_pci_order() {
    let machine = Machine::new();
    machine.card("10000:01:00.0", "mlx5_core", "mlx5_0", 0);
    machine.card("0000:a0:00.1", "mlx5_core", "ibp160s0f1", 1);
    let shared = machine.card("0000:a0:00.0", "mlx5_core", "mlx5_7", 2);
    machine.device(&format!("{shared}/mlx5_core.sf.2"), "mlx5_3", 3);
    machine.card("0000:1b:00.0", "mlx5_core", "mlx5_bond_0", 4);
    machine.card("0000:4f:00.0", "efa", "rdmap79s0", 5);
    machine.card("0000:50:00.0", "bnxt_en", "rocep80s0", 6);
    let intel = machine.card("0000:51:00.0", "ice", "iwp81s0", 7);
    machine.card("0000:52:00.0", "another", "hfi1_12", 8);
    machine.netdev(&intel, "eth0");
    for (name, number, file, value) in [
        ("a", 9, "parent", "dummy0"),
        ("b", 10, "parent", "eth0"),
        ("c", 11, "node_type", "4: RNIC"),
    ] {
        let directory = machine.device("devices/virtual", name, number);
        machine.file(&format!("{directory}/{file}"), value);
    }
    let devices = with_stable_names(machine.sysfs().devices().unwrap());
    let both = |device: &Device| format!("{}={}", device.sandbox_name(), device.name());
    assert_eq!(
        Vec::from_iter(devices.iter().map(both)).join(" "),
        "mlx5_0=mlx5_bond_0 efa_0=rdmap79s0 bnxt_re0=rocep80s0 rxe0=b irdma0=iwp81s0 hfi1_0=hfi1_12 \
        mlx5_1=mlx5_7 mlx5_2=mlx5_3 mlx5_3=ibp160s0f1 mlx5_4=mlx5_0 rxe1=a siw0=c"
    );
}

#[test]
fn no_path_link_or_value_has_the_hosts_name() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    machine.file(&format!("{SECOND}/infiniband/mlx5_1/uevent"), "NAME=mlx5_1");
    let srp = format!("{SECOND}/infiniband_srp/srp-mlx5_1-1");
    machine.file(&format!("{srp}/ibdev"), "mlx5_1");
    machine.link("class/infiniband_srp/srp-mlx5_1-1", &srp);
    let sys = machine.mount_stably(&["mlx5_1"]);

    for (path, kind) in walk(&sys.path("")) {
        let content = match sys.path(&path) {
            link if kind.is_symlink() => fs::read_link(link).unwrap().display().to_string(),
            // An empty GID slot fails the read.
            file if kind.is_file() => {
                String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into()
            }
            _ => String::new(),
        };
        assert!(
            !format!("{path:?} {content}").contains("mlx5_1"),
            "{path:?}: {content}"
        );
    }
    sys.assert_no_link_dangles();
    assert!(!sys.has("class/infiniband/mlx5_1") && !sys.has(format!("{SECOND}/infiniband/mlx5_1")));
    assert_eq!(sys.read("class/infiniband/mlx5_0/uevent"), "NAME=mlx5_0\n");
    assert_eq!(sys.read("class/infiniband_verbs/uverbs1/ibdev"), "mlx5_0\n");
    assert_eq!(sys.read("class/infiniband_mad/umad1/ibdev"), "mlx5_0\n");

    // The host's own mlx5_0 stays hidden.
    assert_eq!(
        sys.read("class/infiniband/mlx5_0/node_guid"),
        "b83f:d203:00a1:0001\n"
    );
    assert!(!sys.has(format!("{FIRST}/infiniband/mlx5_0")));
    assert_eq!(
        sys.names("class/infiniband_verbs"),
        ["abi_version", "uverbs1"]
    );
}

#[test]
fn names_may_be_swapped_and_listings_are_in_their_order() {
    require!(fuse());
    let machine = Machine::new();
    for number in 0..6 {
        let address = format!("0000:0{}:00.0", 6 - number);
        machine.card(&address, "mlx5_core", &format!("mlx5_{number}"), number);
    }
    let sys = machine.mount_stably(&[]);
    let listed = |directory| {
        let entries = fs::read_dir(sys.path(directory)).unwrap();
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()))
    };
    for (index, number) in (0..6).rev().enumerate() {
        let (name, node) = (format!("mlx5_{index}"), format!("uverbs{number}"));
        assert_eq!(listed("class/infiniband")[index], name);
        assert_eq!(listed("class/infiniband_verbs")[index + 1], node);
        assert_eq!(
            sys.names(format!("class/infiniband/{name}/device/infiniband_verbs")),
            [node]
        );
    }
    assert!(!sys.has("devices/pci0000:00/0000:01:00.0/infiniband/mlx5_5"));
}

#[test]
fn a_name_outlasts_a_rename_and_is_never_given_to_another_device() {
    require!(fuse());
    let machine = Machine::with_two_nics();
    let sys = machine.mount_stably(&[]);
    let guid = sys.path("class/infiniband/mlx5_0/node_guid");
    let held = File::open(&guid).unwrap();

    machine.rename_device(FIRST, "mlx5_0", "ibp3s0", 0);
    machine.rename_device(SECOND, "mlx5_1", "mlx5_0", 1);
    assert_eq!(sys.names("class/infiniband"), ["mlx5_0", "mlx5_1"]);
    assert_eq!(sys.read(&guid), "b83f:d203:00a1:0000\n");
    assert_eq!(sys.read("class/infiniband_verbs/uverbs1/ibdev"), "mlx5_1\n");
    assert_eq!(held.read_at(&mut [0; 64], 0).unwrap(), 20);
    assert_eq!(
        held.metadata().unwrap().ino(),
        guid.metadata().unwrap().ino()
    );

    machine.remove_device(FIRST, "ibp3s0", 0);
    machine.device(FIRST, "ibp3s0", 0);
    assert_eq!(sys.names("class/infiniband"), ["mlx5_1"]);
    assert!(!sys.has("class/infiniband/mlx5_0"));
    assert_eq!(errno(held.read_at(&mut [0; 64], 0)), libc::ENODEV);
}
