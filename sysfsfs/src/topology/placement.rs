//! A PCI function's place in the PCI tree, and the distance between two functions, as NCCL computes them.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::{PciAddress, PciFunction, PciLink};

/// How traffic gets from one PCI function to another. These are NCCL's path types, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Distance {
    /// Through one PCIe switch.
    Pix,
    /// Through several PCIe switches, and not the CPU.
    Pxb,
    /// Through the CPU's host bridge, within one NUMA node.
    Phb,
    /// Across NUMA nodes.
    Sys,
}

impl Distance {
    /// Every distance, nearest first.
    pub(super) const ALL: [Self; 4] = [Self::Pix, Self::Pxb, Self::Phb, Self::Sys];

    /// The distance's explanation in the text report's legend.
    pub(super) fn meaning(self) -> &'static str {
        match self {
            Self::Pix => "through one PCIe switch",
            Self::Pxb => "through several PCIe switches",
            Self::Phb => "through the CPU",
            Self::Sys => "across NUMA nodes",
        }
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// What a PCI function is, and the path to it from the CPU. Whatever sysfs does not tell is `None`.
#[derive(Clone, Debug, Serialize)]
pub struct Placement {
    /// The function's address.
    pub address: PciAddress,
    /// The PCI vendor id.
    #[serde(serialize_with = "hexadecimal")]
    pub vendor: Option<u16>,
    /// The PCI device id.
    #[serde(serialize_with = "hexadecimal")]
    pub device: Option<u16>,
    /// The name of the bound driver.
    pub driver: Option<String>,
    /// The capacity of the link to the bridge above.
    pub link: Option<PciLink>,
    /// The physical function, if this is an SR-IOV virtual function.
    pub physical_function: Option<PciAddress>,
    /// The NUMA node of the topmost switch, or of the function itself if there is no switch.
    pub numa_node: Option<u32>,
    /// The host bridge's name, such as `pci0000:80`.
    pub host_bridge: Option<String>,
    /// The switches above the function, from the CPU down.
    pub switches: Vec<Switch>,
}

/// A PCIe switch, identified by its upstream port.
#[derive(Clone, Debug, Serialize)]
pub struct Switch {
    /// The upstream port's address.
    pub address: PciAddress,
    /// The capacity of the link from that port towards the CPU.
    pub link: Option<PciLink>,
}

impl Placement {
    /// Reads the placement of `function` from sysfs.
    pub fn of(function: &PciFunction) -> Self {
        // A switch is two bridges, an upstream port and a downstream one. What is left over
        // at the top is the CPU's root port.
        let ancestors = function.ancestors();
        let mut upstream: Vec<_> = ancestors
            .rchunks_exact(2)
            .rev()
            .map(|pair| &pair[0])
            .collect();
        upstream.dedup_by(|inner, outer| is_one_broadcom_switch(outer, inner));
        Self {
            address: function.address(),
            vendor: function.vendor_id(),
            device: function.device_id(),
            driver: function.driver(),
            link: function.link(),
            physical_function: function.physical_function(),
            numa_node: upstream.first().unwrap_or(&function).numa_node(),
            host_bridge: function.host_bridge().map(str::to_owned),
            switches: upstream
                .iter()
                .map(|port| Switch {
                    address: port.address(),
                    link: port.link(),
                })
                .collect(),
        }
    }

    /// Returns how traffic gets from this function to `other`.
    pub fn distance_to(&self, other: &Self) -> Distance {
        let shared = |ours: Option<&Switch>, theirs: Option<&Switch>| {
            ours.zip(theirs)
                .is_some_and(|(ours, theirs)| ours.address == theirs.address)
        };
        if shared(self.switches.last(), other.switches.last()) {
            Distance::Pix
        } else if shared(self.switches.first(), other.switches.first()) {
            Distance::Pxb
        } else if self.numa_node == other.numa_node {
            Distance::Phb
        } else {
            Distance::Sys
        }
    }
}

/// Whether two nested upstream ports belong to one chip. Broadcom's fourth- and fifth-generation switches
/// appear as two levels, which NCCL recognises by these ids and counts as one.
fn is_one_broadcom_switch(outer: &PciFunction, inner: &PciFunction) -> bool {
    const BROADCOM: u16 = 0x1000;
    let model = |port: &PciFunction| {
        let (subsystem_vendor, subsystem_device) = port.subsystem_ids()?;
        let is_broadcom = port.vendor_id()? == BROADCOM && subsystem_vendor == BROADCOM;
        is_broadcom.then_some((port.device_id()?, subsystem_device >> 12))
    };
    // Each pair is a device id and the top four bits of the subsystem id, outer port first.
    matches!(
        model(outer).zip(model(inner)),
        Some(((0xc010, 0xa), (0xc010, 0xa)) | ((0xc030, 0), (0xc030, 1)))
    )
}

/// Serializes a PCI id as four hexadecimal digits, as `lspci` prints it.
fn hexadecimal<S: Serializer>(id: &Option<u16>, serializer: S) -> Result<S::Ok, S::Error> {
    id.map(|id| format!("{id:04x}")).serialize(serializer)
}
