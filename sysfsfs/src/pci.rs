//! PCI addresses, and the PCI functions of a sysfs tree.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::names::{file_name, parent};
use crate::tree::Tree;

/// How much of a PCI function's `config` file Linux shows to a reader without `CAP_SYS_ADMIN`.
pub(crate) const PUBLIC_CONFIG_BYTES: usize = 64;

/// A PCI function's address, which prints as `domain:bus:device.function` in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PciAddress {
    /// The domain, or segment. On some hosts it is wider than 16 bits.
    pub domain: u32,
    /// The bus within the domain.
    pub bus: u8,
    /// The device, or slot, on the bus.
    pub device: u8,
    /// The function within the device.
    pub function: u8,
}

impl PciAddress {
    /// Parses an address such as `0000:03:00.1`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        Some(Self {
            domain: u32::from_str_radix(domain, 16).ok()?,
            bus: byte(bus)?,
            device: byte(device)?,
            function: byte(function)?,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.device, self.function
        )
    }
}

impl Serialize for PciAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The capacity of a PCIe link.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct PciLink {
    /// The speed of each lane, in GT/s.
    pub gigatransfers: f64,
    /// The number of lanes.
    pub width: u32,
}

/// A handle to a PCI function's sysfs directory. Its attributes are read at each call, and are `None` if they
/// cannot be.
#[derive(Clone)]
pub struct PciFunction {
    tree: Tree,
    directory: PathBuf,
    address: PciAddress,
}

impl PciFunction {
    /// Returns the innermost function whose directory is, or contains, `path`.
    pub(crate) fn enclosing(tree: &Tree, path: &Path) -> Option<Self> {
        path.ancestors().find_map(|directory| {
            let address = PciAddress::parse(file_name(directory))?;
            Some(Self {
                tree: tree.clone(),
                directory: directory.to_owned(),
                address,
            })
        })
    }

    /// The function's address, which is its directory's name.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// The function's directory, relative to `/sys`.
    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    /// The bridges above this function, from the root port down.
    pub fn ancestors(&self) -> Vec<Self> {
        let above = |function: &Self| Self::enclosing(&self.tree, parent(&function.directory));
        let mut ancestors: Vec<_> = std::iter::successors(above(self), above).collect();
        ancestors.reverse();
        ancestors
    }

    /// The name of the host bridge above this function, such as `pci0000:80`.
    pub(crate) fn host_bridge(&self) -> Option<&str> {
        let mut names = self.directory.iter().filter_map(|name| name.to_str());
        names.find(|name| is_host_bridge(name))
    }

    /// The PCI vendor id, such as `0x15b3` for Mellanox.
    pub fn vendor_id(&self) -> Option<u16> {
        self.number("vendor")?.try_into().ok()
    }

    /// The PCI device id, which names the vendor's chip.
    pub fn device_id(&self) -> Option<u16> {
        self.number("device")?.try_into().ok()
    }

    /// The subsystem vendor and device ids, which name the board.
    pub(crate) fn subsystem_ids(&self) -> Option<(u16, u16)> {
        let id = |name| self.number(name)?.try_into().ok();
        id("subsystem_vendor").zip(id("subsystem_device"))
    }

    /// The class, subclass and programming interface, such as `0x020700`.
    pub(crate) fn class(&self) -> Option<u32> {
        self.number("class")
    }

    /// The name of the bound driver, such as `mlx5_core`.
    pub(crate) fn driver(&self) -> Option<String> {
        self.tree.link_name(&self.directory.join("driver"))
    }

    /// The function's NUMA node, or `None` if the kernel reports -1 for unknown.
    pub fn numa_node(&self) -> Option<u32> {
        self.text("numa_node")?.parse().ok()
    }

    /// The physical function, if this is a virtual one.
    pub(crate) fn physical_function(&self) -> Option<PciAddress> {
        PciAddress::parse(&self.tree.link_name(&self.directory.join("physfn"))?)
    }

    /// The capacity of the link to the bridge above: the lower of both ends' maxima.
    pub(crate) fn link(&self) -> Option<PciLink> {
        let own = self.max_link(&self.directory)?;
        let port = self.max_link(parent(&self.directory)).unwrap_or(own);
        Some(PciLink {
            gigatransfers: own.gigatransfers.min(port.gigatransfers),
            width: own.width.min(port.width),
        })
    }

    /// Reads the maximum speed and width of the function at `directory`.
    fn max_link(&self, directory: &Path) -> Option<PciLink> {
        let speed = self.tree.text(directory.join("max_link_speed"))?;
        let speed: f64 = speed.split(' ').next()?.parse().ok()?;
        let width = self.tree.text(directory.join("max_link_width"))?;
        Some(PciLink {
            gigatransfers: speed.is_finite().then_some(speed)?,
            width: width.parse().ok()?,
        })
    }

    /// Reads one of the function's attributes.
    fn text(&self, name: &str) -> Option<String> {
        self.tree.text(self.directory.join(name))
    }

    /// Reads an attribute that holds a hexadecimal number.
    fn number(&self, name: &str) -> Option<u32> {
        u32::from_str_radix(self.text(name)?.trim_start_matches("0x"), 16).ok()
    }
}

/// Whether `name` is that of a host bridge's directory: `pci<domain>:<bus>`.
pub(crate) fn is_host_bridge(name: &str) -> bool {
    let numbers = name
        .strip_prefix("pci")
        .and_then(|rest| rest.split_once(':'));
    numbers.is_some_and(|(domain, bus)| {
        u32::from_str_radix(domain, 16).is_ok() && u8::from_str_radix(bus, 16).is_ok()
    })
}

/// Whether `path` is a PCI function's `config` file. That includes `device/config`, since some saved copies of
/// sysfs hold the function's directory in place of the `device` link to it.
pub(crate) fn is_pci_config(path: &Path) -> bool {
    let directory = file_name(parent(path));
    file_name(path) == "config" && (directory == "device" || PciAddress::parse(directory).is_some())
}
