//! A function's place in the PCI tree, as NCCL sees it.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::{PciAddress, PciFunction, PciLink};

/// NCCL's path types, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Distance {
    Pix,
    Pxb,
    Phb,
    Sys,
}

impl Distance {
    pub(super) const ALL: [Self; 4] = [Self::Pix, Self::Pxb, Self::Phb, Self::Sys];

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

#[derive(Clone, Debug, Serialize)]
pub struct Placement {
    pub address: PciAddress,
    #[serde(serialize_with = "hexadecimal")]
    pub vendor: Option<u16>,
    #[serde(serialize_with = "hexadecimal")]
    pub device: Option<u16>,
    pub driver: Option<String>,
    pub link: Option<PciLink>,
    /// Set for an SR-IOV virtual function.
    pub physical_function: Option<PciAddress>,
    /// That of the topmost switch, or else of the function.
    pub numa_node: Option<u32>,
    pub host_bridge: Option<String>,
    /// From the CPU down.
    pub switches: Vec<Switch>,
}

/// A PCIe switch, by its upstream port.
#[derive(Clone, Debug, Serialize)]
pub struct Switch {
    pub address: PciAddress,
    pub link: Option<PciLink>,
}

impl Placement {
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

/// Broadcom's fourth- and fifth-generation switches present one chip as two levels, which
/// NCCL knows by these ids and counts as one.
fn is_one_broadcom_switch(outer: &PciFunction, inner: &PciFunction) -> bool {
    const BROADCOM: u16 = 0x1000;
    let model = |port: &PciFunction| {
        let (subsystem_vendor, subsystem_device) = port.subsystem_ids()?;
        let is_broadcom = port.vendor_id()? == BROADCOM && subsystem_vendor == BROADCOM;
        is_broadcom.then_some((port.device_id()?, subsystem_device >> 12))
    };
    matches!(
        model(outer).zip(model(inner)),
        Some(((0xc010, 0xa), (0xc010, 0xa)) | ((0xc030, 0), (0xc030, 1)))
    )
}

fn hexadecimal<S: Serializer>(id: &Option<u16>, serializer: S) -> Result<S::Ok, S::Error> {
    id.map(|id| format!("{id:04x}")).serialize(serializer)
}
