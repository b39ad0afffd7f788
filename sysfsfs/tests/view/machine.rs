//! Builds the sysfs of a made-up machine in a temporary directory, laid out as the kernel does it. The tests
//! and the benchmark both use it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// What an empty GID slot reads as.
pub const NO_GID: &str = "0000:0000:0000:0000:0000:0000:0000:0000";
/// A PCI function's class, vendor id and device id.
pub type PciIds = (u32, u16, u16);
/// A port of a PLX PCIe switch.
pub const BRIDGE: PciIds = (0x060400, 0x10b5, 0x8747);
/// A ConnectX-7.
pub const NIC: PciIds = (0x020700, 0x15b3, 0x1021);
/// An H100.
pub const GPU: PciIds = (0x030200, 0x10de, 0x2330);

/// A made-up machine. Its methods take paths relative to its `sys/`.
pub struct Machine {
    /// The directory that holds `sys/`.
    pub root: TempDir,
    /// The size of the GID table of each port that is added from now on.
    pub gid_slots: u32,
}

impl Machine {
    /// Makes a machine with no devices.
    pub fn new() -> Self {
        let machine = Self {
            root: TempDir::new().unwrap(),
            gid_slots: 4,
        };
        for directory in [
            "class/infiniband",
            "class/net",
            "dev/char",
            "devices/virtual",
            "bus/pci/devices",
        ] {
            fs::create_dir_all(machine.path(directory)).unwrap();
        }
        machine.file("class/infiniband_verbs/abi_version", "6");
        machine.file("class/infiniband_mad/abi_version", "5");
        machine
    }

