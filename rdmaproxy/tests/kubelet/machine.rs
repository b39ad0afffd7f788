//! A sysfs tree with RDMA devices, which a test changes while the plugin reads it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

pub struct Machine {
    root: TempDir,
}

impl Machine {
    pub fn new() -> Machine {
        let machine = Machine {
            root: TempDir::new().unwrap(),
        };
        machine.write("class/misc/rdma_cm/dev", "10:121");
        machine.write("class/infiniband_verbs/abi_version", "6");
        machine
    }

    /// `mlx5_0` to `mlx5_7` on `ib0` to `ib7`: two under each switch, and two switches on each NUMA node.
    pub fn with_eight_nics() -> Machine {
        let machine = Machine::new();
        (0..8).for_each(|number| machine.plug(number, (number / 4).into()));
        machine
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    fn path(&self, path: &str) -> PathBuf {
        let path = self.root().join("sys").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: &str, text: &str) {
        let draft = self.root().join("draft");
        fs::write(&draft, format!("{text}\n")).unwrap();
        fs::rename(draft, self.path(path)).unwrap();
    }

    pub fn remove(&self, path: &str) {
        fs::rename(
            self.path(path),
            TempDir::new_in(self.root()).unwrap().path().join("gone"),
        )
        .unwrap();
    }

    fn switch(number: u8) -> String {
        let bus = number / 2 + 1;
        format!("devices/pci0000:{bus}0/0000:{bus}0:00.0/0000:{bus}1:00.0")
    }

    pub fn function(number: u8) -> String {
        let (bus, port) = (number / 2 + 1, number % 2);
        format!(
            "{}/0000:{bus}2:0{port}.0/0000:{bus}{}:00.0",
            Self::switch(number),
            3 + port
        )
    }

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

    fn add_device(&self, parent: &str, name: &str, number: u8, files: &[(&str, &str)]) {
        let verbs = format!("infiniband_verbs/uverbs{number}");
        self.write(&format!("{parent}/{verbs}/ibdev"), name);
        self.write(&format!("{parent}/{verbs}/dev"), &format!("231:{number}"));
        // It appears whole, as in the kernel's sysfs.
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

    pub fn unplug(&self, number: u8) {
        self.remove(&format!("{}/infiniband", Self::function(number)));
    }

    pub fn set_port(&self, number: u8, state: &str) {
        self.write_port(number, "state", state);
    }
}
