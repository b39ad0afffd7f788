use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use crate::names::{file_name, parent};
use crate::tree::Tree;

/// `domain:bus:device.function`. Some hosts have domains wider than 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    pub fn parse(text: &str) -> Option<Self> {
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
        let Self {
            domain,
            bus,
            device,
            function,
        } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

impl Serialize for PciAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The speed of each lane of a PCIe link, and their number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct PciLink {
    pub gigatransfers: f64,
    pub width: u32,
}

/// A PCI function's directory. Values are read when asked for.
#[derive(Clone)]
pub struct PciFunction {
    tree: Tree,
    directory: PathBuf,
    address: PciAddress,
}

impl PciFunction {
    /// The innermost function that is, or holds, `path`.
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

    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// Relative to `/sys`.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The bridges above this function, from the root port down.
    pub fn ancestors(&self) -> Vec<Self> {
        let above = |function: &Self| Self::enclosing(&self.tree, parent(&function.directory));
        let mut ancestors: Vec<_> = std::iter::successors(above(self), above).collect();
        ancestors.reverse();
        ancestors
    }

    /// The host bridge, such as `pci0000:80`.
    pub fn host_bridge(&self) -> Option<&str> {
        let mut names = self.directory.iter().filter_map(|name| name.to_str());
        names.find(|name| is_host_bridge(name))
    }

    pub fn vendor_id(&self) -> Option<u16> {
        self.number("vendor")?.try_into().ok()
    }

    pub fn device_id(&self) -> Option<u16> {
        self.number("device")?.try_into().ok()
    }

    /// The vendor and device ids of the board.
    pub fn subsystem_ids(&self) -> Option<(u16, u16)> {
        let id = |name| self.number(name)?.try_into().ok();
        id("subsystem_vendor").zip(id("subsystem_device"))
    }

    /// Class, subclass and programming interface, such as `0x020700`.
    pub fn class(&self) -> Option<u32> {
        self.number("class")
    }

    pub fn driver(&self) -> Option<String> {
        let link = self.tree.read_link(&self.directory.join("driver")).ok()?;
        Some(file_name(&link).to_owned())
    }

    /// `None` where the kernel says -1.
    pub fn numa_node(&self) -> Option<u32> {
        self.text("numa_node")?.parse().ok()
    }

    /// The physical function, if this is a virtual one.
    pub fn physical_function(&self) -> Option<PciAddress> {
        PciAddress::parse(file_name(
            &self.tree.read_link(&self.directory.join("physfn")).ok()?,
        ))
    }

    /// The most that the link to the bridge above can do: the lower of both ends' maxima.
    pub fn link(&self) -> Option<PciLink> {
        let own = self.max_link(&self.directory)?;
        let port = self.max_link(parent(&self.directory)).unwrap_or(own);
        Some(PciLink {
            gigatransfers: own.gigatransfers.min(port.gigatransfers),
            width: own.width.min(port.width),
        })
    }

    fn max_link(&self, directory: &Path) -> Option<PciLink> {
        let speed = self.tree.text(directory.join("max_link_speed"))?;
        let gigatransfers = speed
            .split(' ')
            .next()?
            .parse()
            .ok()
            .filter(|speed: &f64| speed.is_finite())?;
        let width = self
            .tree
            .text(directory.join("max_link_width"))?
            .parse()
            .ok()?;
        Some(PciLink {
            gigatransfers,
            width,
        })
    }

    fn text(&self, name: &str) -> Option<String> {
        self.tree.text(self.directory.join(name))
    }

    fn number(&self, name: &str) -> Option<u32> {
        u32::from_str_radix(self.text(name)?.trim_start_matches("0x"), 16).ok()
    }
}

impl fmt::Debug for PciFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PciFunction({})", self.address)
    }
}

/// `pci<domain>:<bus>`.
pub(crate) fn is_host_bridge(name: &str) -> bool {
    let numbers = name
        .strip_prefix("pci")
        .and_then(|rest| rest.split_once(':'));
    numbers.is_some_and(|(domain, bus)| {
        u32::from_str_radix(domain, 16).is_ok() && u8::from_str_radix(bus, 16).is_ok()
    })
}