    /// Returns where `path` is on disk.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.path().join("sys").join(path)
    }

    /// Writes a binary file, and creates its parents.
    pub fn bytes(&self, path: &str, value: &[u8]) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), value).unwrap();
    }

    /// Writes a text attribute, with a final newline.
    pub fn file(&self, path: &str, value: impl ToString) {
        self.bytes(path, (value.to_string() + "\n").as_bytes());
    }

    fn files(&self, directory: &str, values: &[(&str, &dyn ToString)]) {
        for (name, value) in values {
            self.file(&format!("{directory}/{name}"), value.to_string());
        }
    }

    /// Makes a relative symbolic link at `path` to `target`.
    pub fn link(&self, path: &str, target: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        symlink(
            "../".repeat(path.matches('/').count()) + target,
            self.path(path),
        )
        .unwrap();
    }

    /// Adds a PCI function on NUMA node `node` below a host bridge or a bridge, and returns its directory.
    pub fn function(
        &self,
        parent: &str,
        address: &str,
        (class, vendor, device): PciIds,
        node: i32,
    ) -> String {
        let directory = format!("{parent}/{address}");
        self.files(
            &directory,
            &[
                ("class", &format!("{class:#08x}")),
                ("vendor", &format!("{vendor:#06x}")),
                ("device", &format!("{device:#06x}")),
                ("numa_node", &node),
                ("max_link_speed", &"32.0 GT/s PCIe"),
                ("max_link_width", &16),
            ],
        );
        self.bytes(
            &format!("{directory}/config"),
            &(0..=255).collect::<Vec<u8>>(),
        );
        self.link(&format!("{directory}/subsystem"), "bus/pci");
        self.link(&format!("bus/pci/devices/{address}"), &directory);
        let (bus, _) = address.rsplit_once(':').unwrap();
        if !self.path(format!("class/pci_bus/{bus}")).exists() {
            fs::create_dir_all(self.path(format!("{parent}/pci_bus/{bus}"))).unwrap();
            self.link(
                &format!("class/pci_bus/{bus}"),
                &format!("{parent}/pci_bus/{bus}"),
            );
        }
        directory
    }

    /// Adds an RDMA device with one port, whose GID 0 is filled, and returns its directory. `number` is that
    /// of its uverbs and umad nodes.
    pub fn device(&self, parent: &str, name: &str, number: u32) -> String {
        let directory = format!("{parent}/infiniband/{name}");
        let guid = format!("b83f:d203:00a1:{number:04x}");
        self.files(
            &directory,
            &[
                ("node_guid", &guid),
                ("node_type", &"1: CA"),
                ("node_desc", &"node7 HCA"),
            ],
        );
        self.link(&format!("class/infiniband/{name}"), &directory);
        if parent != "devices/virtual" {
            self.link(&format!("{directory}/device"), parent);
        }
        self.port(&directory, 1, &format!("fe80:0000:0000:0000:{guid}"));
        for (class, node, minor) in Self::nodes(number) {
            let node_directory = format!("{parent}/{class}/{node}");
            self.files(
                &node_directory,
                &[("ibdev", &name), ("dev", &format!("231:{minor}"))],
            );
            self.link(&format!("class/{class}/{node}"), &node_directory);
            self.link(&format!("dev/char/231:{minor}"), &node_directory);
        }
        directory
    }

    /// Returns the class, name and minor number of each character device of an RDMA device.
    pub fn nodes(number: u32) -> [(&'static str, String, u32); 2] {
        [
            ("infiniband_verbs", format!("uverbs{number}"), 192 + number),
            ("infiniband_mad", format!("umad{number}"), 1024 + number),
        ]
    }

    /// Adds an active Ethernet port to the directory `device`, with `gid` in slot 0 and the other slots empty.
    pub fn port(&self, device: &str, number: u32, gid: &str) {
        let port = format!("{device}/ports/{number}");
        self.files(
            &port,
            &[
                ("state", &"4: ACTIVE"),
                ("link_layer", &"Ethernet"),
                ("rate", &"400 Gb/sec (4X NDR)"),
                ("pkeys/0", &"0xffff"),
                ("counters/port_xmit_data", &0),
                ("hw_counters/out_of_buffer", &0),
                ("gids/0", &gid),
                ("gid_attrs/types/0", &"RoCE v2"),
                ("gids/1", &NO_GID),
            ],
        );
        self.bytes(&format!("{port}/gid_attrs/types/1"), b"");
        self.bytes(&format!("{port}/gid_attrs/ndevs/1"), b"");
        for table in ["gids", "gid_attrs/types", "gid_attrs/ndevs"] {
            let slot = |index| self.path(format!("{port}/{table}/{index}"));
            (2..self.gid_slots).for_each(|index| fs::hard_link(slot(1), slot(index)).unwrap());
        }
    }

    /// Adds a netdev, and returns its directory.
    pub fn netdev(&self, parent: &str, name: &str) -> String {
        let directory = format!("{parent}/net/{name}");
        self.files(
            &directory,
            &[("speed", &400000), ("address", &"b8:3f:d2:a1:00:07")],
        );
        self.link(&format!("class/net/{name}"), &directory);
        directory
    }

    /// Adds a host bridge with a switch that holds a GPU and `nics` NICs, as GPU servers have.
    pub fn switch(&self, domain: u32, node: i32, nics: u32) {
        let address = |bus: u32, device: u32| format!("{domain:04x}:{bus:02x}:{device:02x}.0");
        let root_port = self.function(
            &format!("devices/pci{domain:04x}:00"),
            &address(0, 0),
            BRIDGE,
            node,
        );
        let upstream = self.function(&root_port, &address(1, 0), BRIDGE, node);
        for slot in 0..=nics {
            let downstream = self.function(&upstream, &address(2, slot), BRIDGE, node);
            let function = self.function(
                &downstream,
                &address(3 + slot, 0),
                if slot < nics { NIC } else { GPU },
                node,
            );
            if slot < nics {
                let number = domain * nics + slot;
                self.device(&function, &format!("mlx5_{number}"), number);
                self.netdev(&function, &format!("eth{number}"));
            }
        }
    }
}
