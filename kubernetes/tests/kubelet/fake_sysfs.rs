//! A fake sysfs tree with RDMA devices, which a test can change while the plugin reads it.
//!
//! Card `N` is a ConnectX function with the RDMA device `mlx5_N` and the netdev `ibN`. Cards 0 and 1 share a PCIe
//! switch, as do 2 and 3, and so on. Files and directories come and go by renaming, so no reader sees half of one.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// A temporary directory that holds the tree as `sys/`.
pub struct FakeSysfs {
    root: TempDir,
}

impl FakeSysfs {
    /// Makes a tree with the RDMA modules loaded, and no device.
    pub fn new() -> FakeSysfs {
        let sysfs = FakeSysfs {
            root: TempDir::new().unwrap(),
        };
        sysfs.write("class/misc/rdma_cm/dev", "10:121");
        sysfs.write("class/infiniband_verbs/abi_version", "6");
        sysfs
    }

    /// Makes a tree with cards 0 to 7: two under each switch, and two switches on each NUMA node.
    pub fn with_eight_nics() -> FakeSysfs {
        let sysfs = FakeSysfs::new();
        (0..8).for_each(|number| sysfs.plug(number, (number / 4).into()));
        sysfs
    }

    /// Returns the directory that holds `sys/`.
    pub fn root(&self) -> &Path {
        self.root.path()
    }

    /// Returns the full path of `path`, which is relative to `sys/`, and creates its parent directories.
    fn path(&self, path: &str) -> PathBuf {
        let path = self.root().join("sys").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    /// Sets the contents of a file under `sys/`.
    pub fn write(&self, path: &str, text: &str) {
        let draft = self.root().join("draft");
        fs::write(&draft, format!("{text}\n")).unwrap();
        fs::rename(draft, self.path(path)).unwrap();
    }

    /// Removes a file or a whole directory under `sys/`.
    pub fn remove(&self, path: &str) {
        fs::rename(
            self.path(path),
            TempDir::new_in(self.root()).unwrap().path().join("gone"),
        )
        .unwrap();
    }

    /// Returns the directory of a card's PCIe switch.
    fn switch(number: u8) -> String {
        let bus = number / 2 + 1;
        format!("devices/pci0000:{bus}0/0000:{bus}0:00.0/0000:{bus}1:00.0")
    }

    /// Returns the directory of a card's PCI function.
    pub fn function(number: u8) -> String {
        let (bus, port) = (number / 2 + 1, number % 2);
        format!(
            "{}/0000:{bus}2:0{port}.0/0000:{bus}{}:00.0",
            Self::switch(number),
            3 + port
        )
    }

    /// Adds a card with one active InfiniBand port. A `numa_node` of -1 is none.
    pub fn plug(&self, number: u8, numa_node: i32) {
        let function = Self::function(number);
        for (file, text) in [
            ("vendor", "0x15b3"),
            ("device", "0x101b"),
            ("numa_node", &numa_node.to_string()),
        ] {
            self.write(&format!("{function}/{file}"), text);
        }
        self.write(
            &format!("{}/numa_node", Self::switch(number)),
            &numa_node.to_string(),
        );
        self.write(&format!("{function}/net/ib{number}/type"), "32");
        let _ = symlink(
            "../../bus/pci/drivers/mlx5_core",
            self.path(&format!("{function}/driver")),
        );
        self.add_device(
            &function,
            &format!("mlx5_{number}"),
            number,
            &[("ports/1/link_layer", "InfiniBand")],
        );
    }

    /// Adds a Soft-RoCE device on `netdev`.
    pub fn add_soft_device(&self, name: &str, netdev: &str) {
        self.add_device(
            "devices/virtual",
            name,
            99,
            &[("ports/1/link_layer", "Ethernet"), ("parent", netdev)],
        );
    }

    /// Binds a card to another driver.
    pub fn set_driver(&self, number: u8, driver: &str) {
        let link = self.path(&format!("{}/driver", Self::function(number)));
        fs::remove_file(&link).unwrap();
        symlink(format!("../../bus/pci/drivers/{driver}"), link).unwrap();
    }

    /// Writes a file of a card's port.
    pub fn write_port(&self, number: u8, file: &str, text: &str) {
        let function = Self::function(number);
        self.write(
            &format!("{function}/infiniband/mlx5_{number}/ports/1/{file}"),
            text,
        );
    }

    /// Moves a card's netdev into a pod, where it is called `net1`.
    pub fn move_netdev(&self, number: u8) {
        self.remove(&format!("{}/net/ib{number}", Self::function(number)));
        self.write_port(number, "gid_attrs/ndevs/0", "net1");
    }

    /// Adds `mlx5_50` on `sf0`, a subfunction of the card.
    pub fn add_subfunction(&self, number: u8) {
        let parent = format!("{}/mlx5_core.sf.2", Self::function(number));
        self.write(&format!("{parent}/net/sf0/type"), "32");
        self.add_device(
            &parent,
            "mlx5_50",
            50,
            &[("ports/1/link_layer", "InfiniBand")],
        );
    }

    /// Adds `smi0` to the card. It has no uverbs node.
    pub fn add_management_device(&self, number: u8) {
        let device = format!("{}/infiniband/smi0", Self::function(number));
        self.write(&format!("{device}/ports/1/state"), "4: ACTIVE");
        symlink(
            format!("../../{device}"),
            self.path("class/infiniband/smi0"),
        )
        .unwrap();
    }

    /// Adds the RDMA device `name`, with the node `uverbsNUMBER` and the attributes in `files`, under `parent`.
    fn add_device(&self, parent: &str, name: &str, number: u8, files: &[(&str, &str)]) {
        let verbs = format!("infiniband_verbs/uverbs{number}");
        self.write(&format!("{parent}/{verbs}/ibdev"), name);
        self.write(&format!("{parent}/{verbs}/dev"), &format!("231:{number}"));
        // The device's directory appears with all its files at once, as in the kernel's sysfs.
        for (file, text) in files.iter().chain(&[("ports/1/state", "4: ACTIVE")]) {
            self.write(&format!("staged/{file}"), text);
        }
        fs::rename(
            self.path("staged"),
            self.path(&format!("{parent}/infiniband/{name}")),
        )
        .unwrap();
        for entry in [verbs, format!("infiniband/{name}")] {
            let _ = symlink(
                format!("../../{parent}/{entry}"),
                self.path(&format!("class/{entry}")),
            );
        }
    }

    /// Removes a card's RDMA device.
    pub fn unplug(&self, number: u8) {
        self.remove(&format!("{}/infiniband", Self::function(number)));
    }

    /// Sets the state of a card's port, such as `1: DOWN`.
    pub fn set_port(&self, number: u8, state: &str) {
        self.write_port(number, "state", state);
    }
}
